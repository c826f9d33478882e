//! The hosts of one run, and the links between them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::adapter::Adapter;
use crate::device::Device;
use crate::host::Host;
use crate::link::Link;
use crate::threads::Core;

/// Networks, on each of which every device has a link to every other. A packet takes some microseconds.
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

    /// The link between two devices, to disturb it alone.
    pub fn link(&self, from: &Device, to: &Device) -> Link {
        Link { core: Arc::clone(&self.core), routes: vec![(from.index, to.index)], is_one_way: false }
    }

    /// All links between two hosts, as one.
    fn links(&self, a: &Host, b: &Host) -> Link {
        let routes = self.core.with_world(|world| {
            let (ours, theirs) = (&world.hosts[a.index].devices, &world.hosts[b.index].devices);
            ours.iter().flat_map(|&from| theirs.iter().map(move |&to| (from, to))).collect()
        });
        Link { core: Arc::clone(&self.core), routes, is_one_way: false }
    }

    /// Stops all traffic between two hosts. Their devices resend, and in the end give up.
    pub fn cut(&self, a: &Host, b: &Host) {
        self.links(a, b).cut();
    }

    /// Holds all traffic between two hosts. No device or kernel gives up, so only the programs' timeouts end it.
    pub fn hold(&self, a: &Host, b: &Host) {
        self.links(a, b).hold();
    }

    /// Ends a cut or a hold. What was held arrives. What a cut has lost arrives only if its sender still resends it.
    pub fn heal(&self, a: &Host, b: &Host) {
        self.links(a, b).heal();
    }

    /// From now on, packets between two hosts take this much longer each way.
    pub fn delay(&self, a: &Host, b: &Host, delay: Duration) {
        self.links(a, b).delay(delay);
    }

    /// From now on, a panic whose message has these words does not fail the run, and the lack of one does.
    ///
    /// If it unwinds a process's function, that process dies. The test's own must not end so.
    pub fn expect_panic(&self, words: &str) {
        self.core.with(|_, scheduler| scheduler.panics.expect(words));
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
