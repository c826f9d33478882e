//! Peers, networks and devices that fail.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;
use std::{env, thread};

use testkit::{
    Child, Fabric, Impairment, PATIENCE, ScratchDevice, on_both, on_iwarp, on_roce, rerun, rng, role,
};
use ucma::net::{Config, Stream, StreamListener};

use crate::pair::{assert_delivers, config, pair, pair_with, random_bytes, read_out};
use crate::seeded::exchange;

on_both!(a_killed_peer_is_no_end_of_stream);
on_both!(
    guest: removing_the_device_breaks_the_stream,
    keep_alive_finds_a_dead_network,
    an_exit_delivers_across_an_outage,
);
on_roce!(guest: lost_packets_lose_no_bytes);
on_iwarp!(guest: a_close_waits_for_bytes_that_tcp_still_holds);

fn a_killed_peer_is_no_end_of_stream(fabric: Fabric) {
    if role().is_some() {
        let mut stream = Stream::connect_with(env::var("SERVER").unwrap(), &config()).unwrap();
        stream.write_all(b"so far").unwrap();
        return thread::sleep(PATIENCE);
    }
    let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
    let client = Child::spawn(rerun("client").env("SERVER", listener.local_addr().to_string()));
    let mut stream = listener.accept_timeout(PATIENCE).unwrap();
    assert_eq!(stream.peek(&mut [0; 8]).unwrap(), 6);
    drop(client.kill());
    assert_eq!(read_out(&stream), (b"so far".to_vec(), Err(ErrorKind::ConnectionReset)));
    assert_eq!(stream.write(b"x").unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(stream.error().unwrap().raw_os_error(), Some(libc::ECONNRESET));
    assert_eq!(stream.close().unwrap_err().kind(), ucma::ErrorKind::ConnectionReset);
}

fn removing_the_device_breaks_the_stream(fabric: Fabric) {
    let device = ScratchDevice::new(fabric.transport);
    let (client, server) = pair(device.fabric());
    thread::scope(|scope| {
        for mut stream in [client, server] {
            // Dropping the stream closes the device, which the removal waits for.
            scope.spawn(move || {
                let error = stream.read(&mut [0]).unwrap_err();
                assert!(
                    matches!(error.kind(), ErrorKind::NetworkDown | ErrorKind::ConnectionReset),
                    "{error}"
                );
            });
        }
        device.delete();
    });
}

fn keep_alive_finds_a_dead_network(fabric: Fabric) {
    const INTERVAL: Duration = Duration::from_millis(200);
    let (mut client, mut server) =
        pair_with(fabric, &config().ack_timeout(testkit::ack_timeout(15)).close_timeout(INTERVAL));
    client.set_keep_alive(Some(INTERVAL)).unwrap();
    thread::sleep(2 * INTERVAL);
    server.write_all(b"!").unwrap();
    assert_eq!(client.read(&mut [0; 8]).unwrap(), 1);

    let _cut = Impairment::new(fabric, "loss 100%");
    let error = client.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
}

fn lost_packets_lose_no_bytes(fabric: Fabric) {
    let (client, server) =
        pair_with(fabric, &config().ack_timeout(testkit::ack_timeout(15)).stream_buffers(16 << 10, 16 << 10));
    let _loss = Impairment::new(fabric, "loss 1%");
    exchange(&client, &server, 200_000, &mut rng());
}

fn a_close_waits_for_bytes_that_tcp_still_holds(fabric: Fabric) {
    let (mut client, server) = pair_with(fabric, &config().stream_buffers(1 << 20, 1 << 20));
    let _delay = Impairment::new(fabric, "delay 40ms");
    let bytes = random_bytes(&mut rng(), 500_000);
    thread::scope(|scope| {
        // Its answers reach a socket that has closed, unless the close waits.
        scope.spawn(|| assert_delivers(&server, &bytes));
        client.write_all(&bytes).unwrap();
        drop(client);
    });
}

fn an_exit_delivers_across_an_outage(fabric: Fabric) {
    let bytes = random_bytes(&mut testkit::Rng::with_seed(1), 120_000);
    let config = config().stream_buffers(1 << 18, 1 << 18).ack_timeout(testkit::ack_timeout(18));
    if let Some(role) = role() {
        let address = env::var("SERVER").unwrap();
        let go_ahead = || drop(std::io::stdin().lines().next());
        if role == "exit" {
            let mut stream = Stream::connect_with(address, &config).unwrap();
            go_ahead();
            stream.write_all(&bytes).unwrap();
            println!("written");
            std::process::exit(0);
        }
        #[cfg(feature = "tokio")]
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let mut stream = ucma::net::tokio::Stream::connect_with(address, &config).await.unwrap();
            go_ahead();
            tokio::io::AsyncWriteExt::write_all(&mut stream, &bytes).await.unwrap();
        });
        return println!("written");
    }
    let listener = StreamListener::bind_with(fabric.v4(0), &config).unwrap();
    let link = Impairment::new(fabric, "");
    for role in ["exit"].into_iter().chain(cfg!(feature = "tokio").then_some("return")) {
        let mut client = Child::spawn(rerun(role).env("SERVER", listener.local_addr().to_string()));
        let stream = listener.accept_timeout(PATIENCE).unwrap();
        link.change("loss 100%");
        client.send_line("go");
        client.wait_for_line("written");
        thread::sleep(Duration::from_millis(400));
        link.change("");
        assert_delivers(stream, &bytes);
        client.wait().assert_success();
    }
}

mod long {
    use super::*;

    on_roce!(guest: a_write_finds_a_dead_network_though_keep_alive_was_turned_off);

    /// Soft-RoCE would resend for ever.
    fn a_write_finds_a_dead_network_though_keep_alive_was_turned_off(fabric: Fabric) {
        let (mut client, _server) = pair_with(fabric, &Config::new().io_timeout(Duration::from_secs(100)));
        client.set_keep_alive(None).unwrap();
        let _cut = Impairment::new(fabric, "loss 100%");
        assert_eq!(client.write_all(&[1; 1 << 20]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}
