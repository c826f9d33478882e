//! The same scenarios with librdmacm at both ends, and with this library at either.
//!
//! Each end writes down its events, the attributes that its queue pair was given, and the data that
//! moved. Whoever the peer is, and whichever library it uses, the transcripts must be the same.
//! `tests/c/cm_peer.c` is the twin of this file.

use std::fmt::Write;
use std::net::{Ipv6Addr, SocketAddr};

use testkit::{Child, Fabric, c_program, free_port, on_both};
use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace, QpAttributes, ReadDepths};
use ucma::verbs::{Access, Region, RemoteRegion, Work};

use crate::pair::Queues;
use crate::support::*;

on_both!(guest: transcripts_equal_those_of_librdmacm);

const TEXT_SIZE: usize = 16;

/// What one end does. An option of 0 is left unset.
#[derive(Clone, Copy, Debug, Default)]
struct Role {
    rejects: bool,
    depths: ReadDepths,
    retries: u8,
    rnr_retries: u8,
    tos: u8,
    ack_timeout: u8,
}

impl Role {
    fn new(initiator: u8, responder: u8) -> Self {
        Self { depths: ReadDepths::new(initiator, responder), retries: 7, rnr_retries: 7, ..Self::default() }
    }

    fn start_c(&self, peer: &mut Child, end: &str, address: SocketAddr) {
        let Self { rejects, depths, retries, rnr_retries, tos, ack_timeout } = *self;
        let numbers =
            [rejects.into(), depths.initiator, depths.responder, retries, rnr_retries, tos, ack_timeout];
        let numbers = numbers.map(|number| number.to_string()).join(" ");
        peer.send_line(&format!("{end} {} {} {numbers}", address.ip(), address.port()));
    }

    fn create_id(&self, channel: &EventChannel) -> Identifier {
        let id = channel.create_id(PortSpace::Tcp).unwrap();
        if self.tos != 0 {
            id.set_type_of_service(self.tos).unwrap();
        }
        if self.ack_timeout != 0 {
            id.set_ack_timeout(self.ack_timeout).unwrap();
        }
        id
    }

    fn params(&self, text: &'static str) -> Params<'static> {
        let params = Params::new().private_data(text.as_bytes()).read_depths(self.depths);
        params.retry_count(self.retries).rnr_retry_count(self.rnr_retries)
    }
}

fn transcripts_equal_those_of_librdmacm(fabric: Fabric) {
    let [mut c_client, mut c_server] = [(); 2].map(|()| Child::spawn(&mut c_program("cm_peer")));
    let transcript = |peer: &mut Child| peer.wait_for_line("transcript: ").replace("transcript: ", "");
    let listen_in_c = |peer: &mut Child, role: Role, address: SocketAddr| {
        role.start_c(peer, "server", address);
        SocketAddr::new(address.ip(), peer.wait_for_line("listening ")["listening ".len()..].parse().unwrap())
    };

    let plain = Role::new(16, 16);
    let tuned = Role { retries: 6, rnr_retries: 5, tos: 0x20, ack_timeout: 20, ..Role::new(8, 4) };
    let scenarios = [
        (fabric.v4(0), plain, plain, "read \"client's memory\""),
        (fabric.v6(0), tuned, Role { rnr_retries: 4, ack_timeout: 21, ..Role::new(2, 1) }, "read"),
        (fabric.v4(0), Role::new(0, 0), Role::new(0, 0), "disconnected"),
        (fabric.v4(0), plain, Role { rejects: true, ..plain }, "from the client"),
    ];
    for (address, client, server, landmark) in scenarios {
        client.start_c(&mut c_client, "client", listen_in_c(&mut c_server, server, address));
        // Soft-iWARP overlooks a message that arrives while the server is still inside its accept.
        if !server.rejects {
            c_server.wait_for_line("established");
            c_client.send_line("go");
        }
        let stock = (transcript(&mut c_client), transcript(&mut c_server));
        println!("{stock:#?}");
        assert!(stock.1.contains(landmark));

        let listening = listen_in_c(&mut c_server, server, address);
        let ours = run_client(client, listening, || drop(c_server.wait_for_line("established")));
        assert_eq!((ours, transcript(&mut c_server)), stock, "as the client");

        let channel = channel();
        let listener = server.create_id(&channel);
        let listening = Server::listening(channel, listener, address);
        client.start_c(&mut c_client, "client", listening.address);
        let ours = run_server(server, &listening, || c_client.send_line("go"));
        assert_eq!((transcript(&mut c_client), ours), stock, "as the server");
    }

    let nowhere = fabric.v4(free_port());
    plain.start_c(&mut c_client, "client", nowhere);
    assert_eq!(run_client(plain, nowhere, || unreachable!()), transcript(&mut c_client));
    c_client.wait().assert_success();
    c_server.wait().assert_success();
}

fn text(bytes: &[u8]) -> String {
    format!("\"{}\"", String::from_utf8_lossy(unpadded(bytes)))
}

fn text_in(region: &Region) -> String {
    let mut bytes = [0; TEXT_SIZE];
    region.read_at(0, &mut bytes).unwrap();
    text(&bytes)
}

fn data(what: &str, bytes: &[u8]) -> String {
    format!("{what} {} {}; ", bytes.len(), text(bytes))
}

/// The last value given to each attribute, but for those that differ with every connection: queue
/// pair numbers, sequence numbers and the flow label. Data moves only if those are right.
fn attributes(modifies: &[QpAttributes]) -> String {
    let last =
        |bit: u32| modifies.iter().rfind(|step| step.mask >> bit & 1 == 1).copied().unwrap_or_default();
    let mask = modifies.iter().fold(0, |all, step| all | step.mask);
    let av = last(7).address;
    format!(
        "mask {mask:#x} state {} access {} pkey {} port {} mtu {}; \
         timeout {} retries {} rnr {} rnr-timer {} initiator {} responder {}; \
         to {} global {} source {} hops {} class {} sl {} rate {}; ",
        last(0).state.as_raw(),
        last(3).access_flags,
        last(4).pkey_index,
        last(5).port_num,
        last(8).path_mtu,
        last(9).timeout,
        last(10).retry_cnt,
        last(11).rnr_retry,
        last(15).min_rnr_timer,
        last(13).max_rd_atomic,
        last(17).max_dest_rd_atomic,
        Ipv6Addr::from(av.grh.dgid),
        u8::from(av.is_global),
        av.grh.sgid_index,
        av.grh.hop_limit,
        av.grh.traffic_class,
        av.sl,
        av.static_rate,
    )
}

fn run_client(role: Role, server: SocketAddr, wait_for_server: impl FnOnce()) -> String {
    let channel = channel();
    let id = role.create_id(&channel);
    id.resolve_addr(None, server, testkit::PATIENCE).unwrap();
    expect(&channel, EventKind::AddressResolved);
    route(&channel, &id);
    let mut queues = Queues::new(&id);
    let memory = Region::new(queues.pd(), TEXT_SIZE, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    memory.write_at(0, b"client's memory").unwrap();

    if let Err(error) = id.connect(&mut queues, &role.params("from the client")) {
        return format!("failed with errno {}", error.raw_os_error().unwrap());
    }
    let event = channel.next_timeout(testkit::PATIENCE).unwrap();
    if event.kind() != EventKind::ConnectResponse {
        let rejection = data("rejection", event.private_data());
        return format!("event {} status {}; {rejection}", event.raw_kind(), event.status());
    }
    id.establish(&mut queues).unwrap();
    let mut notes = data("response", event.private_data()) + &attributes(&queues.modifies);

    wait_for_server();
    let remote = memory.remote();
    queues.send([remote.address(), remote.key().into()].map(u64::to_be_bytes).as_flattened());
    let reply = queues.receive();
    write!(notes, "holds {}; got {}; ", text_in(&memory), text(&reply)).unwrap();
    id.disconnect(&mut queues).unwrap();
    expect(&channel, EventKind::Disconnected);
    notes + "disconnected"
}

fn run_server(role: Role, server: &Server, release_client: impl FnOnce()) -> String {
    let request = server.request();
    let offer = request.peer_params();
    let mut notes = data("request", request.private_data());
    notes += &format!(
        "offers initiator {} responder {} retries {} rnr {} flow {} srq {}; ",
        offer.read_depths.initiator,
        offer.read_depths.responder,
        offer.retry_count,
        offer.rnr_retry_count,
        u8::from(offer.flow_control),
        u8::from(offer.has_shared_receive_queue),
    );
    if role.rejects {
        request.reject(b"busy").unwrap();
        return notes;
    }
    let mut queues = Queues::new(request.id());
    let _id = request.accept(&mut queues, &role.params("from the server")).unwrap();
    expect(&server.channel, EventKind::Established);
    release_client();
    notes += &attributes(&queues.modifies);

    let message = queues.receive();
    let [address, key] = [0, 8].map(|at| u64::from_be_bytes(message[at..at + 8].try_into().unwrap()));
    let remote = RemoteRegion::new(address, TEXT_SIZE as u64, key as u32);
    if role.depths.initiator > 0 {
        let sink = Region::new(queues.pd(), TEXT_SIZE, Access::READ_SINK).unwrap();
        queues.run(Work::read(sink.slice(..).unwrap(), remote));
        write!(notes, "read {}; ", text_in(&sink)).unwrap();
    }
    queues.run(Work::write(queues.buffer(b"server's memory"), remote));
    // The client may disconnect before this send completes.
    queues.qp.post(Work::send(queues.buffer(b"written"))).unwrap();
    expect(&server.channel, EventKind::Disconnected);
    notes + "disconnected"
}
