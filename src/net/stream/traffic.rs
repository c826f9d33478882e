//! The traffic of a stream.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;

use super::breakage::{as_breakage, blame_peer, went_down};
use super::memory::{Memory, Wire};
use crate::cm::{Identifier, ReadDepths, Transport};
use crate::net::config::Config;
use crate::net::conn::{Info, PROBE_SLOTS, ProbePlan, Progress, State, Traffic, open_queues};
use crate::net::locked_memory;
use crate::net::proto::lifecycle::End;
use crate::net::proto::messages::Role;
use crate::net::proto::rsocket::{self, Hello, Machine, Plan, Readiness, Settings};
use crate::net::queues::{Queues, Shape};
use crate::net::reactor::Interest;
use crate::verbs::{Buffer, Completion, Device, QueuePair, RemoteRegion};
use crate::{Address, Error, ErrorKind, Result};

const DEFAULT_BACKLOG: usize = 128;

/// Streams that nobody has accepted may have full buffers up to this part of the limit on locked memory.
const BACKLOG_SHARE: u64 = 16;

/// The config as a stream's handshake uses it.
pub fn for_streams(config: &Config) -> Result<Config> {
    if let Some(name) = config.message_setting() {
        let cause = format!("`{name}` is a setting for messages, which a stream cannot honour");
        return Err(Error::new(ErrorKind::InvalidInput, "use the settings", cause).with_errno(libc::EINVAL));
    }
    // rdma-core's listener answers with the depths that it was offered, and fails if its device has fewer.
    Ok(config.clone().read_depths(ReadDepths::new(1, 1)))
}

pub struct Rsocket {
    pub plan: Plan,
    memory: Memory,
    hello: [u8; Hello::SIZE],
    /// Made when the peer is met, which is before there is a connection.
    machine: Option<Machine>,
    /// A byte that the peer lets us read, if it is of this crate.
    pub peer_byte: Option<RemoteRegion>,
    /// How many writes and shutdowns there were, in all and up to the latest write.
    sent: u64,
    written: u64,
}

impl Rsocket {
    /// The stream under the connection's lock. If it breaks or the connection ends, so does the other.
    #[inline(always)]
    pub fn run<V>(state: &mut State<Self>, call: impl FnOnce(&mut Session<'_>) -> V) -> V {
        if state.has_ended() {
            Self::give_up(state);
        }
        let (traffic, qp) = state.parts();
        let mut session = traffic.session(qp);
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
        state.drain();
        let cause = as_breakage(state.end_error("use the stream"));
        state.traffic.session(None).machine.fail(cause);
    }

    #[inline]
    fn session<'a>(&'a mut self, qp: Option<&'a QueuePair>) -> Session<'a> {
        let machine = self.machine.as_mut().expect("the handshake has met the peer");
        Session { machine, wire: self.memory.on(qp), sent: &mut self.sent, written: &mut self.written }
    }
}

/// The machine, with what it works on. A call that gives `None` would block.
pub struct Session<'a> {
    pub(super) machine: &'a mut Machine,
    pub(super) wire: Wire<'a>,
    sent: &'a mut u64,
    written: &'a mut u64,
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

    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<usize>> {
        self.count_write();
        self.machine.write(&mut self.wire, bytes)
    }

    #[inline]
    pub fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> Result<Option<usize>> {
        self.count_write();
        self.machine.write_vectored(&mut self.wire, slices)
    }

    pub fn write_mapped(&mut self, bytes: &[u8], offset: u64) -> Result<Option<usize>> {
        self.count_write();
        self.machine.write_mapped(&mut self.wire, bytes, offset)
    }

    #[inline]
    fn count_write(&mut self) {
        *self.sent += 1;
        *self.written = *self.sent;
    }

    pub fn shutdown(&mut self, how: Shutdown) {
        *self.sent += u64::from(!self.machine.is_closed());
        self.machine.shutdown(&mut self.wire, how);
    }

    pub fn machine(&self) -> &Machine {
        self.machine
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
    /// A plan brings every size into range.
    fn check(_: &Config, _: Option<&Device>) -> Result<()> {
        Ok(())
    }

    fn screen(peer: Address, private_data: &[u8]) -> Result<()> {
        Hello::parse(Hello::in_request_from(peer, private_data)).map(drop)
    }

    fn backlog(config: &Config) -> (usize, usize) {
        let most = if config.backlog == 0 { DEFAULT_BACKLOG } else { config.backlog as usize };
        let Settings { send_buffer, receive_buffer, .. } = config.stream.normalized();
        let affordable = |limit| limit / BACKLOG_SHARE / (u64::from(send_buffer) + u64::from(receive_buffer));
        (most, locked_memory::limit().map_or(most, |limit| affordable(limit).clamp(1, most as u64) as usize))
    }

    fn with_least_memory(config: &Config) -> Config {
        config.clone().stream_buffers(0, 0).queue_depth(0)
    }

    fn open(id: &Identifier, device: &Device, config: &Config) -> Result<(Self, Queues)> {
        let transport = match device.transport() {
            Transport::Iwarp => rsocket::Transport::Send,
            _ => rsocket::Transport::Immediate,
        };
        let send_queue = config.queue_depth.unwrap_or(config.stream.send_queue);
        let settings = Settings { inline: config.max_inline, send_queue, ..config.stream };
        let mut plan =
            Plan::new(settings, transport, device.limits().queue_depth.saturating_sub(PROBE_SLOTS))?;
        let shape = Shape {
            send_depth: plan.send_depth() + PROBE_SLOTS,
            receive_depth: plan.receive_depth(),
            max_inline: plan.inline(),
            buffer_count: 0,
            buffer_size: 0,
            serves_probes: false,
            shares_cq: config.shares_queues,
        };
        let (queues, _) = open_queues(id, device, config, shape)?;
        plan.set_inline(queues.qp.max_inline() as u32);
        let memory = Memory::new(&queues.set.pd, &plan)?;
        let hello = plan.prepare(&mut memory.on(Some(&queues.qp)))?;
        Ok((Self { plan, memory, hello, machine: None, peer_byte: None, sent: 0, written: 0 }, queues))
    }

    fn private_data(&mut self, _: &Config, role: Role, peer: Address) -> Result<Vec<u8>> {
        Ok(if role == Role::Client { Hello::request_to(peer, &self.hello) } else { self.hello.into() })
    }

    fn meet(&mut self, info: &mut Info) -> Result<()> {
        let bytes = &info.peer_private_data;
        let bytes = if info.role == Role::Server { Hello::in_request_from(info.peer, bytes) } else { bytes };
        let hello = Hello::parse(bytes)?;
        self.peer_byte = hello.readable_byte().map(|byte| RemoteRegion::new(byte.address, 1, byte.key));
        self.machine = Some(Machine::held(self.plan, hello));
        Ok(())
    }

    /// Every rsocket takes empty writes, which are its own keep-alive.
    fn probe_plan(&self, _: &Queues, config: &Config, info: &Info) -> Result<ProbePlan> {
        let sink = Some(self.memory.read_sink());
        Ok(ProbePlan {
            is_expected: true,
            may_read: info.may_probe_by_reading(config, self.peer_byte.is_some()),
            target: self.peer_byte,
            sink,
        })
    }

    fn start_sending(&mut self, qp: &QueuePair) {
        let mut session = self.session(Some(qp));
        session.machine.start(&mut session.wire);
    }

    #[inline(always)]
    fn complete(&mut self, qp: &QueuePair, completion: Completion) -> Result<Interest> {
        let (token, immediate, len) =
            (completion.token(), completion.immediate(), completion.byte_len() as u32);
        let session = self.session(Some(qp));
        session.machine.complete(&session.wire, rsocket::Completion { token, immediate, len });
        session.outcome().map(|()| Interest::NONE)
    }

    /// The connection ends, and `run` passes that on to the machine.
    fn fail(&mut self, _: Completion, error: Error) -> Error {
        blame_peer(error)
    }

    #[inline]
    fn advance(&mut self, qp: &QueuePair) -> Result<Interest> {
        let mut session = self.session(Some(qp));
        session.machine.advance(&mut session.wire);
        session.outcome()?;
        let Readiness { readable, writable, mapped_writable, write_closed, .. } = session.machine.readiness();
        Ok(Interest::READ.only_if(readable)
            | Interest::WRITE.only_if(writable || mapped_writable)
            | Interest::FLUSH.only_if(write_closed))
    }

    fn needs_service(&self) -> bool {
        true
    }

    fn finish(&mut self, qp: &QueuePair, _: bool) {
        self.session(Some(qp)).shutdown(Shutdown::Both);
    }

    fn progress(&self) -> Progress {
        let has_peer_closed = self.machine.as_ref().is_some_and(Machine::has_peer_left);
        Progress {
            sent: self.sent,
            // Most writes are unsignalled, so they may be long done or still in flight.
            unproven: if has_peer_closed { 0 } else { self.written },
            has_unfinished_data: false,
            in_flight_bytes: 0,
            is_flushed: self.machine.as_ref().is_none_or(Machine::is_flushed),
            has_peer_closed,
            awaits_peer: false,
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

    fn reclaim(&mut self, _: Vec<Buffer>, _: bool) -> Vec<Buffer> {
        self.session(None).machine.fail(went_down());
        Vec::new()
    }
}
