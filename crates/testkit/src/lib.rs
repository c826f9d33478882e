//! What the tests of this workspace share. Everything here panics on failure, with a message that names the cause.
//!
//! Add the testkit with `testkit.workspace = true` under `[dev-dependencies]`. Write a function, and
//! name it in a macro:
//!
//! ```no_run
//! use std::process::Command;
//! use testkit::{Child, Fabric, free_port, on_both};
//!
//! on_both!(rping_listens);
//!
//! fn rping_listens(fabric: Fabric) {
//!     let address = fabric.v4(free_port());
//!     let (ip, port) = (address.ip().to_string(), address.port().to_string());
//!     let mut server = Child::spawn(Command::new("rping").args(["-s", "-a", &ip, "-p", &port]));
//!     server.wait_until_listening(address.port());
//! }
//! ```
//!
//! | Macro | Function | Tests |
//! |---|---|---|
//! | `on_both!(a, b)` | `fn a(fabric: Fabric)` | `a::roce`, `a::iwarp` |
//! | `on_roce!(a)`, `on_iwarp!(a)` | the same | one of those |
//! | `on_both!(guest: a)`, and so on | the same | `a::guest::roce`, `a::guest::iwarp` |
//! | `in_guest!(a)` | `fn a()` | `a::guest` |
//!
//! The functions may return a `Result`. The tests are `#[ignore]`d, which marks them as device tests, and
//! they fail without a device. Use the guest forms for a test that changes devices or the network, needs
//! root, or needs both RoCE devices. Assert outcomes and never speed: the guest is usually emulated.
//!
//! | To do this | Use |
//! |---|---|
//! | Get addresses and names | `fabric.v4(port)`, `.v6(port)`, `.device`, `.interface.name`, `.is_iwarp()`, `free_port()` |
//! | Reach the guest's other interfaces | `Fabric::roce_peer()`, `Interface::without_rdma()` |
//! | Wait | `eventually("it closes", condition)`, `eventually_eq(observe, expected)`, `PATIENCE` for your own timeouts |
//! | Run a program to its end | `run(&mut command).success().stdout`, `shell("script")` |
//! | Run one beside the test | `Child::spawn`, `wait_for_line`, `wait_until_listening`, `send_line`, `signal`, `wait`, `kill` |
//! | Find a program | `example("echo_server")`, `binary("ucma")`, `c_program("peer")`, `build_dir()` |
//! | Talk to the last release | `released("echo_server")`, `"echo_client"`, or `"NAME"` for `tests/released/NAME.rs`, in a module named `released` |
//! | Run part of a test in another process | `rerun("client")`, and `role()` at the top of the test; `holds_after_fork` |
//! | Look for leaks | `Resources::current()`, `Resources::cm_ids()`, `Resources::of(pid)`, `open_descriptors()` |
//! | Lose or delay packets (guest) | `Netem::new("loss 100%")` |
//! | Remove and add a device (guest) | `ScratchDevice::new(fabric.transport)`, `fabric`, `delete`, `add` |
//! | Get several links, and impair each (guest) | `Rails::new(fabric.transport, 4)`, `addresses`, `impair`, `bytes_sent` |
//! | Leave only the iWARP device (guest) | `WithoutRoce::new()` |
//! | Hide a library or a device node (guest) | `hiding(&[Hidden::Librdmacm], &command)` |
//! | Limit a process as a container does (guest) | `Cgroup::new(&[("rdma.max", …)])`, `add` |
//! | Check the kernel's log (guest) | `KernelLog::mark()`, `messages`, `assert_clean` |
//! | Count allocations | `CountingAllocator` as the `#[global_allocator]`, `measure`, `live_bytes` |
//! | Check data | `offsets(salt, range)`, `assert_offsets`, `mixed_pieces` |
//! | Get random numbers | `rng()`, which prints the `UCMA_SEED` that repeats them |
//!
//! Each `tests/c/NAME.c` of a package under test becomes `c_program("NAME")`, linked with librdmacm and
//! libibverbs if it uses them. Names are shared by the whole workspace. Headers beside it may hold
//! common code, and `tests/c/preload/NAME.c` becomes the library `NAME.so` beside the programs.

mod allocator;
mod cgroup;
mod child;
mod fabric;
mod hide;
mod kernel_log;
mod macros;
mod network;
mod offsets;
mod programs;
mod rails;
mod resources;
mod wait;

use std::hash::{BuildHasher, RandomState};
use std::{env, fs};

pub use allocator::{Allocations, CountingAllocator};
pub use cgroup::Cgroup;
pub use child::{Child, Output, holds_after_fork, run, shell};
pub use fabric::{Fabric, Interface, Transport, free_port};
pub use fastrand::Rng;
pub use hide::{Hidden, hiding};
pub use kernel_log::KernelLog;
pub use network::{Impairment, Netem, OrderedLink, ScratchDevice, WithoutRoce};
pub use offsets::{assert_offsets, mixed_pieces, offsets};
pub use programs::{binary, build_dir, c_program, example, released, rerun, role};
pub use rails::Rails;
pub use resources::{Resources, is_listening, open_descriptors};
pub use wait::{PATIENCE, ack_timeout, eventually, eventually_eq};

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
