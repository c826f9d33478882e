//! One session's state machine, with the links and the memory that it speaks of.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use ucma::Result;
use ucma::cm::Key;
use ucma::verbs::{Completion, QueueKey};

use super::link::{Arrival, Link};
use super::reaper::Reaper;
use crate::proto::greeting::Greeting;
use crate::proto::{Event, Outcome, RailState, Read, Session};
use crate::registry::Pinned;
use crate::signal::{Signal, Waiters};

/// A rail of a session. It is also the context of its link's id.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub session: u64,
    pub rail: usize,
}

/// What an unfinished transfer holds.
pub struct Cargo {
    pub memories: Vec<Arc<Pinned>>,
    pub outcome: Arc<Signal<Outcome>>,
    /// Its blocks, if its handle was dropped.
    pub abandoned: Option<Box<dyn Send>>,
}

/// A dial that the driver is to start.
pub struct Dial {
    pub place: Place,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub greeting: Greeting,
}

#[derive(Default)]
pub struct DialQueue {
    pub waiting: VecDeque<Dial>,
    pub running: usize,
}

/// What all of an endpoint's sessions work with.
#[derive(Default)]
pub struct Workshop {
    pub places: BTreeMap<QueueKey, Place>,
    /// Those that are likely to time out, and apart from them the urgent ones.
    pub dials: [DialQueue; 2],
    /// To be woken once the lock is released.
    pub to_wake: Waiters,
    /// Destroying an id can wait for the network. Blocks must not wait behind that, and their destructors are the
    /// caller's code.
    pub link_reaper: Reaper,
    pub block_reaper: Reaper,
    completions: Vec<Completion>,
    frame: Vec<u8>,
    reads: Vec<Read>,
}

/// Who will take the session out of the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Listener(Key),
    Caller,
    Nobody,
}

pub struct Peer {
    pub number: u64,
    pub session: Session,
    /// The server's first answer. At a client, it also counts the dials.
    pub greeting: Greeting,
    /// The ends of the first connection.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub holder: Holder,
    /// By rail. They come before the cargo, to be dropped first.
    pub links: BTreeMap<usize, Link>,
    pub cargo: BTreeMap<u64, Cargo>,
    /// For the beginning, a request or the end.
    pub waiters: Waiters,
    /// Whether it had begun and ended when they were last woken.
    seen: (bool, bool),
}

impl Peer {
    pub fn new(
        number: u64,
        session: Session,
        greeting: Greeting,
        ends: [SocketAddr; 2],
        holder: Holder,
    ) -> Self {
        let ([local, remote], links, cargo) = (ends, BTreeMap::new(), BTreeMap::new());
        Self {
            number,
            session,
            greeting,
            local,
            remote,
            holder,
            links,
            cargo,
            waiters: Waiters::default(),
            seen: (false, false),
        }
    }

    pub fn add_link(&mut self, rail: usize, link: Link, peer_domain: u32, shop: &mut Workshop, now: Instant) {
        // The rail's last link may still await its fence.
        self.take_events(shop);
        if self.session.end().is_some() {
            return shop.link_reaper.take(Box::new(link));
        }
        let place = Place { session: self.number, rail };
        link.id.set_context(Arc::new(place));
        shop.places.insert(link.queues.qp.send_cq().key(), place);
        self.session.add_link(rail, link.queues.facts(peer_domain), now);
        self.links.insert(rail, link);
        // Its notification may have come before anybody knew whose it was.
        self.take_completions(rail, shop, now);
    }

    pub fn take_completions(&mut self, rail: usize, shop: &mut Workshop, now: Instant) {
        let Some(Link { queues, .. }) = self.links.get_mut(&rail) else { return };
        let was_up = self.session.rail_stats(rail).state == RailState::Up;
        let polled = queues.poll(&mut shop.completions);
        let taken = shop.completions.drain(..).try_for_each(|completion| -> Result<()> {
            match queues.take(completion)? {
                Arrival::Frame(frame) => {
                    self.session.take_frame(rail, &frame, now);
                    queues.repost(frame)?;
                }
                Arrival::Slice => self.session.slice_landed(rail, now),
                Arrival::Nothing => {}
            }
            Ok(())
        });
        let stats = self.session.rail_stats(rail);
        if let Err(cause) = taken.and(polled) {
            self.session.fence(rail, cause, now);
        } else if !was_up && stats.state == RailState::Up {
            log!(debug, "the rail from {} to {} is up", stats.local, stats.peer);
        }
    }

    /// Does all that the state machine calls for. Tells whether the session has just begun or ended.
    pub fn drive(&mut self, shop: &mut Workshop, now: Instant) -> bool {
        self.take_events(shop);
        while let Err((rail, cause)) = self.post(shop, now) {
            self.session.fence(rail, cause, now);
            self.take_events(shop);
        }
        self.take_events(shop);
        let stage = (self.session.has_begun(), self.session.end().is_some());
        let has_changed = std::mem::replace(&mut self.seen, stage) != stage;
        if has_changed || self.session.transfers.has_unseen() {
            shop.to_wake.take(&mut self.waiters);
        }
        if let (true, Some(Err(cause))) = (has_changed, self.session.end()) {
            log!(warn, "the session with {} has failed: {cause}", self.remote);
        }
        has_changed
    }

    fn take_events(&mut self, shop: &mut Workshop) {
        while let Some(event) = self.session.next_event() {
            match event {
                Event::Fence(rail) => self.fence(rail, shop),
                Event::Dial { rail, is_urgent } => {
                    shop.dials[usize::from(is_urgent)].waiting.push_back(self.dial(rail))
                }
                Event::Finished(id, result) => {
                    let Some(Cargo { memories, outcome, abandoned }) = self.cargo.remove(&id) else {
                        continue;
                    };
                    if let Err(cause) = &result.result {
                        log!(debug, "a transfer with {} has stopped: {cause}", self.remote);
                    }
                    // First, so that the caller's handles are the last when it hears of the outcome.
                    drop(memories);
                    outcome.set(result, &mut shop.to_wake);
                    abandoned.into_iter().for_each(|blocks| shop.block_reaper.take(blocks));
                }
            }
        }
    }

    fn fence(&mut self, rail: usize, shop: &mut Workshop) {
        let Some(link) = self.links.remove(&rail) else { return };
        shop.places.remove(&link.queues.qp.send_cq().key());
        shop.link_reaper.take(Box::new(link.fence()));
        let stats = self.session.rail_stats(rail);
        if let (Some(cause), Ok(())) = (&stats.last_error, self.session.check_open("")) {
            log!(warn, "the rail from {} to {} is down: {cause}", stats.local, stats.peer);
        }
    }

    fn dial(&mut self, rail: usize) -> Dial {
        // These keep the zone of a link-local first rail.
        let (mut local, mut peer) = (self.local, self.remote);
        if rail != 0 {
            let stats = self.session.rail_stats(rail);
            (local, peer) = ((stats.local, 0).into(), (stats.peer, 0).into());
        }
        local.set_port(0);
        peer.set_port(self.greeting.join_port.get());
        self.greeting.attempt += 1;
        Dial { place: Place { session: self.number, rail }, local, peer, greeting: self.greeting }
    }

    /// Frames go first, so that they do not queue behind the reads. An error names the rail that has refused a post.
    fn post(&mut self, shop: &mut Workshop, now: Instant) -> Result<(), (usize, ucma::Error)> {
        let Self { session, links, cargo, .. } = self;
        let key_of =
            |id, memory, domain| Some(cargo.get(&id)?.memories.get(usize::from(memory))?.keys(domain)?.1);
        loop {
            let has_room = |rail| links.get(&rail).is_some_and(|link| link.queues.has_room_for_frame());
            let Some(rail) = session.next_frame(&mut shop.frame, has_room, &key_of, now) else { break };
            let Some(link) = links.get_mut(&rail) else { break };
            link.queues.post_frame(&shop.frame).map_err(|cause| (rail, cause))?;
        }
        while let Some((rail, id)) = session.next_slice(&mut shop.reads, now) {
            let Some((link, cargo)) = links.get_mut(&rail).zip(cargo.get(&id)) else { break };
            // SAFETY: the reads are within the transfer's blocks, which its handle or its cargo keeps out of reach
            // until `Event::Finished`. That comes only when each of its slices has landed or its link is fenced.
            unsafe { link.queues.post_slice(&shop.reads, &cargo.memories) }.map_err(|cause| (rail, cause))?;
        }
        Ok(())
    }
}
