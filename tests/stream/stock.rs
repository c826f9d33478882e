//! rdma-core's `rstream` as the peer. It checks our bytes, and we check its.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use testkit::{Child, Fabric, Impairment, PATIENCE, c_program, free_port, on_both, on_iwarp};
use ucma::net::{Stream, StreamListener};

use crate::pair::config;

on_both!(rstream_serves_us, we_serve_rstream);
on_iwarp!(guest: a_client_that_serves_no_reads_gets_every_byte, a_server_that_closes_on_a_slow_link_loses_nothing);

/// `iterations` times, the client sends `count` pieces of `size` bytes, and then the server does.
#[derive(Clone, Copy)]
struct Run {
    size: usize,
    count: usize,
    iterations: usize,
}

/// The first uses up the credits, and the second goes round both rings.
const RUNS: [Run; 2] =
    [Run { size: 61, count: 450, iterations: 2 }, Run { size: 100_003, count: 3, iterations: 2 }];

impl Run {
    fn rstream(self, address_option: &str, address: SocketAddr) -> Child {
        let Self { size, count, iterations } = self;
        let (ip, port) = (address.ip(), address.port());
        let options = format!(
            "{address_option} {ip} -p {port} -S {size} -C {count} -I {iterations} -B 32768 -T v -T b"
        );
        let pause = c_program("pause_after_accept.so");
        Child::spawn(Command::new("rstream").args(options.split(' ')).env("LD_PRELOAD", pause.get_program()))
    }

    fn play(self, mut stream: &Stream, is_client: bool) {
        let (mut sent, mut received) = ((0..=u8::MAX).cycle(), (0..=u8::MAX).cycle());
        let greeting = (16, 1);
        for (size, count) in [greeting].into_iter().chain(vec![(self.size, self.count); self.iterations]) {
            for is_our_turn in [is_client, !is_client] {
                for _ in 0..count {
                    if is_our_turn {
                        stream.write_all(&sent.by_ref().take(size).collect::<Vec<_>>()).unwrap();
                    } else {
                        let mut piece = vec![0; size];
                        stream.read_exact(&mut piece).unwrap();
                        assert!(piece.into_iter().eq(received.by_ref().take(size)), "wrong bytes arrived");
                    }
                }
            }
        }
    }
}

fn assert_content(rstream: Child) {
    let output = rstream.wait().success();
    assert!(output.stdout.contains("custom") && !output.stdout.contains("failed"), "{output:?}");
}

fn rstream_serves_us(fabric: Fabric) {
    RUNS.into_iter().for_each(|run| be_served(fabric, run, || ()));
}

fn be_served(fabric: Fabric, run: Run, once_connected: impl FnOnce()) {
    let address = fabric.v4(free_port());
    let mut server = run.rstream("-b", address);
    server.wait_until_listening(address.port());
    let mut stream = Stream::connect_with(address, &config()).unwrap();
    once_connected();
    run.play(&stream, true);
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    stream.close().unwrap();
    assert_content(server);
}

/// It closes while its TCP still holds bytes, just as an offer falls due, and in the second run credits.
fn a_server_that_closes_on_a_slow_link_loses_nothing(fabric: Fabric) {
    for (size, count) in [(10_000, 12), (61, 360)] {
        // Soft-iWARP fails a handshake whose reply is delayed until the server's first message has caught up.
        let link = Impairment::new(fabric, "delay 0ms").with_ethernet_mtu();
        be_served(fabric, Run { size, count, iterations: 1 }, || link.change("delay 100ms rate 2mbit"));
    }
}

fn we_serve_rstream(fabric: Fabric) {
    let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
    for run in RUNS {
        let client = run.rstream("-s", fabric.v4(listener.local_addr().port()));
        // Dropped with its last bytes still in flight.
        run.play(&listener.accept_timeout(PATIENCE).unwrap(), false);
        assert_content(client);
    }
}

fn a_client_that_serves_no_reads_gets_every_byte(fabric: Fabric) {
    let config = config().keep_alive(Duration::from_millis(10));
    let listener = StreamListener::bind_with(fabric.v4(0), &config).unwrap();
    let _delay = Impairment::new(fabric, "delay 20ms rate 8mbit");
    let run = Run { size: 100_000, count: 1, iterations: 1 };
    let client = run.rstream("-s", fabric.v4(listener.local_addr().port()));
    run.play(&listener.accept_timeout(PATIENCE).unwrap(), false);
    assert_content(client);
}
