//! What the peer gets when a program exits or is killed, and what works after `setuid`.

use std::thread;
use std::time::Duration;

use testkit::{Child, Fabric, Impairment, OrderedLink, c_program, free_port, on_both};

use crate::library::Library::{self, Ours, Stock};
use crate::library::Program;

on_both!(
    guest: an_exit_delivers_across_an_outage,
    a_shutdown_delivers_across_an_outage,
    an_exit_handler_may_still_send,
    a_killed_peer_is_a_reset,
    a_killed_stock_peer_looks_like_an_exit,
    a_new_socket_works_at_once_after_setuid,
);

/// A function of `rsocket_ending.c`, and the library that it runs on.
type Role<'a> = (Library, &'a str);

const COMPLETE: &str = "60000 bytes, then the end";

fn start((library, role): Role, fabric: Fabric, port: u16) -> Program {
    let host = fabric.v4(0).ip().to_string();
    library.spawn(c_program("rsocket_ending").args([role, &host]).env("PORT", port.to_string()))
}

/// The receiver, and a sender that waits for its cue.
fn connect(fabric: Fabric, receiver: Role, sender: Role) -> (Program, Program) {
    let port = free_port();
    let mut receiver = start(receiver, fabric, port);
    receiver.wait_until_listening(port);
    let mut sender = start(sender, fabric, port);
    sender.wait_for_line("connected");
    (receiver, sender)
}

fn verdict(receiver: Program) -> String {
    receiver.wait().success().stdout.lines().last().unwrap().to_owned()
}

/// Bytes are lost only if a packet has to be resent after the process is gone.
fn deliver_across_an_outage(fabric: Fabric, receiver: Role, role: &str) {
    // An exit waits 5 s, which on Linux 6.1 is time for two resends, and a packet out of order can take one.
    let _link = OrderedLink::new();
    let (receiver, mut sender) = connect(fabric, receiver, (Ours, role));
    let outage = Impairment::new(fabric, "loss 100%");
    sender.send_line("");
    sender.wait_for_line("written");
    thread::sleep(Duration::from_millis(200));
    drop(outage);
    sender.wait().assert_success();
    assert_eq!(verdict(receiver), COMPLETE);
}

fn an_exit_delivers_across_an_outage(fabric: Fabric) {
    for receiving in [Ours, Stock] {
        deliver_across_an_outage(fabric, (receiving, "receive"), "send_and_exit");
    }
}

fn a_shutdown_delivers_across_an_outage(fabric: Fabric) {
    deliver_across_an_outage(fabric, (Ours, "receive_until_hangup"), "shut_down_and_exit");
}

fn an_exit_handler_may_still_send(fabric: Fabric) {
    deliver_across_an_outage(fabric, (Ours, "receive"), "send_from_an_exit_handler");
}

fn verdict_after_a_kill(fabric: Fabric, sending: Library) -> String {
    let (mut receiver, mut sender) =
        connect(fabric, (Ours, "receive_without_goodbye"), (sending, "send_and_stay"));
    sender.send_line("");
    receiver.wait_for_line("all has come");
    let _ = sender.end(Child::kill);
    verdict(receiver)
}

fn a_killed_peer_is_a_reset(fabric: Fabric) {
    assert_eq!(verdict_after_a_kill(fabric, Ours), "60000 bytes, then ECONNRESET, and POLLERR");
}

/// rdma-core says no goodbye at a normal exit either.
fn a_killed_stock_peer_looks_like_an_exit(fabric: Fabric) {
    assert_eq!(verdict_after_a_kill(fabric, Stock), COMPLETE);
}

fn a_new_socket_works_at_once_after_setuid(fabric: Fabric) {
    start((Ours, "connect_at_once_after_setuid"), fabric, 0).wait().assert_success();
}
