//! `ucma ping`, against itself, rping, and peers that misbehave.

use std::net::SocketAddr;
use std::process::Command;

use testkit::{
    Child, Fabric, Hidden, Interface, PATIENCE, free_port, hiding, in_guest, on_both, on_roce, run,
};
use ucma::net::{Config, Connection, Listener};

use crate::support::{Records, interrupt, json, listen, number, start_listener, text, ucma};

on_both!(against_itself, against_rping, a_listener_serves_many_until_interrupted);
on_roce!(
    wrong_data_fails,
    a_silent_peer_times_out_or_is_interrupted,
    a_listener_with_a_count_judges_its_client
);
in_guest!(
    without_librdmacm,
    over_a_link_local_address,
    with_no_address_it_listens_on_all,
    failures_to_connect_have_their_codes
);

fn against_itself(fabric: Fabric) {
    for (local, size) in [(fabric.v4(0), 1), (fabric.v6(0), 100_000)] {
        let (server, address) = listen(&format!("ping --listen {local} --count 3"));
        let client = json(&format!("ping {address} --count 3 --size {size}")).exits(0);
        let connected = client.one("connected");
        assert_eq!(text(&connected["peer"]), address.to_string());
        let steps =
            ["look_up", "resolve_address", "resolve_route", "create_queues", "handshake", "establish"];
        let times = steps.map(|step| number(&connected["setup_us"][step]));
        assert!(times[1..].iter().all(|time| *time > 0.0), "{connected}");
        assert!(times.iter().sum::<f64>() <= number(&connected["setup_us"]["total"]) + 0.01, "{connected}");
        assert_eq!(client.all("round").len(), 3);
        assert_eq!(client.one("ping_summary")["bytes"], size);
        assert_eq!(Records::from(server.wait()).exits(0).one("client")["rounds"], 3);
    }
}

fn rping(role: &str, address: SocketAddr) -> Command {
    let mut command = Command::new("rping");
    let (ip, port) = (address.ip().to_string(), address.port().to_string());
    command.args([role, "-a", &ip, "-p", &port, "-C", "3", "-S", "5000", "-V"]);
    command
}

fn against_rping(fabric: Fabric) {
    for mut address in [fabric.v4(0), fabric.v6(0)] {
        let (ours, listening) = listen(&format!("ping --listen {address} --count 3"));
        run(&mut rping("-c", listening)).assert_success();
        assert_eq!(Records::from(ours.wait()).exits(0).one("client")["rounds"], 3);

        address.set_port(free_port());
        let mut theirs = Child::spawn(rping("-s", address).arg("-v"));
        theirs.wait_until_listening(address.port());
        let client = run(&mut ucma(&format!("ping {address} -c 3 -s 5000"))).success();
        assert!(client.stdout.contains("3 rounds of 5000 bytes came back intact"), "{}", client.stdout);
        assert_eq!(theirs.wait().stdout.matches("server ping data").count(), 3);
    }
}

fn without_librdmacm() {
    let hidden = |arguments: String| hiding(&[Hidden::Librdmacm], &ucma(&arguments));
    let (server, address) =
        start_listener(&mut hidden(format!("ping --listen {} -c 1 --json", Fabric::roce().v4(0))));
    run(&mut hidden(format!("ping {address} -c 1"))).assert_success();
    server.wait().assert_success();
}

fn with_no_address_it_listens_on_all() {
    let (server, address) = listen("ping --listen :0");
    for fabric in [Fabric::roce(), Fabric::iwarp()] {
        for peer in [fabric.v4(address.port()), fabric.v6(address.port())] {
            json(&format!("ping {peer} -c 1")).exits(0);
        }
    }
    assert_eq!(interrupt(server).exits(0).one("listener_summary")["clients"], 4);
}

fn over_a_link_local_address() {
    let devices = json("devices").exits(0);
    let addresses = devices.all("device")[0]["ports"][0]["addresses"].as_array().unwrap();
    let zoned = addresses.iter().map(|entry| text(&entry["address"])).find(|ip| ip.ends_with("%v0")).unwrap();
    let (server, _) = listen(&format!("ping --listen {zoned} -c 1"));
    let client = json(&format!("ping {zoned} --source {zoned} -c 1")).exits(0);
    assert_eq!(client.one("connected")["device"], "rxe0");
    server.wait().assert_success();
}

fn a_listener_serves_many_until_interrupted(fabric: Fabric) {
    let (mut server, address) = listen(&format!("ping --listen {} --size 1K", fabric.v4(0)));
    let [stays, leaves] = [(); 2].map(|()| {
        let mut client = Child::spawn(&mut ucma(&format!("ping {address} --interval 1h --json")));
        client.wait_for_line(r#""type":"round""#);
        client
    });
    json(&format!("ping {address} -c 1 --size 1025")).exits(4);
    server.wait_for_line("asked for 1025 bytes");
    assert_eq!(interrupt(leaves).exits(0).one("ping_summary")["rounds"], 1);

    let server = interrupt(server).exits(0);
    let summary = server.one("listener_summary");
    assert_eq!((number(&summary["clients"]), number(&summary["failed"])), (3.0, 1.0));
    drop(stays);
}

fn a_listener_with_a_count_judges_its_client(fabric: Fabric) {
    let arguments = format!("ping --listen {} --count 2", fabric.v4(0));
    let (server, address) = listen(&arguments);
    assert!(json(&format!("ping {address} --count 1 --quiet")).exits(0).all("round").is_empty());
    Records::from(server.wait()).fails(4, "left after 1 of 2 rounds");

    let (server, address) = listen(&arguments);
    let stranger = Connection::connect(address).unwrap();
    stranger.send(b"hello").unwrap();
    Records::from(server.wait()).fails(5, "a message of 5 bytes");

    interrupt(listen(&arguments).0).exits(130);
}

fn mock_listener(fabric: Fabric) -> (Listener, impl Fn(&str) -> Child) {
    let listener = Listener::bind_with(fabric.v4(0), &Config::new().io_timeout(PATIENCE)).unwrap();
    let address = listener.local_addr();
    (listener, move |options: &str| Child::spawn(&mut ucma(&format!("ping {address} -c 1 --json {options}"))))
}

fn wrong_data_fails(fabric: Fabric) {
    let (listener, start) = mock_listener(fabric);
    let client = start("");
    // It answers in the right order, and writes nothing.
    let connection = listener.accept().unwrap();
    for _ in 0..2 {
        connection.send(&connection.recv().unwrap()).unwrap();
    }
    let client = Records::from(client.wait()).fails(5, "byte 0 is 0xff");
    assert_eq!(client.one("ping_summary")["rounds"], 0);
}

fn a_silent_peer_times_out_or_is_interrupted(fabric: Fabric) {
    let (listener, start) = mock_listener(fabric);
    let client = start("--timeout 1h");
    let _unanswered = listener.next().unwrap();
    interrupt(client).exits(130);

    let client = start("--timeout 1h");
    let connection = listener.accept().unwrap();
    connection.recv().unwrap();
    assert_eq!(interrupt(client).exits(130).one("ping_summary")["rounds"], 0);

    Records::from(start("--timeout 500ms").wait()).fails(4, "within 500ms");
}

fn failures_to_connect_have_their_codes() {
    let refused = json(&format!("ping {}", Fabric::roce().v4(free_port()))).fails(4, "nobody listens");
    assert!(text(&refused.one("error")["hint"]).contains("ucma ping --listen"));
    json(&format!("ping {}", Interface::without_rdma().v4(7174))).fails(3, "no RDMA device");
    let (_server, address) = listen(&format!("ping --listen {}", Fabric::roce().v4(0)));
    json(&format!("ping --listen {address}")).fails(3, "address in use");
}
