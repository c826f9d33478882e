//! Which protocol two ends speak, and what a peer of another kind sees of the offer.

use std::thread;

use testkit::{Fabric, PATIENCE, on_both, on_iwarp};
use ucma::cm::{EventChannel, EventKind, Params, PortSpace};
use ucma::net::{Config, Connection, Listener, Protocol};
use ucma::verbs::{CompletionQueue, Device, ProtectionDomain, QueuePair};
use ucma::{ErrorKind, Result};

use crate::support::assert_fails;

on_both!(every_byte_of_private_data_stays_the_callers, either_end_can_insist);
on_iwarp!(a_server_that_checks_the_length_is_asked_again_without_the_offer);

fn meet(fabric: Fabric, client: &Config, server: &Config) -> Result<(Connection, Connection)> {
    let listener = Listener::bind_with(fabric.v4(0), server)?;
    thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept());
        let client =
            Connection::connect_with(listener.local_addr(), client).inspect_err(|_| listener.shutdown());
        Ok((client?, server.join().unwrap()?))
    })
}

fn every_byte_of_private_data_stays_the_callers(fabric: Fabric) -> Result<()> {
    let ([request, answer], [most_asked, most_answered]) =
        if fabric.is_iwarp() { ([223, 223], [251, 251]) } else { ([40, 180], [56, 196]) };
    let saying = |len| Config::new().private_data(vec![0xAA; len]);
    let limit =
        |most| format!("leaves room for {most}; to talk to another library, choose `Protocol::Plain`");
    assert_fails(meet(fabric, &saying(request + 1), &saying(0)), ErrorKind::TooLarge, &limit(request));
    assert_fails(meet(fabric, &saying(0), &saying(answer + 1)), ErrorKind::Rejected, &limit(answer));
    for (asked, answered, protocol) in [
        (0, 0, Protocol::Ucma),
        (request, answer, Protocol::Ucma),
        (most_asked, most_answered, Protocol::Plain),
    ] {
        let asking =
            if protocol == Protocol::Plain { saying(asked).protocol(protocol) } else { saying(asked) };
        let (client, server) = meet(fabric, &asking, &saying(answered))?;
        let padded =
            |len, most| [vec![0xAA; len], vec![0; if fabric.is_iwarp() { 0 } else { most - len }]].concat();
        assert_eq!(server.peer_private_data(), padded(asked, most_asked));
        assert_eq!(client.peer_private_data(), padded(answered, most_answered));
        assert_eq!((client.protocol(), server.protocol()), (protocol, protocol));
        client.send(b"exactly this")?;
        assert_eq!(&*server.recv()?, b"exactly this");
    }
    Ok(())
}

fn either_end_can_insist(fabric: Fabric) -> Result<()> {
    let [ucma, plain] = [Protocol::Ucma, Protocol::Plain].map(|protocol| Config::new().protocol(protocol));
    let any = Config::new();
    for (client, server, protocol) in [
        (&ucma, &any, Protocol::Ucma),
        (&plain, &any, Protocol::Plain),
        (&any, &plain, Protocol::Plain),
        (&any, &any.clone().receive_buffers(0, 0), Protocol::Plain),
    ] {
        let (client, server) = meet(fabric, client, server)?;
        assert_eq!((client.protocol(), server.protocol()), (protocol, protocol));
    }
    assert_fails(meet(fabric, &ucma, &plain), ErrorKind::Protocol, "insists");
    assert_fails(meet(fabric, &plain, &ucma), ErrorKind::Rejected, "insists");

    assert_fails(meet(fabric, &any, &ucma.receive_buffers(0, 0)), ErrorKind::InvalidInput, "receive_buffers");
    Ok(())
}

fn a_server_that_checks_the_length_is_asked_again_without_the_offer(fabric: Fabric) -> Result<()> {
    let channel = EventChannel::open()?;
    let listener = channel.create_id(PortSpace::Tcp)?;
    listener.bind(fabric.v4(0))?;
    listener.listen(0)?;
    let address = listener.local_addr()?;
    let client =
        thread::spawn(move || Connection::connect_with(address, &Config::new().private_data(b"four")));

    let next = || {
        Ok::<_, ucma::Error>(
            channel.next_timeout(PATIENCE)?.require(EventKind::ConnectRequest)?.into_request().unwrap(),
        )
    };
    let first = next()?;
    assert!(first.private_data().starts_with(b"four") && first.private_data().len() > 4);
    first.reject(&[])?;
    let second = next()?;
    assert_eq!(second.private_data(), b"four");
    let device = Device::open(second.id().device()?)?;
    let qp =
        QueuePair::builder(&ProtectionDomain::new(&device)?, &CompletionQueue::new(&device, 32)?).build()?;
    let _id = second.accept(&qp, &Params::new())?;
    assert_eq!(client.join().unwrap()?.protocol(), Protocol::Plain);
    Ok(())
}

/// `tests/released/peer.rs` says what it has seen of the handshake, and echoes each message.
mod released {
    use testkit::{Child, offsets, released};

    use super::*;

    on_both!(the_last_release_gets_the_same_bytes_in_both_roles);

    fn converse(connection: Connection, peer: Child) -> Result<()> {
        assert_eq!(connection.protocol(), Protocol::Ucma);
        assert!(connection.peer_private_data().starts_with(b"released"));
        // Enough short ones that a newer peer would get them packed.
        let mut pieces = testkit::mixed_pieces(&mut testkit::rng(), 400_000, 200_000);
        pieces.extend((0..300).map(|len| 0..len));
        thread::scope(|scope| {
            scope.spawn(|| {
                pieces.iter().for_each(|piece| connection.send(&offsets(1, piece.clone())).unwrap())
            });
            pieces.iter().for_each(|piece| assert!(*connection.recv().unwrap() == offsets(1, piece.clone())));
        });
        connection.close()?;
        let output = peer.wait().success().stdout;
        assert!(output.ends_with("private data current\n"), "{output}");
        Ok(())
    }

    fn the_last_release_gets_the_same_bytes_in_both_roles(fabric: Fabric) -> Result<()> {
        let config = Config::new().private_data(b"current");
        let mut server = Child::spawn(released("peer").args(["listen", &fabric.v4(0).to_string()]));
        let address = server.wait_for_line("listening on ").replace("listening on ", "");
        converse(Connection::connect_with(address, &config)?, server)?;

        let listener = Listener::bind_with(fabric.v4(0), &config)?;
        let client = Child::spawn(released("peer").args(["connect", &listener.local_addr().to_string()]));
        converse(listener.accept()?, client)
    }
}
