//! A stream's registered memory, and the machine's posts as verbs.

use super::breakage::{as_breakage, went_down};
use crate::Result;
use crate::cm::Transport;
use crate::net::proto::rsocket::{self, Plan, Receive, Remote, Source, Verb};
use crate::verbs::{Access, Local, ProtectionDomain, QueuePair, Region, RemoteRegion, Work};

pub struct Memory {
    send: Region,
    receive: Region,
    targets: Region,
}

impl Memory {
    pub fn new(pd: &ProtectionDomain, plan: &Plan) -> Result<Self> {
        let region = |which, access| Region::new(pd, plan.region_len(which), access);
        // On iWARP probes read the first byte of the tables, and land in a byte behind them.
        let for_probes =
            if pd.device().transport() == Transport::Iwarp { Access::REMOTE_READ } else { Access::NONE };
        Ok(Self {
            send: region(rsocket::Region::Send, Access::NONE)?,
            receive: region(rsocket::Region::Receive, Access::REMOTE_WRITE)?,
            targets: Region::new(
                pd,
                plan.region_len(rsocket::Region::Targets) + 1,
                Access::REMOTE_WRITE | for_probes,
            )?,
        })
    }

    /// Without a queue pair, what has arrived can still be read.
    #[inline]
    pub fn on<'a>(&'a self, qp: Option<&'a QueuePair>) -> Wire<'a> {
        Wire { memory: self, qp }
    }

    /// Its last byte is for probes to land in.
    pub fn read_sink(&self) -> Region {
        self.targets.clone()
    }

    #[inline]
    fn region(&self, which: rsocket::Region) -> &Region {
        match which {
            rsocket::Region::Send => &self.send,
            rsocket::Region::Receive => &self.receive,
            rsocket::Region::Targets => &self.targets,
        }
    }
}

pub fn start_of(region: &Region) -> Remote {
    let remote = region.remote();
    Remote { address: remote.address(), key: remote.key() }
}

/// What the machine works on.
pub struct Wire<'a> {
    memory: &'a Memory,
    qp: Option<&'a QueuePair>,
}

impl Wire<'_> {
    #[inline]
    fn qp(&self) -> Result<&QueuePair> {
        self.qp.ok_or_else(went_down)
    }

    fn local<'a>(&self, source: &Source<'a>) -> Result<(Local<'a>, usize)> {
        Ok(match source {
            Source::Empty => (().into(), 0),
            Source::Inline(bytes) => ((*bytes).into(), bytes.len()),
            Source::Staged(range) => (self.memory.send.slice(range.clone())?, range.len()),
        })
    }

    /// Data has posts of its own, in which the checks for other kinds of work fold away.
    fn post_one(&self, request: &rsocket::Work<'_>) -> Result<()> {
        let qp = self.qp()?;
        match &request.operation {
            Verb::Write { source: Source::Inline(bytes), to, immediate } => {
                submit(qp, write((*bytes).into(), bytes.len(), *to, *immediate), request)
            }
            Verb::Write { source: Source::Staged(range), to, immediate } => submit(
                qp,
                write(self.memory.send.slice(range.clone())?, range.len(), *to, *immediate),
                request,
            ),
            _ => self.post_other(qp, request),
        }
    }

    #[inline(never)]
    fn post_other(&self, qp: &QueuePair, request: &rsocket::Work<'_>) -> Result<()> {
        let work = match &request.operation {
            Verb::Send(message) => Work::send(self.local(message)?.0),
            Verb::Write { source, to, immediate } => {
                let (local, len) = self.local(source)?;
                write(local, len, *to, *immediate)
            }
        };
        submit(qp, work, request)
    }
}

#[inline(always)]
fn submit(qp: &QueuePair, work: Work<'_>, request: &rsocket::Work<'_>) -> Result<()> {
    let work = if request.signaled { work } else { work.unsignalled() };
    qp.post(work.token(request.token)).map_err(|failure| as_breakage(failure.into()))
}

#[inline(always)]
fn write(local: Local<'_>, len: usize, to: Remote, immediate: Option<u32>) -> Work<'_> {
    let write = Work::write(local, RemoteRegion::new(to.address, len as u64, to.key));
    match immediate {
        Some(message) => write.immediate(message),
        None => write,
    }
}

const IN_BOUNDS: &str = "the machine stays within its plan, whatever the peer does";

impl rsocket::Io for Wire<'_> {
    fn remote(&self, region: rsocket::Region) -> Remote {
        start_of(self.memory.region(region))
    }

    #[inline]
    fn load(&self, region: rsocket::Region, offset: usize, into: &mut [u8]) {
        self.memory.region(region).read_at(offset, into).expect(IN_BOUNDS);
    }

    fn store(&mut self, region: rsocket::Region, offset: usize, from: &[u8]) {
        self.memory.region(region).write_at(offset, from).expect(IN_BOUNDS);
    }

    #[inline]
    fn post(&mut self, chain: &[rsocket::Work<'_>]) -> Result<()> {
        chain.iter().try_for_each(|request| self.post_one(request))
    }

    fn post_empty_receives(&mut self, token: u64, count: usize) -> Result<()> {
        self.qp()?.post_empty_receives(token, count).map_err(as_breakage)
    }

    fn post_receives(&mut self, receives: impl ExactSizeIterator<Item = Receive>) -> Result<()> {
        let qp = self.qp()?;
        for Receive { token, buffer } in receives {
            let local = buffer.map_or(Ok(().into()), |range| self.memory.receive.slice(range))?;
            qp.post_receive(token, local).map_err(|failure| as_breakage(failure.into()))?;
        }
        Ok(())
    }
}
