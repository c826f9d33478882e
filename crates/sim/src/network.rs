//! The clock, the links between devices, and what is on its way.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use fastrand::Rng;

/// Packets keep their order within a lane, and may overtake those of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// RoCE's work, which a cut loses.
    Roce,
    /// RoCE's handshakes, which pass through both kernels.
    Management,
    /// All of iWARP.
    Tcp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Up,
    /// The senders' timeouts run. What a kernel would resend waits, and the rest is lost.
    Cut,
    /// Packets wait, and so do those timeouts.
    Held,
}

/// The devices that a packet goes from and to.
pub type Route = (usize, usize);

/// One direction of a link.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub condition: Condition,
    pub delay: Duration,
}

#[derive(Default)]
pub struct Links {
    changed: BTreeMap<Route, Link>,
    /// The devices whose ports are down, which cuts all their links.
    pub down: BTreeSet<usize>,
}

impl Links {
    fn get(&self, route: Route) -> Link {
        let link = self.changed.get(&route).copied().unwrap_or_default();
        let is_down = self.down.contains(&route.0) || self.down.contains(&route.1);
        if is_down { Link { condition: Condition::Cut, ..link } } else { link }
    }

    pub fn get_mut(&mut self, route: Route) -> &mut Link {
        self.changed.entry(route).or_default()
    }

    pub fn is_cut(&self, route: Route) -> bool {
        self.get(route).condition == Condition::Cut
    }

    /// Whether a packet, or the answer to it, would be held.
    pub fn is_held(&self, (from, to): Route) -> bool {
        [(from, to), (to, from)].into_iter().any(|route| self.get(route).condition == Condition::Held)
    }
}

/// `E` is a packet or a timer.
pub struct Network<E> {
    pub now: Duration,
    pub rng: Rng,
    links: Links,
    events: BTreeMap<(Duration, u64), Scheduled<E>>,
    events_added: u64,
    /// The packets that have come to a link that is not up.
    waiting: Vec<Scheduled<E>>,
    latest_arrivals: BTreeMap<(Route, Lane), Duration>,
}

/// A timer takes no route.
type Scheduled<E> = (Option<(Route, Lane)>, E);

impl<E> Network<E> {
    pub fn new(rng: Rng) -> Self {
        Self {
            now: Duration::ZERO,
            rng,
            links: Links::default(),
            events: BTreeMap::new(),
            events_added: 0,
            waiting: Vec::new(),
            latest_arrivals: BTreeMap::new(),
        }
    }

    fn add(&mut self, when: Duration, event: Scheduled<E>) {
        self.events_added += 1;
        self.events.insert((when, self.events_added), event);
    }

    pub fn set_timer(&mut self, delay: Duration, timer: E) {
        self.add(self.now + delay, (None, timer));
    }

    pub fn send(&mut self, route: Route, lane: Lane, packet: E) {
        let nanoseconds = match lane {
            Lane::Roce if self.links.is_cut(route) => return,
            Lane::Roce | Lane::Tcp => self.rng.u64(2_000..10_000),
            Lane::Management => self.rng.u64(5_000..100_000),
        };
        let earliest = self.now + Duration::from_nanos(nanoseconds);
        let latest = self.latest_arrivals.entry((route, lane)).or_default();
        *latest = earliest.saturating_add(self.links.get(route).delay).max(*latest);
        let arrival = *latest;
        self.add(arrival, (Some((route, lane)), packet));
    }

    pub fn links(&self) -> &Links {
        &self.links
    }

    /// Nothing may be due, or it would overtake what has waited.
    pub fn change_links(&mut self, change: impl FnOnce(&mut Links)) {
        change(&mut self.links);
        for packet in mem::take(&mut self.waiting) {
            self.add(self.now, packet);
        }
    }

    /// Drops all that is on its way.
    pub fn clear(&mut self) {
        (self.events, self.waiting, self.latest_arrivals) = Default::default();
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.events.first_key_value().map(|((when, _), _)| *when)
    }

    /// The next event whose time has come, with its route if it is a packet.
    pub fn take_due(&mut self) -> Option<(Option<Route>, E)> {
        loop {
            let (way, event) = self.events.first_entry().filter(|entry| entry.key().0 <= self.now)?.remove();
            let Some((route, lane)) = way else { return Some((None, event)) };
            match self.links.get(route).condition {
                Condition::Up => return Some((Some(route), event)),
                Condition::Cut if lane == Lane::Roce => {}
                Condition::Cut | Condition::Held => self.waiting.push((way, event)),
            }
        }
    }
}
