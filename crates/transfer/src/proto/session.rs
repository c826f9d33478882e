//! One end of a session: its rails, its channel and its transfers, together.
//!
//! Tell it what has happened. Then take its events, its frames and its slices, in that order.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucma::{Error, ErrorKind, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::channel::Channel;
use super::plan::{self, MAX_PORTS, Pair, Port};
use super::rail::{Link, LinkFacts, RailState, RailStats, Setback};
use super::rails::Rails;
use super::sides::{KeyOf, Read};
use super::transfers::{Outcome, Transfers, session_closed};
use super::wire::{Body, Direction, Header, Message, Verdict, Violation};

/// A longer time between two ticks means that this end has stood still, and says nothing of the peer.
const LONGEST_TICK: Duration = Duration::from_millis(250);

const USE_RAIL: &str = "use the rail";

/// Only the client dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The silence after which a link is given up.
    pub rail: Duration,
    /// The same for the peer.
    pub session: Duration,
}

#[derive(Debug)]
pub enum Event {
    /// Destroy this rail's queue pair before you take the next event, which may rely on that.
    Fence(usize),
    /// Connect this rail, and then call `add_link` or `dial_failed`. Unless it is urgent, it is likely to fail.
    Dial { rail: usize, is_urgent: bool },
    /// The transfer's blocks are the caller's again.
    Finished(u64, Outcome),
}

#[derive(Debug)]
enum Phase {
    Open,
    Closing {
        since: Instant,
        has_said_so: bool,
    },
    /// In order, or with its cause.
    Ended(Result<()>),
}

#[derive(Debug)]
pub struct Session {
    role: Role,
    timeouts: Timeouts,
    phase: Phase,
    /// This end's ports, until the server has sent its own or the client has paired them.
    ports: Option<Vec<Port>>,
    rails: Rails,
    channel: Channel,
    pub transfers: Transfers,
    events: VecDeque<Event>,
    has_been_up: bool,
    /// When a rail last showed life.
    heard_at: Instant,
    ticked_at: Instant,
}

impl Session {
    /// Its first rail has index 0, and awaits [`add_link`](Self::add_link).
    pub fn new(role: Role, first: Pair, mut ports: Vec<Port>, timeouts: Timeouts, now: Instant) -> Self {
        ports.retain(|port| port.suits(first.local));
        ports.truncate(MAX_PORTS);
        let mut rails = Rails::default();
        rails.find_or_add(first, false, now);
        Self {
            role,
            timeouts,
            phase: Phase::Open,
            ports: Some(ports),
            rails,
            channel: Channel::default(),
            transfers: Transfers::new(role == Role::Client),
            events: VecDeque::new(),
            has_been_up: false,
            heard_at: now,
            ticked_at: now,
        }
    }

    /// Whether it can be handed to the caller: a rail has worked, and the client knows of all the others.
    pub fn has_begun(&self) -> bool {
        self.has_been_up && self.ports.is_none()
    }

    pub fn is_server(&self) -> bool {
        self.role == Role::Server
    }

    pub fn end(&self) -> Option<&Result<()>> {
        if let Phase::Ended(end) = &self.phase { Some(end) } else { None }
    }

    /// Fails unless transfers can start.
    pub fn check_open(&self, operation: &'static str) -> Result<()> {
        match &self.phase {
            Phase::Open => Ok(()),
            Phase::Ended(Err(cause)) => Err(cause.clone()),
            _ => Err(session_closed(operation)),
        }
    }

    pub fn stats(&self) -> Vec<RailStats> {
        self.rails.stats()
    }

    pub fn rail_stats(&self, rail: usize) -> &RailStats {
        &self.rails[rail].stats
    }

    /// At a server, the rail for a client's dial. `None` if there are too many, or a later dial has overtaken it.
    pub fn rail_for(&mut self, pair: Pair, attempt: u64, now: Instant) -> Option<usize> {
        let rail =
            self.rails.find_or_add(pair, false, now).filter(|&rail| attempt > self.rails[rail].attempt)?;
        self.rails[rail].attempt = attempt;
        self.fence(rail, Error::new(ErrorKind::ConnectionReset, USE_RAIL, "the peer has given it up"), now);
        Some(rail)
    }

    pub fn add_link(&mut self, rail: usize, facts: LinkFacts, now: Instant) {
        let link = Link::new(facts, self.role == Role::Client, now);
        self.rails[rail].is_wanted = link.carries_blocks();
        if link.carries_blocks() {
            self.transfers.add_domain(facts.domain);
        }
        (self.rails[rail].link, self.rails[rail].setback) = (Some(link), None);
    }

    /// `is_gone` if the peer's host has answered that the session is not there.
    pub fn dial_failed(&mut self, rail: usize, cause: Error, is_gone: bool) {
        self.rails[rail].fail(cause, if is_gone { Setback::Refusal } else { Setback::Dial });
        if self.has_been_up && self.rails.all_refuse() {
            self.give_up();
        }
    }

    /// Gives up the rail's link, if it has one. Its work moves to the others.
    pub fn fence(&mut self, rail: usize, cause: Error, now: Instant) {
        let Some(link) = self.rails[rail].link.take() else { return };
        self.events.push_back(Event::Fence(rail));
        self.channel.link_lost(rail);
        for slice in link.slices {
            self.transfers.slice_lost(slice.transfer, slice.range, &cause, self.timeouts.session, now);
        }
        if !self.has_said_close() {
            self.rails[rail].fail(cause, Setback::Link);
        } else if !self.rails.is_any_up() {
            // That is how the peer answers.
            self.finish(Ok(()));
        }
    }

    fn fence_all(&mut self, is_doomed: impl Fn(&Link) -> bool, cause: impl Fn() -> Error, now: Instant) {
        for rail in 0..self.rails.len() {
            if self.rails[rail].link.as_ref().is_some_and(&is_doomed) {
                self.fence(rail, cause(), now);
            }
        }
    }

    /// Stops all transfers, and ends once the peer has heard all that was said.
    pub fn close(&mut self, now: Instant) {
        if let Phase::Open = self.phase {
            self.phase = Phase::Closing { since: now, has_said_so: false };
            self.transfers.stop_all(Verdict::Closed, now);
        }
    }

    fn has_said_close(&self) -> bool {
        matches!(self.phase, Phase::Closing { has_said_so: true, .. })
    }

    fn give_up(&mut self) {
        let is_closing = matches!(self.phase, Phase::Closing { .. });
        self.finish(if is_closing { Ok(()) } else { Err(self.rails.none_left()) });
    }

    /// Ends at once.
    pub fn finish(&mut self, end: Result<()>) {
        if self.end().is_some() {
            return;
        }
        self.events.retain(|event| !matches!(event, Event::Dial { .. }));
        for rail in 0..self.rails.len() {
            self.events.extend(self.rails[rail].link.take().map(|_| Event::Fence(rail)));
            self.rails[rail].stats.state = RailState::Down;
        }
        self.transfers.abandon(&end.clone().err().unwrap_or_else(|| session_closed("finish the transfer")));
        (self.channel, self.phase) = (Channel::default(), Phase::Ended(end));
    }

    /// Call it every few tens of milliseconds.
    pub fn tick(&mut self, now: Instant) {
        let pause = (now - std::mem::replace(&mut self.ticked_at, now)).saturating_sub(LONGEST_TICK);
        if self.end().is_some() {
            return;
        }
        self.heard_at = now.min(self.heard_at + pause);
        for link in self.rails.links_mut() {
            link.heard_at = now.min(link.heard_at + pause);
            link.awaited_since = now.min(link.awaited_since + pause);
            link.tick(self.role == Role::Client, now);
        }
        if self.channel.owes_ack() {
            self.hasten_ack();
        }

        // A new link's first frame has the rest of the handshake before it.
        let limit = self.timeouts.rail;
        let is_silent = |link: &Link| now - link.heard_at >= limit * if link.is_up { 1 } else { 2 };
        let silence = || Error::new(ErrorKind::TimedOut, USE_RAIL, format!("it was silent for {limit:?}"));
        self.fence_all(is_silent, silence, now);
        // Heartbeats can pass where the long packets of reads do not, as with a wrong MTU.
        let is_stuck = |link: &Link| !link.slices.is_empty() && now - link.awaited_since >= limit * 2;
        let stall =
            || Error::new(ErrorKind::TimedOut, USE_RAIL, format!("no read finished for {:?}", limit * 2));
        self.fence_all(is_stuck, stall, now);

        while let Some((id, direction)) = self.transfers.next_overdue(now) {
            // A source cannot tell which links the peer is reading on.
            let may_touch_blocks = |link: &Link| match direction {
                Direction::Receive => link.slices.iter().any(|slice| slice.transfer == id),
                Direction::Send => link.has_invited,
            };
            let cause = || Error::new(ErrorKind::Cancelled, USE_RAIL, "it was reset to stop a transfer");
            self.fence_all(may_touch_blocks, cause, now);
            self.transfers.fenced(id);
        }

        let has_lingered = matches!(self.phase, Phase::Closing { since, .. } if now - since >= limit * 3);
        if has_lingered || now - self.heard_at >= self.timeouts.session && !self.rails.is_any_up() {
            self.give_up();
        }
        self.dial(now);
    }

    fn dial(&mut self, now: Instant) {
        if self.role == Role::Client && self.end().is_none() && !self.has_said_close() {
            for rail in 0..self.rails.len() {
                if self.rails[rail].begin_dial(now) {
                    let is_urgent = self.rails[rail].is_promising() || !self.rails.is_any_up();
                    self.events.push_back(Event::Dial { rail, is_urgent });
                }
            }
        }
    }

    fn hasten_ack(&mut self) {
        let rail = self.rails.freshest(|_, link| link.is_up && link.can_send(false));
        if let Some(link) = rail.and_then(|rail| self.rails[rail].link.as_mut()) {
            link.owes_frame = true;
        }
    }

    pub fn take_frame(&mut self, rail: usize, frame: &[u8], now: Instant) {
        if let Err(violation) = self.try_take_frame(rail, frame, now) {
            self.finish(Err(Error::new(
                ErrorKind::Protocol,
                "keep the session",
                format!("the peer {violation}"),
            )));
        }
    }

    fn try_take_frame(&mut self, index: usize, frame: &[u8], now: Instant) -> Result<(), Violation> {
        let rail = &mut self.rails[index];
        let Some(link) = &mut rail.link else { return Ok(()) };
        let (header, body) = Header::ref_from_prefix(frame).map_err(|_| "sent a frame with no header")?;
        rail.stats.bytes_sent = rail.stats.bytes_sent.saturating_add(link.take_header(header, now)?);
        (rail.stats.state, rail.is_guess) = (RailState::Up, false);
        self.channel.take_ack(header.ack.get())?;
        // A body that comes again shows that our acknowledgement did not arrive, and that this link works.
        link.owes_frame |= !body.is_empty() && !self.channel.take_body(header.number.get(), body)?;
        if link.carries_blocks() {
            (self.has_been_up, self.heard_at) = (true, now);
            if !self.rails[0].is_wanted && self.role == Role::Client {
                self.fence(
                    0,
                    Error::new(ErrorKind::Disconnected, USE_RAIL, "it has served its purpose"),
                    now,
                );
            }
        }

        let had_withdrawn = self.transfers.has_withdrawn();
        while let Some(body) = self.channel.next_body() {
            let mut rest = &body[..];
            while !rest.is_empty() && self.end().is_none() {
                self.hear(Message::parse(&mut rest)?, now)?;
            }
        }
        if had_withdrawn && !self.transfers.has_withdrawn() {
            self.rails.links_mut().for_each(|link| link.owes_frame |= link.is_up);
        }
        if self.channel.owes_ack_urgently() {
            self.hasten_ack();
        }
        self.transfers.retry_keyless();
        Ok(())
    }

    fn hear(&mut self, message: Message<'_>, now: Instant) -> Result<(), Violation> {
        match message {
            Message::Ports(entries) => {
                let local =
                    self.ports.take_if(|_| self.role == Role::Client).ok_or("sent its ports out of turn")?;
                let peer: Vec<_> = entries.iter().take(MAX_PORTS).map(Port::from_entry).collect();
                for (pair, is_routed) in plan::pairs(self.rails[0].pair(), &local, &peer) {
                    self.rails.find_or_add(pair, is_routed, now);
                }
                if self.rails.stats().is_empty() {
                    self.give_up();
                }
                self.dial(now);
            }
            Message::Request { id, is_offer, len, tag } => {
                self.transfers.hear_request(id, is_offer, len, tag)?;
                if let Phase::Closing { .. } = self.phase {
                    self.transfers.stop(id, Verdict::Closed, now);
                }
            }
            Message::Keys { id, .. }
            | Message::Extents { id, .. }
            | Message::Progress { id, .. }
            | Message::End { id, .. } => self.transfers.hear(id, message, now)?,
            Message::Close => self.finish(Ok(())),
        }
        Ok(())
    }

    /// The oldest slice on this rail has landed.
    pub fn slice_landed(&mut self, rail: usize, now: Instant) {
        let rail = &mut self.rails[rail];
        if let Some((id, len)) = rail.link.as_mut().and_then(|link| link.land_slice(now)) {
            (rail.stats.bytes_received, self.heard_at) = (rail.stats.bytes_received + len, now);
            self.transfers.slice_landed(id, len, now);
        }
    }

    /// Every fence comes before the outcomes that were decided with it.
    pub fn next_event(&mut self) -> Option<Event> {
        let finished = |(id, outcome)| Event::Finished(id, outcome);
        self.events.pop_front().or_else(|| self.transfers.finished.pop_front().map(finished))
    }

    /// Puts the next frame into `frame`, and names its rail, which is one that `has_room`.
    pub fn next_frame(
        &mut self,
        frame: &mut Vec<u8>,
        has_room: impl Fn(usize) -> bool,
        key_of: KeyOf<'_>,
        now: Instant,
    ) -> Option<usize> {
        let is_free = |rail, link: &Link| link.can_send(true) && has_room(rail);
        let mut numbered = self.channel.overdue(now).find_map(|unacked| {
            let rail = self.rails.freshest(|rail, link| is_free(rail, link) && !unacked.has_taken(rail))?;
            Some((rail, unacked))
        });
        if numbered.is_none() {
            let rail =
                (self.has_news() && self.channel.has_room()).then(|| self.rails.freshest(is_free)).flatten();
            let body = rail.map(|rail| (rail, self.compose(key_of).0)).filter(|(_, body)| !body.is_empty());
            numbered = body.map(|(rail, body)| (rail, self.channel.push(body, now)));
        }

        frame.clear();
        frame.resize(size_of::<Header>(), 0);
        let (rail, number) = match numbered {
            Some((rail, unacked)) => {
                unacked.note_sent(rail, now);
                frame.extend_from_slice(&unacked.body);
                (rail, unacked.number)
            }
            None => (
                self.rails
                    .freshest(|rail, link| link.owes_frame && link.can_send(false) && has_room(rail))?,
                0,
            ),
        };
        let (link, invites) = (self.rails[rail].link.as_mut()?, !self.transfers.has_withdrawn());
        let header = link.make_header(number, self.channel.give_ack(), invites, now);
        frame[..size_of::<Header>()].copy_from_slice(header.as_bytes());
        Some(rail)
    }

    fn has_news(&self) -> bool {
        match self.phase {
            Phase::Open => self.transfers.has_news() || self.role == Role::Server && self.ports.is_some(),
            Phase::Closing { has_said_so, .. } => !has_said_so,
            Phase::Ended(_) => false,
        }
    }

    fn compose(&mut self, key_of: KeyOf<'_>) -> Body {
        let mut body = Body(Vec::with_capacity(128));
        if let Some(ports) = self.ports.take_if(|_| self.role == Role::Server) {
            body.push(Message::Ports(&ports.into_iter().map(Port::to_entry).collect::<Vec<_>>()));
        }
        self.transfers.say(&mut body, key_of);
        if let Phase::Closing { has_said_so, .. } = &mut self.phase
            && !self.transfers.has_news()
            && body.room_for::<u8>().is_some()
        {
            body.push(Message::Close);
            *has_said_so = true;
        }
        body
    }

    /// Puts the next slice into `reads`, and names its rail and its transfer. Rails take slices as they have room,
    /// which shares the work by their speeds with no weights to set.
    pub fn next_slice(&mut self, reads: &mut Vec<Read>, now: Instant) -> Option<(usize, u64)> {
        self.rails.idlest(|_| true)?;
        self.transfers.next_slice(|id, sink| {
            let rail = self.rails.idlest(|link| sink.keys(link.facts.peer_domain).is_some())?;
            let link = self.rails[rail].link.as_mut()?;
            let range = sink.cut_slice(link.facts.peer_domain, link.slice_limits(), reads)?;
            link.add_slice(id, range, reads.len(), now);
            Some((rail, id))
        })
    }
}
