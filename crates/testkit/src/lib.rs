//! What the tests of this workspace share. `docs/contributing.md` shows how to use it.
//!
//! Everything here panics on failure, with a message that names the cause.

mod allocator;
mod child;
mod fabric;
mod hide;
mod kernel_log;
mod macros;
mod network;
mod programs;
mod resources;
mod wait;

use std::hash::{BuildHasher, RandomState};
use std::{env, fs};

pub use allocator::{Allocations, CountingAllocator};
pub use child::{Child, Output, run, shell};
pub use fabric::{Fabric, Interface, Transport, free_port};
pub use fastrand::Rng;
pub use hide::{Hidden, hiding};
pub use kernel_log::KernelLog;
pub use network::{Impairment, Netem, ScratchDevice, WithoutRoce};
pub use programs::{binary, build_dir, c_program, example, released, rerun, role};
pub use resources::{Resources, is_listening, open_descriptors};
pub use wait::{PATIENCE, eventually, eventually_eq};

/// A generator whose seed is printed. Set `UCMA_SEED` to repeat a run.
pub fn rng() -> Rng {
    let chosen = env::var("UCMA_SEED").ok().map(|seed| seed.parse().expect("UCMA_SEED is a number"));
    let seed = chosen.unwrap_or_else(|| RandomState::new().hash_one(()));
    eprintln!("UCMA_SEED={seed}");
    Rng::with_seed(seed)
}

/// The first two numbers of the running kernel's release.
pub fn kernel_version() -> (u32, u32) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").expect("/proc is mounted");
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().expect("a version"));
    (numbers.next().expect("a major version"), numbers.next().expect("a minor version"))
}

/// Fails unless this is the guest, where a test may change devices and the network.
#[track_caller]
pub fn require_guest() {
    assert!(env::var_os("UCMA_TEST_GUEST").is_some(), "this needs the guest: use `cargo xtask test --guest`");
}
