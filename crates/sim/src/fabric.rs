//! The hosts of one run, and the links between them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::adapter::Adapter;
use crate::host::Host;
use crate::network::{Condition, Link};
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
        self.change(a, b, |link| link.condition = Condition::Cut);
    }

    /// Holds all traffic between two hosts. No device or kernel gives up, so only the programs' timeouts end it.
    pub fn hold(&self, a: &Host, b: &Host) {
        self.change(a, b, |link| link.condition = Condition::Held);
    }

    /// Ends a cut or a hold. What was held arrives. What a cut has lost arrives only if its sender still resends it.
    pub fn heal(&self, a: &Host, b: &Host) {
        self.change(a, b, |link| link.condition = Condition::Up);
    }

    fn change(&self, a: &Host, b: &Host, change: impl Fn(&mut Link)) {
        let routes = [(a.index, b.index), (b.index, a.index)];
        self.core.with_world(|world| {
            world.change_links(|links| routes.into_iter().for_each(|route| change(links.get_mut(route))));
        });
    }

    /// From now on, packets between two hosts take this much longer each way.
    pub fn delay(&self, a: &Host, b: &Host, delay: Duration) {
        self.change(a, b, |link| link.delay = delay);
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
