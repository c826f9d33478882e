//! The clock, the links between hosts, and what is on its way.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use fastrand::Rng;

/// Packets keep their order within a lane, and may overtake those of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Data,
    /// RoCE's handshakes, which pass through both kernels.
    Management,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Up,
    /// Packets wait, and their senders' timeouts run.
    Cut,
    /// Packets wait, and so do those timeouts.
    Held,
}

/// The hosts that a packet goes from and to.
pub type Route = (usize, usize);

struct Link<E> {
    condition: Condition,
    delay: Duration,
    waiting: Vec<(Route, E)>,
    /// The latest arrival, by direction and lane.
    last: [[Duration; 2]; 2],
}

/// `E` is a packet or a timer.
pub struct Network<E> {
    pub now: Duration,
    pub rng: Rng,
    events: BTreeMap<(Duration, u64), (Option<Route>, E)>,
    events_added: u64,
    links: BTreeMap<Route, Link<E>>,
}

impl<E> Network<E> {
    pub fn new(rng: Rng) -> Self {
        Self { now: Duration::ZERO, rng, events: BTreeMap::new(), events_added: 0, links: BTreeMap::new() }
    }

    fn link(&mut self, (from, to): Route) -> &mut Link<E> {
        self.links.entry((from.min(to), from.max(to))).or_insert_with(|| Link {
            condition: Condition::Up,
            delay: Duration::ZERO,
            waiting: Vec::new(),
            last: Default::default(),
        })
    }

    fn add(&mut self, when: Duration, route: Option<Route>, event: E) {
        self.events_added += 1;
        self.events.insert((when, self.events_added), (route, event));
    }

    pub fn set_timer(&mut self, delay: Duration, timer: E) {
        self.add(self.now + delay, None, timer);
    }

    pub fn send(&mut self, route: Route, lane: Lane, packet: E) {
        let nanoseconds = match lane {
            Lane::Data => self.rng.u64(2_000..10_000),
            Lane::Management => self.rng.u64(5_000..100_000),
        };
        let earliest = self.now + Duration::from_nanos(nanoseconds);
        let link = self.link(route);
        let last = &mut link.last[usize::from(route.0 < route.1)][lane as usize];
        *last = earliest.saturating_add(link.delay).max(*last);
        let arrival = *last;
        self.add(arrival, Some(route), packet);
    }

    pub fn is_held(&mut self, route: Route) -> bool {
        self.link(route).condition == Condition::Held
    }

    /// Nothing may be due, or it would overtake what has waited.
    pub fn set_condition(&mut self, route: Route, condition: Condition) {
        let link = self.link(route);
        link.condition = condition;
        for (route, packet) in mem::take(&mut link.waiting) {
            self.add(self.now, Some(route), packet);
        }
    }

    pub fn set_delay(&mut self, route: Route, delay: Duration) {
        self.link(route).delay = delay;
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.events.first_key_value().map(|((when, _), _)| *when)
    }

    /// The next event whose time has come, with its route if it is a packet.
    pub fn take_due(&mut self) -> Option<(Option<Route>, E)> {
        loop {
            match self.events.first_entry().filter(|entry| entry.key().0 <= self.now)?.remove() {
                (Some(route), packet) if self.link(route).condition != Condition::Up => {
                    self.link(route).waiting.push((route, packet));
                }
                due => return Some(due),
            }
        }
    }
}
