//! The examples, against each other and against rdma-core's programs.

use std::net::SocketAddr;
use std::process::Command;

use testkit::{Child, Fabric, Hidden, example, hiding, on_both, on_roce, run};

on_both!(guest: client_and_server_work_without_librdmacm);
on_roce!(guest: datagram_talks_to_itself_and_udaddy, multicast_talks_to_itself_and_mckey);

mod released {
    use testkit::released;

    use super::*;

    on_both!(the_echo_examples_talk_to_those_of_the_last_release);

    fn the_echo_examples_talk_to_those_of_the_last_release(fabric: Fabric) {
        let pairings = [
            (released("echo_server"), example("echo_client")),
            (example("echo_server"), released("echo_client")),
        ];
        for (mut server, mut client) in pairings {
            let mut server = Child::spawn(server.arg(fabric.v4(0).to_string()));
            let output = run(client.arg(listening_address(&mut server).to_string())).success();
            assert!(output.stdout.contains("4096 B came back unchanged"), "{output:?}");
        }
    }
}

fn listening_address(server: &mut Child) -> SocketAddr {
    server.wait_for_line("listening on").split_whitespace().last().unwrap().parse().unwrap()
}

fn client_and_server_work_without_librdmacm(fabric: Fabric) {
    let start = |name, arguments: &[&str]| hiding(&[Hidden::Librdmacm], example(name).args(arguments));
    let mut server = Child::spawn(&mut start("cm_server", &[&fabric.v4(0).to_string()]));
    let address = listening_address(&mut server).to_string();

    let refused = run(example("cm_client").args([&address, &"x".repeat(5000)]));
    assert!(!refused.status.success() && refused.stderr.contains("the text is too long"), "{refused:?}");
    let output = run(&mut start("cm_client", &[&address, "hello, world"])).success();
    assert_eq!(output.stdout, "HELLO, WORLD\n");
    server.wait_for_line("left");
}

fn datagram_talks_to_itself_and_udaddy(fabric: Fabric) {
    const UDADDYS_PORT: u16 = 7174;
    let address = fabric.v4(UDADDYS_PORT);
    let ours = |role: &str| Child::spawn(example("datagram").args([role, &address.to_string()]));
    let udaddy = |flag: &str| Child::spawn(Command::new("udaddy").args([flag, &address.ip().to_string()]));
    let prints = |child: Child, text: &str| {
        let output = child.wait().success();
        assert!(output.stdout.contains(text), "{output:?}");
    };
    let from_udaddy = "received 10 datagrams, the last of 100 bytes";

    let mut server = ours("serve");
    listening_address(&mut server);
    prints(ours("ask"), "received 10 datagrams, the last of 6 bytes: answer");
    prints(server, "received 10 datagrams, the last of 8 bytes: question");

    let mut server = ours("serve");
    listening_address(&mut server);
    prints(udaddy("-s"), "data transfers complete");
    prints(server, from_udaddy);

    let mut server = udaddy("-b");
    server.wait_until_listening(UDADDYS_PORT);
    // It replies from the buffer that it received in, so our text comes back behind a routing header.
    let output = ours("ask").wait().success().stdout;
    assert!(output.contains(from_udaddy) && output.contains("question"), "{output}");
    prints(server, "data transfers complete");
}

/// `mckey` sleeps for three seconds, so both directions run at once, in a group each.
fn multicast_talks_to_itself_and_mckey(fabric: Fabric) {
    let [near, far] = [fabric, Fabric::roce_peer()].map(|end| end.v4(0).ip().to_string());
    let ours = |role: &str, ip: &str, group: &str| Child::spawn(example("multicast").args([role, ip, group]));
    let mckey = |options: &[&str]| Child::spawn(Command::new("stdbuf").args(["-oL", "mckey"]).args(options));

    let mut receivers = [
        mckey(&["-b", &near, "-m", "239.1.2.5"]),
        ours("receive", &near, "239.1.2.5"),
        ours("receive", &near, "239.1.2.6"),
    ];
    receivers.iter_mut().for_each(|receiver| drop(receiver.wait_for_line("joined")));
    let send = || mckey(&["-s", "-C", "1000", "-b", &far, "-m", "239.1.2.6"]);
    let sender = send();
    ours("send", &far, "239.1.2.5").wait().assert_success();
    sender.wait().assert_success();
    // `mckey` exits without waiting for its sends, so on a busy machine fewer than ten may have left.
    while receivers[2].is_running() {
        send().wait().assert_success();
    }

    let [stock, from_ours, from_stock] = receivers.map(|receiver| receiver.wait().success().stdout);
    assert!(stock.contains("data transfers complete"), "{stock}");
    assert!((0..10).all(|number| from_ours.contains(&format!(": message {number}\n"))), "{from_ours}");
    assert_eq!(from_stock.matches("received 100 bytes").count(), 10, "{from_stock}");
}
