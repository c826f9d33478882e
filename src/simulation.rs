//! Where `ucma-sim` stands in for the machine. Only a thread that it has started is affected.

use std::any::Any;
use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use crate::ucma_abi::{Errno, Kernel};

/// A value that is never freed.
pub type Static = &'static (dyn Any + Send + Sync);

/// A simulated host, as the calling thread's process sees it.
pub trait Host {
    /// Opens the connection manager's device.
    fn open_kernel(&self) -> Result<Arc<dyn Kernel>, Errno>;

    /// The `Library` that stands in for libibverbs.
    fn library(&self) -> Static;

    /// The process's value of the static at `address`, which `create` makes at the first call.
    fn local(&self, address: usize, create: fn() -> Static) -> Static;

    /// Its address on the route to `peer`, if it has a route.
    fn source_towards(&self, peer: IpAddr) -> Option<IpAddr>;

    /// The `enum rdma_driver_id` of its device with that index, unless that was removed.
    fn driver_id(&self, device: u32) -> Option<u32>;

    /// `RLIMIT_MEMLOCK`, if there is a limit.
    fn locked_memory_limit(&self) -> Option<u64>;
}

thread_local! {
    static HOST: Cell<Option<&'static dyn Host>> = const { Cell::new(None) };
}

/// The calling thread's host, if it is simulated.
#[inline]
pub fn host() -> Option<&'static dyn Host> {
    HOST.get()
}

/// Puts the calling thread on a simulated host, or back on the real one.
pub fn set_host(host: Option<&'static dyn Host>) {
    HOST.set(host);
}

/// Runs `work` on the real host.
#[inline]
pub fn outside<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<&'static dyn Host>);
    impl Drop for Restore {
        fn drop(&mut self) {
            HOST.set(self.0);
        }
    }

    let _restore = Restore(HOST.take());
    work()
}
