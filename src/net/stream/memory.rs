//! A stream's registered memory, and the machine's posts on the rings.

use super::breakage::{as_breakage, went_down};
use crate::Result;
use crate::cm::Transport;
use crate::net::proto::rsocket::{self, Plan, Remote, Verb};
use crate::net::proto::unsent::Unsent;
use crate::verbs::ring::{self, Post, Rings};
use crate::verbs::{Access, ProtectionDomain, Region};

pub struct Memory {
    receive: Region,
    targets: Region,
}

impl Memory {
    pub fn new(pd: &ProtectionDomain, plan: &Plan) -> Result<Self> {
        // On iWARP probes read the first byte of the tables, and land in a byte behind them.
        let for_probes =
            if pd.device().transport() == Transport::Iwarp { Access::REMOTE_READ } else { Access::NONE };
        let (receive, targets) =
            (plan.region_len(rsocket::Region::Receive), plan.region_len(rsocket::Region::Targets));
        Ok(Self {
            receive: Region::internal(pd, receive, Access::REMOTE_WRITE)?,
            targets: Region::internal(pd, targets + 1, Access::REMOTE_WRITE | for_probes)?,
        })
    }

    /// Without the rings, what has arrived can still be read.
    #[inline]
    pub fn on<'a>(&'a self, rings: Option<&'a mut Rings>) -> Wire<'a> {
        Wire { memory: self, rings }
    }

    /// Its last byte is for probes to land in.
    pub fn read_sink(&self) -> Region {
        self.targets.clone()
    }

    #[inline]
    fn region(&self, which: rsocket::Region) -> &Region {
        match which {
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
    rings: Option<&'a mut Rings>,
}

impl Wire<'_> {
    #[inline]
    fn rings(&mut self) -> Result<&mut Rings> {
        self.rings.as_deref_mut().ok_or_else(went_down)
    }
}

impl rsocket::Io for Wire<'_> {
    fn remote(&self, region: rsocket::Region) -> Remote {
        start_of(self.memory.region(region))
    }

    #[inline]
    fn load(&self, region: rsocket::Region, offset: usize, into: &mut [u8]) {
        self.memory.region(region).load(offset, into);
    }

    #[inline]
    fn store(&mut self, region: rsocket::Region, offset: usize, from: &[u8]) {
        let outcome = self.memory.region(region).write_at(offset, from);
        outcome.expect("the machine stays within its plan, whatever the peer does");
    }

    #[inline]
    fn send_queue(&self) -> (u32, usize) {
        self.rings.as_ref().map_or((0, 0), |rings| (rings.sends_in_flight(), rings.send_room().unwrap_or(0)))
    }

    #[inline(always)]
    fn post(&mut self, verb: Verb, bytes: &mut Unsent<'_>, len: usize, tag: u64) -> Result<()> {
        let verb = match verb {
            Verb::Send => ring::Verb::Send,
            Verb::Write { to: Remote { address, key }, immediate } => {
                ring::Verb::Write { address, key, immediate }
            }
        };
        let (rings, post) = (self.rings()?, Post { verb, len, is_signalled: tag != 0, tag });
        match bytes.take_slice(len) {
            Some(slice) => rings.stage_slice(post, slice),
            None => rings.stage(post, |into| bytes.fill(into)),
        }
        .map_err(as_breakage)
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<()> {
        self.rings()?.submit().map_err(as_breakage)
    }

    fn post_receives(&mut self, count: u32) -> Result<()> {
        self.rings()?.post_receives(count, 0).map_err(as_breakage)
    }
}
