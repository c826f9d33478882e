//! The traffic of a stream.

use std::io::{IoSlice, IoSliceMut};

use super::memory::{Memory, Wire, as_breakage};
use crate::cm::Transport;
use crate::net::Config;
use crate::net::link::{State, Traffic};
use crate::net::queues::{Queues, Shape};
use crate::net::rsocket::{self, Hello, Machine, Plan};
use crate::verbs::{Buffer, Completion, Device, QueuePair};
use crate::{Error, ErrorKind, Result};

pub struct Rsocket {
    pub plan: Plan,
    memory: Memory,
    /// Made when the peer is met, which is before there is a link.
    machine: Option<Machine>,
}

impl Rsocket {
    /// The stream under the link's lock. If it breaks or the connection ends, so does the other.
    #[inline]
    pub fn run<V>(state: &mut State<Self>, call: impl FnOnce(&mut Session<'_>) -> V) -> V {
        let cause = state.has_ended().then(|| as_breakage(state.end_error("use the stream")));
        let (traffic, qp) = state.parts();
        let mut session = traffic.session(qp);
        if let Some(cause) = cause {
            session.machine.fail(cause);
        }
        let value = call(&mut session);
        if let Err(error) = session.outcome() {
            state.end(error);
        }
        value
    }

    fn session<'a>(&'a mut self, qp: Option<&'a QueuePair>) -> Session<'a> {
        let machine = self.machine.as_mut().expect("the handshake has met the peer");
        Session { machine, wire: self.memory.on(qp) }
    }
}

/// The machine, with what it works on. A call that gives `None` would block.
pub struct Session<'a> {
    pub(super) machine: &'a mut Machine,
    pub(super) wire: Wire<'a>,
}

impl Session<'_> {
    pub fn read(&mut self, into: &mut [u8]) -> Result<Option<usize>> {
        self.machine.read(&mut self.wire, into)
    }

    pub fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> Result<Option<usize>> {
        self.machine.read_vectored(&mut self.wire, into)
    }

    pub fn peek(&mut self, into: &mut [u8]) -> Result<Option<usize>> {
        self.machine.peek(&self.wire, into)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<usize>> {
        self.machine.write(&mut self.wire, bytes)
    }

    pub fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> Result<Option<usize>> {
        self.machine.write_vectored(&mut self.wire, slices)
    }

    pub fn machine(&self) -> &Machine {
        self.machine
    }

    pub fn outcome(&self) -> Result<()> {
        self.machine.error().map_or(Ok(()), |error| Err(error.clone()))
    }
}

impl Traffic for Rsocket {
    fn open(config: &Config, device: &Device) -> Result<(Self, Queues)> {
        let transport = match device.transport() {
            Transport::Iwarp => rsocket::Transport::Send,
            _ => rsocket::Transport::Immediate,
        };
        let settings = rsocket::Settings { inline: config.max_inline, ..config.stream };
        let mut plan = Plan::new(settings, transport, device.limits().queue_depth)?;
        let shape = Shape {
            send_depth: plan.send_depth(),
            receive_depth: plan.receive_depth(),
            max_inline: plan.inline(),
            buffer_count: 0,
            buffer_size: 0,
        };
        let (queues, _) = Queues::open(config, device, shape)?;
        plan.set_inline(queues.qp.max_inline() as u32)?;
        let memory = Memory::new(queues.qp.protection_domain(), &plan)?;
        Ok((Self { plan, memory, machine: None }, queues))
    }

    fn prepare(&mut self, qp: &QueuePair, _: &Config) -> Result<Vec<u8>> {
        self.plan.prepare(&mut self.memory.on(Some(qp))).map(Vec::from)
    }

    fn meet(&mut self, peer_private_data: &[u8]) -> Result<()> {
        self.machine = Some(Machine::held(self.plan, Hello::parse(peer_private_data)?));
        Ok(())
    }

    fn start_sending(&mut self, qp: &QueuePair) -> Result<()> {
        let mut session = self.session(Some(qp));
        session.machine.start(&mut session.wire);
        session.outcome()
    }

    fn complete(&mut self, qp: &QueuePair, completion: Completion) -> Result<()> {
        // The link words the failure, and `run` passes it on to the machine.
        completion.result()?;
        let (token, immediate, len) =
            (completion.token(), completion.immediate(), completion.byte_len() as u32);
        let mut session = self.session(Some(qp));
        session.machine.complete(&mut session.wire, rsocket::Completion { token, immediate, len });
        session.outcome()
    }

    fn is_flushed(&self) -> bool {
        self.machine.as_ref().is_none_or(Machine::is_flushed)
    }

    fn has_lost_data(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.error().is_some())
    }

    fn keep_alive(&mut self, qp: &QueuePair) -> Result<()> {
        let mut session = self.session(Some(qp));
        session.machine.keep_alive(&mut session.wire);
        session.outcome()
    }

    fn reclaim(&mut self, _: Vec<Buffer>, _: Shape) -> Vec<Buffer> {
        let cause = Error::new(ErrorKind::Disconnected, "use the stream", "");
        self.session(None).machine.fail(as_breakage(cause));
        Vec::new()
    }
}
