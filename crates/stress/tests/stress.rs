//! The short form of `cargo xtask stress`.

use std::time::Duration;

use testkit::{Child, binary, in_guest};

in_guest!(a_short_storm_leaves_nothing_behind);

fn a_short_storm_leaves_nothing_behind() {
    let short = "--destroys=2000 --connections=200 --seconds=15 --traffic=256 --besiegers=3 --visitors=5";
    let stress = Child::spawn(binary("stress").args(short.split(' ')));
    // The test runner's watchdog is the limit.
    print!("{}", stress.with_patience(Duration::from_secs(3600)).wait().success().stdout);
}
