//! `programs/peer.rs`, built against each crate, in all four pairings.

use std::convert::identity;
use std::net::SocketAddr;
use std::process::Command;

use testkit::{Child, Fabric, Hidden, example, free_port, hiding, on_both, on_roce, run};

on_both!(sideway_serves_ours, ours_serves_sideway, ours_serves_ours);
on_both!(guest: ours_needs_no_librdmacm);
on_roce!(guest: sideway_needs_librdmacm);

const SIDEWAY: &str = "peer_on_sideway";
const OURS: &str = "peer_on_ucma_sideway";

fn peer(program: &str, role: &str, address: SocketAddr) -> Command {
    let mut command = example(program);
    command.args([role, &address.to_string()]);
    command
}

fn without_librdmacm(command: Command) -> Command {
    hiding(&[Hidden::Librdmacm], &command)
}

fn exchange(fabric: Fabric, [server, client]: [&str; 2], wrap: fn(Command) -> Command) {
    let address = fabric.v4(free_port());
    let mut server = Child::spawn(&mut wrap(peer(server, "server", address)));
    server.wait_for_line("listening");
    let client = run(&mut wrap(peer(client, "client", address))).success().stdout;
    let server = server.wait().success().stdout;

    let answer = if fabric.is_iwarp() { "answer: Established" } else { "answer: ConnectResponse" };
    assert!(client.contains(answer), "{client}");
    assert!(server.contains(&format!("device: {} port", fabric.device)), "{server}");
    assert!(server.contains("checked 20000 bytes") && client.contains("checked 20000 bytes"));
}

/// Nothing of ours takes part.
mod long {
    use super::*;

    on_both!(sideway_serves_sideway);

    fn sideway_serves_sideway(fabric: Fabric) {
        exchange(fabric, [SIDEWAY, SIDEWAY], identity);
    }
}

fn sideway_serves_ours(fabric: Fabric) {
    exchange(fabric, [SIDEWAY, OURS], identity);
}

fn ours_serves_sideway(fabric: Fabric) {
    exchange(fabric, [OURS, SIDEWAY], identity);
}

fn ours_serves_ours(fabric: Fabric) {
    exchange(fabric, [OURS, OURS], identity);
}

fn ours_needs_no_librdmacm(fabric: Fabric) {
    exchange(fabric, [OURS, OURS], without_librdmacm);
}

/// Shows that the library really is hidden.
fn sideway_needs_librdmacm(fabric: Fabric) {
    let output = run(&mut without_librdmacm(peer(SIDEWAY, "server", fabric.v4(free_port()))));
    assert!(!output.status.success() && output.stderr.contains("CreateEventChannelError"), "{output:?}");
}
