//! The traffic of a stream.

use std::io::{IoSlice, IoSliceMut};

use super::breakage::{as_breakage, blame_peer, went_down};
use super::memory::{Memory, Wire};
use crate::cm::Transport;
use crate::net::Config;
use crate::net::link::{Facts, State, Traffic};
use crate::net::liveness::{Liveness, NOWHERE, may_read};
use crate::net::queues::{Queues, Shape};
use crate::net::rsocket::{self, Hello, Machine, Plan};
use crate::verbs::{Buffer, Completion, Device, QueuePair, Work};
use crate::{Error, Result};

// Tokens of the work that is not the machine's, each with a place of its own in the send queue.
const PROBE: u64 = u64::MAX;
const RECEIPT: u64 = u64::MAX - 1;
const OWN_WORK: u32 = 2;

/// On iWARP, a completion only says that TCP has the bytes. If we then disconnect and the peer sends anything,
/// such as a credit, the connection is reset and they are lost. An empty read that follows the end of the
/// stream comes back only once all has arrived.
///
/// It must not follow a half-close: Soft-iWARP ends the connection on an empty read that finds it sending.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Receipt {
    Needed,
    Requested,
    /// rdma-core's clients serve no reads.
    Unobtainable,
    Settled,
}

impl Receipt {
    fn completes(self, machine: &Machine) -> bool {
        machine.is_flushed() && self != Self::Requested
    }
}

pub struct Rsocket {
    pub plan: Plan,
    memory: Memory,
    /// Made when the peer is met, which is before there is a link.
    machine: Option<Machine>,
    liveness: Liveness,
    receipt: Receipt,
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
        Session { machine, wire: self.memory.on(qp), receipt: self.receipt }
    }

    fn give_up(&mut self, cause: Error) {
        self.receipt = Receipt::Settled;
        self.session(None).machine.fail(cause);
    }

    fn advance(&mut self, qp: &QueuePair, completion: &Completion) -> Result<()> {
        let (token, immediate) = (completion.token(), completion.immediate());
        let mut session = self.session(Some(qp));
        let len = completion.byte_len() as u32;
        session.machine.complete(&mut session.wire, rsocket::Completion { token, immediate, len });
        session.outcome()?;
        if session.machine.has_peer_left() {
            self.receipt = Receipt::Settled;
        } else if session.receipt == Receipt::Needed && session.machine.is_closed() {
            let posted = qp.post(Work::read(self.memory.empty_sink()?, NOWHERE).token(RECEIPT));
            // It fails only if the connection has ended.
            self.receipt = if posted.is_ok() { Receipt::Requested } else { Receipt::Settled };
        }
        Ok(())
    }
}

/// The machine, with what it works on. A call that gives `None` would block.
pub struct Session<'a> {
    pub(super) machine: &'a mut Machine,
    pub(super) wire: Wire<'a>,
    receipt: Receipt,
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
        self.receipt.completes(self.machine)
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
        let mut plan = Plan::new(settings, transport, device.limits().queue_depth.saturating_sub(OWN_WORK))?;
        let shape = Shape {
            send_depth: plan.send_depth() + OWN_WORK,
            receive_depth: plan.receive_depth(),
            max_inline: plan.inline(),
            buffer_count: 0,
            buffer_size: 0,
        };
        let (queues, _) = Queues::open(config, device, shape)?;
        plan.set_inline(queues.qp.max_inline() as u32)?;
        let memory = Memory::new(queues.qp.protection_domain(), &plan)?;
        Ok((
            Self { plan, memory, machine: None, liveness: Liveness::default(), receipt: Receipt::Settled },
            queues,
        ))
    }

    fn prepare(&mut self, qp: &QueuePair, _: &Config) -> Result<Vec<u8>> {
        self.plan.prepare(&mut self.memory.on(Some(qp))).map(Vec::from)
    }

    fn meet(&mut self, qp: &QueuePair, config: &Config, facts: &Facts) -> Result<()> {
        self.machine = Some(Machine::held(self.plan, Hello::parse(&facts.peer_private_data)?));
        let may_read = may_read(config, facts);
        self.liveness = Liveness::new(qp, may_read);
        if qp.device().transport() == Transport::Iwarp {
            self.receipt = if may_read { Receipt::Needed } else { Receipt::Unobtainable };
        }
        Ok(())
    }

    fn start_sending(&mut self, qp: &QueuePair) -> Result<()> {
        let mut session = self.session(Some(qp));
        session.machine.start(&mut session.wire);
        session.outcome()
    }

    fn complete(&mut self, qp: &QueuePair, completion: Completion) -> Result<()> {
        self.liveness.saw(completion.opcode());
        match completion.token() {
            PROBE => self.liveness.probe_completed(),
            RECEIPT => self.receipt = Receipt::Settled,
            _ if completion.is_success() => return self.advance(qp, &completion),
            _ => {}
        }
        // The link ends on a failure, and `run` passes that on to the machine.
        completion.result().map_err(blame_peer)
    }

    fn is_flushed(&self) -> bool {
        self.machine.as_ref().is_none_or(|machine| self.receipt.completes(machine))
    }

    fn has_lost_data(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.error().is_some())
    }

    fn is_in_doubt(&self) -> bool {
        self.receipt == Receipt::Unobtainable
    }

    fn keep_alive(&mut self, qp: &QueuePair) -> Result<()> {
        // Unsignalled work may be long done, so it cannot stand in for a probe.
        self.liveness.check(qp, PROBE, false)
    }

    fn reclaim(&mut self, _: Vec<Buffer>, _: Shape) -> Vec<Buffer> {
        self.give_up(went_down());
        Vec::new()
    }
}
