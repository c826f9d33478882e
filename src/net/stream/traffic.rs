//! The traffic of a stream.

use std::io::{IoSlice, IoSliceMut};

use super::breakage::{as_breakage, blame_peer, went_down};
use super::memory::{Memory, Wire};
use crate::cm::Transport;
use crate::net::Config;
use crate::net::link::{Facts, State, Traffic};
use crate::net::probe::{PROBE, Prober};
use crate::net::queues::{Queues, Shape};
use crate::net::rsocket::{self, Hello, Machine, Plan};
use crate::verbs::{Buffer, Completion, Device, QueuePair};
use crate::{Address, Error, Result};

/// The places in the send queue that are not the machine's: one, for a probe.
const OWN_WORK: u32 = 1;

pub struct Rsocket {
    pub plan: Plan,
    memory: Memory,
    /// Made when the peer is met, which is before there is a link.
    machine: Option<Machine>,
    prober: Prober,
}

impl Rsocket {
    /// The stream under the link's lock. If it breaks or the connection ends, so does the other.
    #[inline]
    pub fn run<V>(state: &mut State<Self>, call: impl FnOnce(&mut Session<'_>) -> V) -> V {
        let cause = state.has_ended().then(|| as_breakage(state.end_error("use the stream")));
        let (traffic, qp) = state.parts();
        if let Some(cause) = cause {
            traffic.give_up(cause);
        }
        let mut session = traffic.session(qp);
        let value = call(&mut session);
        if let Err(error) = session.outcome() {
            state.end(error);
        }
        value
    }

    fn session<'a>(&'a mut self, qp: Option<&'a QueuePair>) -> Session<'a> {
        let machine = self.machine.as_mut().expect("the handshake has met the peer");
        Session { machine, wire: self.memory.on(qp), prober: &self.prober }
    }

    fn give_up(&mut self, cause: Error) {
        self.prober.settle();
        self.session(None).machine.fail(cause);
    }

    fn advance(&mut self, qp: &QueuePair, completion: &Completion) -> Result<()> {
        let (token, immediate) = (completion.token(), completion.immediate());
        let mut session = self.session(Some(qp));
        let len = completion.byte_len() as u32;
        session.machine.complete(&mut session.wire, rsocket::Completion { token, immediate, len });
        session.outcome()?;
        if session.machine.has_peer_left() {
            self.prober.settle();
        } else if session.machine.is_closed() {
            // Here and not only in the link's close, because a shutdown of both directions waits for it too.
            self.prober.ask_for_receipt(qp);
        }
        Ok(())
    }
}

/// The machine, with what it works on. A call that gives `None` would block.
pub struct Session<'a> {
    pub(super) machine: &'a mut Machine,
    pub(super) wire: Wire<'a>,
    prober: &'a Prober,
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

    /// Whether a shutdown of writing, and all before it, has reached the peer's device or never will.
    pub fn is_flushed(&self) -> bool {
        is_flushed(self.machine, self.prober)
    }

    pub fn outcome(&self) -> Result<()> {
        self.machine.error().map_or(Ok(()), |error| Err(error.clone()))
    }
}

fn is_flushed(machine: &Machine, prober: &Prober) -> bool {
    machine.is_flushed() && !prober.awaits_receipt()
}

impl Traffic for Rsocket {
    fn open(config: &Config, device: &Device) -> Result<(Self, Queues)> {
        let transport = match device.transport() {
            Transport::Iwarp => rsocket::Transport::Send,
            _ => rsocket::Transport::Immediate,
        };
        let settings = rsocket::Settings { inline: config.max_inline, ..config.stream };
        let mut plan = Plan::new(settings, transport, device.limits().queue_depth.saturating_sub(OWN_WORK))?;
        let shape = Shape {
            send_depth: plan.send_depth() + OWN_WORK,
            receive_depth: plan.receive_depth(),
            max_inline: plan.inline(),
            buffer_count: 0,
            buffer_size: 0,
        };
        let (queues, _) = Queues::open(config, device, shape)?;
        plan.set_inline(queues.qp.max_inline() as u32);
        let memory = Memory::new(queues.qp.protection_domain(), &plan)?;
        Ok((Self { plan, memory, machine: None, prober: Prober::default() }, queues))
    }

    fn prepare(&mut self, qp: &QueuePair, _: &Config) -> Result<Vec<u8>> {
        self.plan.prepare(&mut self.memory.on(Some(qp))).map(Vec::from)
    }

    fn request(peer: Address, private_data: Vec<u8>) -> Vec<u8> {
        Hello::request_to(peer, &private_data)
    }

    fn in_request(peer: Address, private_data: &[u8]) -> &[u8] {
        Hello::in_request_from(peer, private_data)
    }

    fn meet(&mut self, qp: &QueuePair, config: &Config, facts: &Facts) -> Result<()> {
        self.machine = Some(Machine::held(self.plan, Hello::parse(&facts.peer_private_data)?));
        self.prober = Prober::new(qp, config, facts, Some(self.memory.read_sink()));
        Ok(())
    }

    fn start_sending(&mut self, qp: &QueuePair) -> Result<()> {
        let mut session = self.session(Some(qp));
        session.machine.start(&mut session.wire);
        session.outcome()
    }

    fn complete(&mut self, qp: &QueuePair, completion: Completion) -> Result<()> {
        self.prober.observe(&completion);
        if completion.is_success() && completion.token() != PROBE {
            return self.advance(qp, &completion);
        }
        // The link ends on a failure, and `run` passes that on to the machine.
        completion.result().map_err(blame_peer)
    }

    fn is_flushed(&self) -> bool {
        self.machine.as_ref().is_none_or(|machine| is_flushed(machine, &self.prober))
    }

    fn has_lost_data(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.error().is_some())
    }

    fn prober(&mut self) -> &mut Prober {
        &mut self.prober
    }

    fn keep_alive(&mut self, qp: &QueuePair) -> Result<()> {
        // Unsignalled work may be long done, so it cannot stand in for a probe.
        self.prober.keep_alive(qp, false)
    }

    fn reclaim(&mut self, _: Vec<Buffer>, _: Shape) -> Vec<Buffer> {
        self.give_up(went_down());
        Vec::new()
    }
}
