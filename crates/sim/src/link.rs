//! The way between two devices, and what can befall it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::network::{self, Condition, Route};
use crate::threads::Core;

/// The traffic between two devices, from [`Fabric::link`](crate::Fabric::link).
#[derive(Clone)]
pub struct Link {
    pub(crate) core: Arc<Core>,
    /// Each from the first end to the second.
    pub(crate) routes: Vec<Route>,
    pub(crate) is_one_way: bool,
}

impl Link {
    /// Only the traffic from the first device to the second.
    #[must_use]
    pub fn one_way(&self) -> Self {
        Self { is_one_way: true, ..self.clone() }
    }

    /// Stops the traffic. The devices resend, and in the end give up.
    pub fn cut(&self) {
        self.change(|link| link.condition = Condition::Cut);
    }

    /// Holds the traffic. No device or kernel gives up, so only the programs' timeouts end it.
    pub fn hold(&self) {
        self.change(|link| link.condition = Condition::Held);
    }

    /// Ends a cut or a hold. What was held arrives. What a cut has lost arrives only if its sender still resends it.
    pub fn heal(&self) {
        self.change(|link| link.condition = Condition::Up);
    }

    /// From now on, each packet takes this much longer.
    pub fn delay(&self, delay: Duration) {
        self.change(|link| link.delay = delay);
    }

    fn change(&self, change: impl Fn(&mut network::Link)) {
        let back = self.routes.iter().filter(|_| !self.is_one_way).map(|&(from, to)| (to, from));
        let routes = self.routes.iter().copied().chain(back);
        self.core.with_world(|world| {
            world.change_links(|links| routes.for_each(|route| change(links.get_mut(route))));
        });
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ends: Vec<_> = self.core.with_world(|world| {
            let ip = |device: usize| world.kernel.devices[device].ip;
            self.routes.iter().map(|&(from, to)| (ip(from), ip(to))).collect()
        });
        f.debug_struct("Link").field("ends", &ends).field("is_one_way", &self.is_one_way).finish()
    }
}
