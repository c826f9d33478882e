//! Handshakes that are cut short at a random step, by dropping ids that an event is on its way to.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use testkit::{Fabric, PATIENCE, Rng};
use ucma::cm::EventKind::{self, *};
use ucma::cm::{Event, Identifier, Membership, Params, PortSpace};
use ucma_model::PaperQp;

use crate::fetchers::{Channels, Watch};
use crate::tally::{DESTROYS, Tally};

/// How long to wait for an event on the device that comes and goes.
const UNSTEADY_PATIENCE: Duration = Duration::from_secs(1);

/// Runs one race. On the `steady` device no fault is an excuse: every call must work, and every
/// awaited event must come.
pub fn race(channels: &Channels, steady: Fabric, unsteady: Fabric, tally: &Tally, rng: &mut Rng) {
    let is_steady = rng.u8(..8) > 0;
    let (outbox, inbox) = mpsc::channel();
    let (fabric, patience) = if is_steady { (steady, PATIENCE) } else { (unsteady, UNSTEADY_PATIENCE) };
    let (ids, early) = (Vec::new(), Vec::new());
    let mut race = Race { channels, local: fabric.v4(0), patience, outbox, inbox, early, ids, rng };
    match race.run() {
        Err(Stop::Cut(kind)) => {
            race.drop_ids();
            tally.add(DESTROYS);
            tally.add(format!("{DESTROYS}, against \"{kind}\""));
        }
        Err(Stop::Failed(cause)) if is_steady => panic!("{cause}"),
        Err(Stop::Failed(_)) => tally.add("races that lost their device"),
    }
}

enum Stop {
    /// An event of this kind is on its way.
    Cut(EventKind),
    Failed(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

struct Race<'a> {
    channels: &'a Channels,
    local: SocketAddr,
    patience: Duration,
    outbox: Sender<Event>,
    inbox: Receiver<Event>,
    /// Events that came while another was awaited. They are held until after their ids are dropped.
    early: Vec<Event>,
    ids: Vec<(Identifier, Watch)>,
    rng: &'a mut Rng,
}

impl Race<'_> {
    /// Ends only by a [`Stop`]. Resolving is cheap, so most races go no further.
    fn run(&mut self) -> Result<Infallible, Stop> {
        const CLIENT: usize = 0;
        const LISTENER: usize = 1;
        const CHILD: usize = 2;
        if self.rng.u8(..16) == 0 {
            self.create(PortSpace::Udp)?.join_multicast(([239, 0, 0, 1], 0), Membership::SendOnly)?;
            return Err(Stop::Cut(MulticastJoined));
        }
        self.create(PortSpace::Tcp)?;
        let has_server = self.rng.u8(..5) == 0;
        let server = if has_server { self.create(PortSpace::Tcp)?.local_addr()? } else { self.local.into() };
        self.id(CLIENT).resolve_addr(None, server, PATIENCE)?;
        self.cut_or_await(CLIENT, AddressResolved, if has_server { 16 } else { 2 })?;
        self.id(CLIENT).resolve_route(PATIENCE)?;
        self.cut_or_await(CLIENT, RouteResolved, if has_server { 16 } else { 1 })?;

        self.ids[LISTENER].1.expect_requests();
        self.id(LISTENER).listen(0)?;
        let token = self.rng.u64(..).to_ne_bytes();
        let params = Params::new().private_data(&token);
        self.id(CLIENT).connect(PaperQp::unique(), &params)?;
        // The port's last user may have left a request on its way here.
        let request = loop {
            let request = self.cut_or_await(LISTENER, ConnectRequest, 2)?.into_request().expect("a request");
            assert_eq!(request.id().local_addr()?, server, "{request:?} reached the wrong listener");
            if request.private_data().starts_with(&token) {
                break request;
            }
        };
        let watch = Watch::new(request.id(), &self.outbox);
        self.ids.push((request.accept(PaperQp::unique(), &params)?, watch));
        let response = self.cut_or_await(CLIENT, ConnectResponse, 3)?;
        assert!(response.private_data().starts_with(&token), "{response:?} reached the wrong client");
        self.id(CLIENT).establish(PaperQp::unique())?;
        self.cut_or_await(CHILD, Established, 2)?;
        self.id(CLIENT).disconnect_manual()?;
        Err(Stop::Cut(Disconnected))
    }

    /// The id is bound to the device, so that its packets stay off the link that loses them.
    fn create(&mut self, space: PortSpace) -> Result<&Identifier, Stop> {
        let id = self.channels.any(self.rng).create_id(space)?;
        let watch = Watch::new(&id, &self.outbox);
        id.bind(self.local)?;
        self.ids.push((id, watch));
        Ok(self.id(self.ids.len() - 1))
    }

    fn id(&self, which: usize) -> &Identifier {
        &self.ids[which].0
    }

    /// May migrate the id, and then stops the race one time in `odds`, or else waits for the event.
    fn cut_or_await(&mut self, which: usize, kind: EventKind, odds: u8) -> Result<Event, Stop> {
        if kind != ConnectRequest && self.rng.u8(..4) == 0 {
            let channel = self.channels.any(self.rng);
            self.ids[which].0.migrate(channel)?;
            Channels::drain(channel);
        }
        if self.rng.u8(..odds) == 0 {
            return Err(Stop::Cut(kind));
        }
        loop {
            let event = self.inbox.recv_timeout(self.patience).map_err(|_| {
                Stop::Failed(format!("no \"{kind}\" for {:?}, only {:?}", self.id(which), self.early))
            })?;
            if (event.key(), event.kind()) == (self.id(which).key(), kind) {
                return Ok(event);
            }
            event.error().map_or(Ok(()), Err)?;
            self.early.push(event);
        }
    }

    fn drop_ids(&mut self) {
        self.rng.shuffle(&mut self.ids);
        while let Some(id) = self.ids.pop() {
            (0..self.rng.u8(..3)).for_each(|_| thread::yield_now());
            drop(id);
        }
    }
}
