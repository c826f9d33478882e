//! The example's server, spoken to by hand and by its client.

use std::io::{Read, Write};
use std::process::Command;
use std::thread;

use testkit::{Child, Fabric, Hidden, Interface, PATIENCE, binary, hiding, on_both, on_roce, run};
use ucma::net::{Config, Stream};

on_both!(two_requests_share_a_stream, a_call_goes_over_rdma);
on_roce!(guest: a_client_without_a_device_uses_tcp);

/// The server, and its addresses for HTTP, for gRPC and for gRPC over TCP.
fn serve(fabric: Fabric) -> (Child, [String; 3]) {
    let mut server = Child::spawn(binary("web_server").args([fabric.v4(0); 3].map(|any| any.to_string())));
    let line = server.wait_for_line("listening on ");
    let addresses: Vec<_> = line.split(' ').skip(2).map(String::from).collect();
    (server, addresses.try_into().unwrap())
}

fn client(rdma: &str, tcp: &str) -> Command {
    let mut client = binary("web_client");
    client.args([rdma, tcp].map(|address| format!("http://{address}")));
    client
}

fn a_call_goes_over_rdma(fabric: Fabric) {
    let (mut server, [_, grpc, tcp]) = serve(fabric);
    assert_eq!(run(&mut client(&grpc, &tcp)).success().stdout, "Serving over RDMA\n");
    server.wait_for_line("a call from ");
}

fn a_client_without_a_device_uses_tcp(fabric: Fabric) {
    let (_server, [_, grpc, tcp]) = serve(fabric);
    let clients = [
        hiding(&[Hidden::CmNode], &client(&grpc, &tcp)),
        hiding(&[Hidden::Libibverbs], &client(&grpc, &tcp)),
        client(&Interface::without_rdma().v4(7471).to_string(), &tcp),
    ];
    for mut client in clients {
        assert_eq!(run(&mut client).success().stdout, "Serving over TCP\n");
    }
    // A server that is not there is no reason to fall back.
    assert!(!run(&mut client(&fabric.v4(7).to_string(), &tcp)).status.success());
}

fn two_requests_share_a_stream(fabric: Fabric) {
    let (server, [address, ..]) = serve(fabric);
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
    let greeting = format!("Hello over RDMA, {}\n", stream.local_addr());
    assert!(bodies == [&greeting, &body], "{responses:.400}");
    stream.close().unwrap();
    assert_eq!(server.kill().stderr, "");
}
