//! What must be back where it began.

use std::fs;

use testkit::{CountingAllocator, Resources, eventually_eq, open_descriptors};
use ucma::cm::{EventChannel, PortSpace};

/// Tables keep the capacity of their busiest moment.
const HEAP_SLACK: usize = 16 << 10;

#[derive(Debug)]
pub struct Holdings {
    descriptors: usize,
    heap: usize,
}

impl Holdings {
    /// Fails unless the process is idle.
    pub fn now() -> Self {
        eventually_eq(|| fs::read_dir("/proc/self/task").unwrap().count(), 1);
        eventually_eq(Resources::current, Resources::default());
        Self { descriptors: open_descriptors(), heap: CountingAllocator::live_bytes() }
    }

    pub fn assert_restored(&self) {
        let now = Self::now();
        println!("Before: {self:?}\nAfter:  {now:?}");
        assert_eq!(now.descriptors, self.descriptors, "descriptors leaked");
        assert!(now.heap <= self.heap + HEAP_SLACK, "memory leaked");
    }
}

/// `idle` is what the open devices hold by themselves.
pub fn assert_only_the_listener_is_left(idle: Resources) {
    eventually_eq(kernel_ids, 1);
    eventually_eq(|| Resources { cm_ids: 0, ..Resources::current() }, Resources { cm_ids: 0, ..idle });
}

/// The ids on the whole machine, even those without a device, which `rdma resource` omits. The
/// kernel issues the lowest free handle, so they are the gaps in a long run of new ones.
fn kernel_ids() -> u32 {
    const RUN: u32 = 1024;
    let channel = EventChannel::open().unwrap();
    let ids: Vec<_> = (0..RUN).map(|_| channel.create_id(PortSpace::Tcp).unwrap()).collect();
    ids.last().map_or(0, ucma_model::handle) + 1 - RUN
}
