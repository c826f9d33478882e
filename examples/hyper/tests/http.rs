//! The example, spoken to by hand.

use std::io::{Read, Write};
use std::thread;

use testkit::{Child, Fabric, PATIENCE, binary, on_both};
use ucma::net::{Config, Stream};

on_both!(two_requests_share_a_stream);

fn two_requests_share_a_stream(fabric: Fabric) {
    let mut server = Child::spawn(binary("hyper_server").arg(fabric.v4(0).to_string()));
    let line = server.wait_for_line("listening on ");
    let address = line.trim_start_matches("listening on ");
    let stream = Stream::connect_with(address, &Config::new().io_timeout(PATIENCE)).unwrap();

    // Larger than the buffers, so that the echo flows while the request does.
    let body: String = (0..80_000).map(|number| format!("{number},")).collect();
    let requests = format!(
        "GET / HTTP/1.1\r\nHost: example\r\n\r\n\
         POST / HTTP/1.1\r\nHost: example\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut responses = String::new();
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(requests.as_bytes()).unwrap());
        (&stream).read_to_string(&mut responses).unwrap();
    });

    let bodies: Vec<_> = responses
        .split("HTTP/1.1 200 OK\r\n")
        .filter_map(|response| Some(response.split_once("\r\n\r\n")?.1))
        .collect();
    assert!(bodies == ["Hello over RDMA\n", &body], "{responses:.400}");
    stream.close().unwrap();
    assert_eq!(server.kill().stderr, "");
}
