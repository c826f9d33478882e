//! The hosts of one run, and the links between them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::adapter::Adapter;
use crate::host::Host;
use crate::network::Condition;
use crate::threads::Core;

/// A network on which every host has a link to every other. A packet takes some microseconds.
#[derive(Clone)]
pub struct Fabric {
    pub(crate) core: Arc<Core>,
    pub(crate) seed: u64,
    pub(crate) adapter: Adapter,
}

impl Fabric {
    /// The host with that name, which is added at the first call. The test itself runs on `"test"`.
    pub fn host(&self, name: &str) -> Host {
        let index = self
            .core
            .with_world(|world| world.find_host(name).unwrap_or_else(|| world.add_host(name, self.adapter)));
        Host { core: Arc::clone(&self.core), index }
    }

    /// Adds a host with another adapter than the run's. RoCE and iWARP do not hear each other.
    ///
    /// # Panics
    /// If the name is taken.
    #[track_caller]
    pub fn host_with(&self, name: &str, adapter: Adapter) -> Host {
        let added = self
            .core
            .with_world(|world| world.find_host(name).is_none().then(|| world.add_host(name, adapter)));
        let Some(index) = added else { panic!("the fabric has a host named {name:?} already") };
        Host { core: Arc::clone(&self.core), index }
    }

    /// Stops all traffic between two hosts. Their devices resend, and in the end give up.
    pub fn cut(&self, a: &Host, b: &Host) {
        self.set(a, b, Condition::Cut);
    }

    /// Holds all traffic between two hosts. No device or kernel gives up, so only the programs' timeouts end it.
    pub fn hold(&self, a: &Host, b: &Host) {
        self.set(a, b, Condition::Held);
    }

    /// Ends a cut or a hold. What was sent meanwhile arrives, unless its sender has given up.
    pub fn heal(&self, a: &Host, b: &Host) {
        self.set(a, b, Condition::Up);
    }

    fn set(&self, a: &Host, b: &Host, condition: Condition) {
        self.core.with_world(|world| {
            world.run_due();
            world.network.set_condition((a.index, b.index), condition);
        });
    }

    /// From now on, packets between two hosts take this much longer each way.
    pub fn delay(&self, a: &Host, b: &Host, delay: Duration) {
        self.core.with_world(|world| world.network.set_delay((a.index, b.index), delay));
    }

    /// The seed of this run.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The adapter of its hosts.
    pub fn adapter(&self) -> Adapter {
        self.adapter
    }

    /// A number that the seed decides, for choosing faults and their moments.
    ///
    /// # Panics
    /// If the range is empty.
    #[track_caller]
    pub fn random(&self, range: Range<u64>) -> u64 {
        assert!(!range.is_empty(), "no number lies in {range:?}");
        self.core.with_world(|world| world.network.rng.u64(range))
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("seed", &self.seed).field("adapter", &self.adapter.name()).finish()
    }
}
