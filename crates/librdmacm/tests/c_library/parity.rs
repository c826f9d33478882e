//! One program, which calls every function, must see the same from both libraries.

use testkit::{Fabric, on_both};

use crate::library::compare;

on_both!(guest: over_ipv4, over_ipv6);

fn over_ipv4(fabric: Fabric) {
    compare("rdmacm_parity", fabric.v4(0));
}

fn over_ipv6(fabric: Fabric) {
    compare("rdmacm_parity", fabric.v6(0));
}
