//! One program, which uses sockets as rsocket(7) describes, must see the same from both libraries.

use testkit::{Fabric, on_both, on_roce};

use crate::library::compare;

on_both!(guest: over_ipv4);
on_roce!(guest: over_ipv6);

fn over_ipv4(fabric: Fabric) {
    compare("rsocket_parity", fabric.v4(0));
}

fn over_ipv6(fabric: Fabric) {
    compare("rsocket_parity", fabric.v6(0));
}
