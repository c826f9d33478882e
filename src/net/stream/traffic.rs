//! The traffic of a stream.

use std::io::IoSliceMut;
use std::net::Shutdown;

use super::breakage::{as_breakage, blame_peer};
use super::memory::{Memory, Wire};
use crate::net::conn::{Progress, State, Traffic};
use crate::net::proto::lifecycle::End;
use crate::net::proto::rsocket::{Hello, Machine, Plan, Readiness};
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::Interest;
use crate::verbs::ring::{Received, Rings};
use crate::verbs::{Buffer, Opcode, RemoteRegion};
use crate::{Error, ErrorKind, Result};

pub struct Rsocket {
    pub(super) plan: Plan,
    pub(super) memory: Memory,
    pub(super) hello: [u8; Hello::SIZE],
    /// Made when the peer is met, which is before there is a connection.
    pub(super) machine: Option<Machine>,
    /// A byte that the peer lets us read, if it is of this crate.
    pub(super) peer_byte: Option<RemoteRegion>,
    pub(super) is_iwarp: bool,
    pub(super) positions: Positions,
}

/// See [`Progress`].
#[derive(Default)]
pub(super) struct Positions {
    sent: u64,
    promised: u64,
    delivered: u64,
}

impl Rsocket {
    /// The stream under the connection's lock. If it breaks or the connection ends, so does the other.
    pub fn run<V>(state: &mut State<Self>, call: impl FnOnce(&mut Session<'_>) -> V) -> V {
        if state.has_ended() {
            Self::give_up(state);
        }
        let (traffic, rings) = state.parts();
        let mut session = traffic.session(rings);
        let value = call(&mut session);
        if let Err(error) = session.outcome()
            && !state.has_ended()
        {
            state.fail(error);
        }
        value
    }

    #[cold]
    fn give_up(state: &mut State<Self>) {
        state.drive();
        let cause = as_breakage(state.end_error("use the stream"));
        state.traffic.session(None).machine.fail(cause);
    }

    #[inline]
    fn session<'a>(&'a mut self, rings: Option<&'a mut Rings>) -> Session<'a> {
        let machine = self.machine.as_mut().expect("the handshake has met the peer");
        Session { machine, wire: self.memory.on(rings), positions: &mut self.positions }
    }

    /// The usual case of a read, which concerns nobody else.
    #[inline]
    pub fn read_at_once(&mut self, into: &mut [u8]) -> Option<usize> {
        self.machine.as_mut()?.read_at_once(&self.memory.on(None), into)
    }

    /// The same for a write of all the bytes. If a post fails, the call that is made instead says so.
    #[inline]
    pub fn write_at_once(&mut self, rings: &mut Rings, bytes: &[u8]) -> bool {
        let mut session = self.session(Some(rings));
        let is_written = session.machine.write_at_once(&mut session.wire, bytes);
        if is_written {
            session.count(Some(bytes.len()));
        }
        is_written
    }

    /// Whether a write would wait behind posts that may be done by now.
    #[inline]
    pub fn is_congested(state: &mut State<Self>) -> bool {
        let (traffic, rings) = state.parts();
        let session = traffic.session(rings);
        session.machine.is_congested(&session.wire)
    }
}

/// The machine, with what it works on. A call that gives `None` would block.
pub struct Session<'a> {
    pub(super) machine: &'a mut Machine,
    pub(super) wire: Wire<'a>,
    positions: &'a mut Positions,
}

impl Session<'_> {
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<Option<usize>> {
        self.machine.read(&mut self.wire, into)
    }

    #[inline]
    pub fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> Result<Option<usize>> {
        self.machine.read_vectored(&mut self.wire, into)
    }

    pub fn peek(&mut self, into: &mut [u8]) -> Result<Option<usize>> {
        self.machine.peek(&self.wire, into)
    }

    pub fn write(&mut self, bytes: Unsent<'_>) -> Result<Option<usize>> {
        self.machine.write(&mut self.wire, bytes).inspect(|&len| self.count(len))
    }

    pub fn write_mapped(&mut self, bytes: &[u8], offset: u64) -> Result<Option<usize>> {
        self.machine.write_mapped(&mut self.wire, bytes, offset).inspect(|&len| self.count(len))
    }

    #[inline]
    fn count(&mut self, len: Option<usize>) {
        self.positions.sent += len.unwrap_or(0) as u64;
        self.positions.promised = self.positions.sent;
    }

    pub fn shutdown(&mut self, how: Shutdown) {
        self.positions.sent += u64::from(!self.machine.is_closed());
        self.machine.shutdown(&mut self.wire, how);
    }

    pub fn available(&self) -> usize {
        self.machine.available()
    }

    #[inline]
    pub fn readiness(&self) -> Readiness {
        self.machine.readiness(&self.wire)
    }

    #[inline]
    pub fn outcome(&self) -> Result<()> {
        match self.machine.error() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

impl Traffic for Rsocket {
    const IS_WRITTEN_TO: bool = true;

    fn start_sending(&mut self, rings: &mut Rings) {
        let mut session = self.session(Some(rings));
        session.machine.start(&mut session.wire);
    }

    #[inline]
    fn on_received(&mut self, Received { bytes, immediate }: Received<'_>) -> Result<Interest> {
        let session = self.session(None);
        let is_data = session.machine.on_received(&session.wire, immediate, bytes.unwrap_or_default());
        let others = (Interest::WRITE | Interest::FLUSH).only_if(!is_data);
        session.outcome().map(|()| Interest::READ | others)
    }

    fn on_sent(&mut self, tag: u64) -> Interest {
        self.session(None).machine.on_sent(tag);
        Interest::WRITE | Interest::FLUSH
    }

    /// The connection ends, and `run` passes that on to the machine.
    fn on_failure(&mut self, _: Opcode, error: Error) -> Error {
        blame_peer(error)
    }

    fn on_delivered(&mut self, position: u64) {
        self.positions.delivered = position;
    }

    #[inline]
    fn advance(&mut self, rings: &mut Rings) -> Result<Interest> {
        let mut session = self.session(Some(rings));
        session.machine.advance(&mut session.wire);
        session.outcome().map(|()| Interest::NONE)
    }

    #[inline]
    fn has_backlog(&self) -> bool {
        self.machine.as_ref().is_some_and(Machine::has_backlog)
    }

    fn finish(&mut self, rings: &mut Rings) {
        self.session(Some(rings)).shutdown(Shutdown::Both);
    }

    fn progress(&self) -> Progress {
        let (Positions { sent, promised, delivered }, machine) = (&self.positions, self.machine.as_ref());
        let is_acknowledged =
            |machine: &Machine| !self.is_iwarp && machine.is_flushed() && machine.error().is_none();
        let is_over = machine.is_some_and(|machine| machine.has_peer_left() || is_acknowledged(machine));
        Progress {
            sent: *sent,
            settled: sent.saturating_sub(machine.map_or(0, Machine::unsettled) as u64),
            delivered: if is_over { *sent } else { *delivered },
            promised: *promised,
            is_peers_turn: false,
        }
    }

    fn has_lost_data(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.error().is_some())
    }

    /// A fault after the stream has closed in good order is none of the stream's.
    fn explain(&self, end: &End) -> Option<Error> {
        let is_closed =
            self.machine.as_ref().is_some_and(|machine| machine.is_closed() && machine.error().is_none());
        let closed =
            || Error::new(ErrorKind::Disconnected, "use the stream", "the peer closed the connection");
        (is_closed && matches!(end, End::Failed(_))).then(closed)
    }

    fn release(&mut self, _: Vec<Buffer>) {}
}
