//! Finding rails, and who may begin or join a session.

use std::net::IpAddr;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use testkit::{assert_offsets, offsets};
use ucma::ErrorKind;
use ucma::net::{Connection, Protocol};
use ucma_sim::{Adapter, Fabric, Host, Simulation};
use ucma_transfer::{Config, Endpoint, Listener, Memory, RailState, Session, tokio as asynchronous};

use crate::common::{End, connect, send_checked};
use crate::support::{ADDRESS, Rig, ms, on_both};

fn endpoint(host: &Host, rails: &[usize]) -> Endpoint {
    let rails: Vec<_> = rails.iter().map(|&number| host.device(number).ip()).collect();
    host.spawn(|| Endpoint::with_config(Config::new().rails(rails)).unwrap()).join()
}

fn dial(host: &Host, endpoint: &Endpoint) -> ucma::Result<End> {
    let endpoint = endpoint.clone();
    host.spawn(move || Ok(End { session: Session::connect(&endpoint, ADDRESS)?, endpoint })).join()
}

fn session(rig: &Rig, near: &[usize], far: &[usize]) -> ucma::Result<[End; 2]> {
    let endpoint_of_server = endpoint(&rig.server, far);
    let listener = Listener::bind(&endpoint_of_server, ADDRESS)?;
    let client = dial(&rig.client, &endpoint(&rig.client, near))?;
    Ok([client, End { session: listener.accept()?, endpoint: endpoint_of_server }])
}

fn carriers(end: &End) -> Vec<IpAddr> {
    end.session.rails().iter().filter(|rail| rail.bytes_received > 0).map(|rail| rail.local).collect()
}

#[test]
fn every_pair_on_one_network_is_used_and_transports_mix() {
    ucma_sim::run(|fabric| {
        let rig = Rig::new(fabric, 1);
        for host in [&rig.client, &rig.server] {
            drop((host.add_device(0), host.add_device_with(1, Adapter::IWARP)));
        }
        // It leads nowhere.
        rig.client.add_device(2);
        let [client, server] = session(&rig, &[], &[]).unwrap();
        client.await_rails(5);
        sleep(ms(1));
        send_checked(&client, &server, 1 << 20);
        assert_eq!(carriers(&server).len(), 5);
        sleep(ms(100));
        let (sent, received) = (client.session.rails(), server.session.rails());
        for rail in received {
            let other =
                sent.iter().find(|other| (other.local, other.peer) == (rail.peer, rail.local)).unwrap();
            assert_eq!(other.bytes_sent, rail.bytes_received);
        }
    });
}

#[test]
fn an_end_keeps_to_its_rails_wherever_the_session_begins() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 3);
        for (near, far) in [(&[1, 2][..], &[1, 2][..]), (&[1, 2], &[]), (&[], &[1, 2])] {
            let [client, server] = session(&rig, near, far).unwrap();
            client.await_rails(2);
            sleep(ms(1));
            send_checked(&client, &server, 1 << 20);
            let mut used = carriers(&server);
            used.sort();
            assert_eq!(used, [1, 2].map(|number| rig.server.device(number).ip()));
        }
        let error = session(&rig, &[1], &[2]).err().unwrap();
        assert!(error.to_string().contains("no rail is left (10.1."), "{error}");
        let error = Endpoint::with_config(Config::new().rails([rig.server.ip()])).unwrap_err();
        assert!(error.to_string().contains("is not an address of an RDMA device of this host"), "{error}");
    });
}

#[test]
fn a_rail_that_is_cut_from_the_start_joins_when_it_heals() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 2);
        rig.links[1].cut();
        let [client, _server] = session(&rig, &[], &[]).unwrap();
        sleep(Duration::from_secs(100));
        assert_eq!(client.session.rails()[1].state, RailState::Down);
        rig.links[1].heal();
        sleep(ms(2000));
        assert_eq!(client.session.rails()[1].state, RailState::Up);
    });
}

#[test]
fn every_adapter_and_localhost_work() {
    for adapter in Adapter::ALL {
        Simulation::new().adapter(*adapter).run(|fabric| {
            let here = [fabric.host("test").ip()];
            let [client, server] = connect(&Config::new(), &here, &here);
            send_checked(&client, &server, 300_000);

            let listener = Listener::bind(&server.endpoint, "localhost:7471").unwrap();
            Session::connect(&client.endpoint, " LocalHost : 7471 ").unwrap().close().unwrap();
            assert!(listener.accept().unwrap().next_request().unwrap().is_none());
            let outsider =
                fabric.host("other").spawn(|| Session::connect(&Endpoint::new()?, "test:7471").map(drop));
            assert!(outsider.join().unwrap_err().to_string().contains("only for clients of this host"));
        });
    }
}

#[test]
fn a_connect_that_fails_says_why_in_time() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 1);
        let near = endpoint(&rig.client, &[]);
        let kind = || dial(&rig.client, &near).err().unwrap().kind();
        assert_eq!(kind(), ErrorKind::ConnectionRefused);
        let _other = rig.server.spawn(|| ucma::net::Listener::bind(ADDRESS)?.accept()?.closed());
        assert_eq!(kind(), ErrorKind::Protocol);
        rig.links[0].cut();
        let started = Instant::now();
        assert_eq!(kind(), ErrorKind::TimedOut);
        assert!(started.elapsed() < ms(5400));
    });
}

/// Connects with `greeting` as the private data, as the protocol's page describes it.
fn greet(port: u16, greeting: &[u8]) -> ucma::Result<Connection> {
    let config = ucma::net::Config::new().protocol(Protocol::Plain).private_data(greeting);
    Connection::connect_with(("server", port), &config)
}

fn first_greeting() -> Vec<u8> {
    [&b"ucmaxfr\x01"[..], &[0; 32], &[0, 0, 0, 1, 0, 0]].concat()
}

fn with_listener(fabric: &Fabric) -> (Rig, Endpoint, Listener) {
    let rig = Rig::new(fabric, 1);
    let far = endpoint(&rig.server, &[]);
    let listener = Listener::bind(&far, ADDRESS).unwrap();
    (rig, far, listener)
}

#[test]
fn only_the_secret_joins_a_session() {
    on_both(|fabric| {
        let _server = with_listener(fabric);
        let says = |outcome: ucma::Result<Connection>, words| {
            assert!(outcome.unwrap_err().to_string().contains(words))
        };
        says(greet(7471, b"hello"), "this port speaks ucma-transfer 1");
        let first = greet(7471, &first_greeting()).unwrap();
        let mut join = first.peer_private_data()[..46].to_vec();
        let port = u16::from_be_bytes([join[44], join[45]]);
        says(greet(port, &first_greeting()), "no such session");
        join[39] = 1;
        for byte in [15, 16, 31] {
            join[byte] ^= 1;
            says(greet(port, &join), "no such session");
            join[byte] ^= 1;
        }
        let _second = greet(port, &join).unwrap();
        says(greet(port, &join), "outdated");
    });
}

#[test]
fn a_listener_holds_only_so_many_and_a_flood_of_requests_ends_its_session() {
    ucma_sim::run(|fabric| {
        let (_rig, _endpoint, listener) = with_listener(fabric);
        let clients: Vec<_> = (0..200).map_while(|_| greet(7471, &first_greeting()).ok()).collect();
        assert_eq!(clients.len(), 128);

        let request = |id: u64| [&[2, 1, 0, 0][..], &id.to_be_bytes(), &[0; 8]].concat();
        for number in 0..22_u64 {
            let header = [&[0, 1][..], &number.to_be_bytes(), &[0; 16]].concat();
            let requests = (0..48).flat_map(|index| request((number * 48 + index) * 2 + 1));
            clients[0].send(&header.into_iter().chain(requests).collect::<Vec<_>>()).unwrap();
        }
        sleep(ms(10));
        let error = listener.accept().unwrap().next_request().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains("too many transfers"),
            "{error}"
        );
    });
}

#[test]
fn a_peer_can_read_the_memory_but_not_write_it() {
    on_both(|fabric| {
        let (_rig, far, listener) = with_listener(fabric);
        let peer = greet(7471, &first_greeting()).unwrap();
        peer.send(&[0; 26]).unwrap();
        let server = End { endpoint: far, session: listener.accept().unwrap() };
        let sending = server.session.send(b"", vec![server.block(1, 64)]);
        // A request, one key and one extent follow the header.
        let frame =
            std::iter::repeat_with(|| peer.recv().unwrap()).find(|frame| frame.get(26) == Some(&2)).unwrap();
        let (key, address) = (frame[66..70].try_into().unwrap(), frame[92..100].try_into().unwrap());
        let block = ucma::verbs::RemoteRegion::new(u64::from_be_bytes(address), 64, u32::from_be_bytes(key));
        let mut bytes = [0; 64];
        peer.read(&mut bytes, block).unwrap();
        assert_offsets(1, 0, &bytes);
        assert!(peer.write(&[0; 64], block).and_then(|()| peer.read(&mut bytes, block)).is_err());
        assert_offsets(1, 0, &sending.wait().unwrap_err().into_parts().1[0]);
    });
}

#[test]
fn a_lack_of_locked_memory_is_named_and_loses_nothing() {
    on_both(|fabric| {
        let rig = Rig::new(fabric, 2);
        rig.server.limit_locked_memory(1 << 20);
        let server = rig.server.spawn(|| {
            let endpoint = Endpoint::new().unwrap();
            let (error, bytes) =
                Memory::register(&endpoint, offsets(1, 0..600_000)).unwrap_err().into_parts();
            assert_offsets(1, 0, &bytes);
            let message = error.to_string();
            assert!(message.contains("ulimit -l") && message.contains("once for each device"), "{message}");
            (Memory::new(&endpoint, 500 << 10).unwrap(), Listener::bind(&endpoint, ADDRESS).unwrap())
        });
        let _held = server.join();
        let error = dial(&rig.client, &endpoint(&rig.client, &[])).err().unwrap();
        assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains("memory"), "{error}");
    });
}

#[test]
fn any_one_failed_call_ends_in_an_error_or_in_right_bytes() {
    for is_client in [true, false] {
        for skipped in (0..90).step_by(2) {
            ucma_sim::run(move |fabric| {
                let rig = Rig::new(fabric, 2);
                let (near, far) = (endpoint(&rig.client, &[]), endpoint(&rig.server, &[]));
                let listener = Listener::bind(&far, ADDRESS).unwrap();
                let [source, sink] =
                    [&near, &far].map(|it| Memory::register(it, offsets(1, 0..99_000)).unwrap());
                if is_client { &rig.client } else { &rig.server }.fail_call(skipped);
                let client = dial(&rig.client, &near).or_else(|_| dial(&rig.client, &near)).unwrap();
                client.await_rails(2);
                let _sending = client.session.send(b"", vec![source.block(8..).unwrap()]);
                let session = listener.accept().unwrap();
                let receiving =
                    session.next_request().unwrap().unwrap().receive(vec![sink.block(..98_992).unwrap()]);
                assert_offsets(1, 8, &receiving.wait().unwrap()[0]);
            });
        }
    }
}

#[test]
fn tasks_connect_accept_and_drop_their_futures() {
    #[tokio::main(flavor = "current_thread")]
    async fn both_ends() {
        fn is_send<T: Send>(future: T) -> T {
            future
        }
        let endpoint = Endpoint::new().unwrap();
        let listener = is_send(asynchronous::Listener::bind(&endpoint, "test:7471")).await.unwrap();
        assert!(tokio::time::timeout(ms(10), listener.accept()).await.is_err());
        let client =
            is_send(asynchronous::Session::connect(&endpoint, &String::from("test:7471"))).await.unwrap();
        let server = is_send(listener.accept()).await.unwrap();
        let memory = Memory::register(&endpoint, offsets(1, 0..2000)).unwrap();

        let unanswered = client.fetch(b"", vec![memory.block(1000..).unwrap()]);
        assert!(tokio::time::timeout(ms(10), unanswered).await.is_err());
        tokio::time::sleep(ms(1)).await;
        let fetching = tokio::spawn(client.fetch(b"again", vec![memory.block(1000..).unwrap()]));
        let request = is_send(server.next_request()).await.unwrap().unwrap();
        assert_eq!(request.tag(), b"again");
        request.send(vec![memory.block(..1000).unwrap()]).await.unwrap();
        is_send(server.close()).await.unwrap();
        assert_offsets(1, 0, &fetching.await.unwrap().unwrap()[0]);
        assert!(client.next_request().await.unwrap().is_none());
    }
    on_both(|_| thread::spawn(both_ends).join().unwrap());
}
