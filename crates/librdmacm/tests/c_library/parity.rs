//! One program, which calls every function, must see the same from both libraries.

use std::net::SocketAddr;

use testkit::{Fabric, c_program, on_both};

use crate::library::Library;

on_both!(guest: over_ipv4, over_ipv6);

fn over_ipv4(fabric: Fabric) {
    compare(fabric.v4(0));
}

fn over_ipv6(fabric: Fabric) {
    compare(fabric.v6(0));
}

fn compare(address: SocketAddr) {
    let [ours, stock] = [Library::Ours, Library::Stock].map(|library| {
        library.run(c_program("rdmacm_parity").arg(address.ip().to_string())).success().stdout
    });
    assert!(stock.ends_with("the end\n"));
    let (ours, stock): (Vec<_>, Vec<_>) = (ours.lines().collect(), stock.lines().collect());
    let differences: Vec<_> = (1..ours.len().min(stock.len()))
        .filter(|&at| ours[at] != stock[at])
        .take(12)
        .map(|at| format!("after  {}\nstock  {}\nours   {}\n", stock[at - 1], stock[at], ours[at]))
        .collect();
    assert!(ours == stock, "{}", differences.join("\n"));
}
