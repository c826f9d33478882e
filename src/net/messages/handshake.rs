//! Setting a `Connection` up: its sizes, and agreeing on the crate's protocol.

use super::inbox::Inbox;
use super::operations::Operations;
use super::state::{Messages, Overrun};
use super::wire::Positions;
use crate::cm::Identifier;
use crate::net::config::{Config, Protocol};
use crate::net::conn::{Handshake, Info, PROBE_SLOTS, ProbePlan, open_queues, shared_domain};
use crate::net::locked_memory::Budget;
use crate::net::pool::Pool;
use crate::net::proto::messages::{
    FEWEST_RECEIVES, LARGE_BUFFER, Machine, Padding, Role, SMALLEST_BUFFER, TRAILER, Terms, UNCREDITED,
    VERSION,
};
use crate::net::queues::{Queues, Shape};
use crate::net::stats::Stats;
use crate::verbs::ring::Layout;
use crate::verbs::{Buffer, Device, Region, RemoteRegion};
use crate::{Address, Error, ErrorKind, Result};

impl Messages {
    fn shape(config: &Config) -> Shape {
        let (count, size, depth) = (config.receive_count(), config.receive_size(), config.send_depth());
        let trailer = if config.negotiates() { TRAILER } else { 0 };
        let (receive_slots, receive_len) = match config.negotiates() {
            true => (count.max(FEWEST_RECEIVES), size.saturating_add(trailer).max(SMALLEST_BUFFER)),
            false => (count, size),
        };
        // With the default depth and the probe's place, that makes a power of two, to which adapters round up.
        let send_slots = (if config.shares_queues { depth / 2 } else { depth }).clamp(4, 256) - 1;
        let mut rings = Layout { send_slots, send_len: 0, receive_slots, receive_len };
        if count > 0 {
            let buffers = count.saturating_add(2).saturating_sub(receive_slots).min(2) as usize;
            rings.send_len = (buffers * rings.stride().min(LARGE_BUFFER)).max(256);
        }
        Shape {
            send_depth: depth.saturating_add(send_slots + PROBE_SLOTS),
            receive_depth: if count == 0 { depth } else { receive_slots },
            max_inline: if config.max_inline > 0 {
                config.max_inline.saturating_add(trailer as u32)
            } else {
                0
            },
            rings,
            serves_probes: config.negotiates(),
            shares_cq: config.shares_queues,
        }
    }
}

impl Handshake for Messages {
    fn check(config: &Config, device: Option<&Device>) -> Result<()> {
        let shape = Self::shape(config);
        let deepest = device.map_or(1 << 18, |device| device.limits().queue_depth);
        let cause = if config.protocol == Some(Protocol::Ucma) && !config.negotiates() {
            "`Protocol::Ucma` needs `receive_buffers` with a count above 0".into()
        } else if config.message_limit() > Buffer::MAX_CAPACITY {
            format!("`max_message_size` is {}, and the limit is 2 GiB", config.message_limit())
        } else if shape.rings.receive_len > Buffer::MAX_CAPACITY && shape.rings.receive_slots > 0 {
            format!("the size in `receive_buffers` is {}, and the limit is 2 GiB", config.receive_size())
        } else if shape.send_depth > deepest {
            let most = deepest.saturating_sub(shape.rings.send_slots + PROBE_SLOTS);
            format!("`queue_depth` is {}, and the device allows {most}", config.send_depth())
        } else if shape.receive_depth > deepest {
            format!(
                "the count in `receive_buffers` is {}, and the device allows {deepest}",
                config.receive_count()
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, "use the settings", cause).with_errno(libc::EINVAL))
    }

    fn without_offer(config: &Config) -> Option<Config> {
        config.protocol.is_none().then(|| config.clone().protocol(Protocol::Plain))
    }

    fn open(id: &Identifier, device: &Device, config: &Config) -> Result<(Self, Queues)> {
        let shape = Self::shape(config);
        let mut queues = open_queues(id, device, config, shape)?;
        let (mut inbox, mut budget) = (Inbox::new(&queues.set.pd, shape.rings, config), Budget::default());
        inbox.replenish(&mut queues.rings, None, &mut budget)?;

        let serves_reads = config.params.read_depths.responder > 0;
        let byte = queues.set.probe_region.as_ref().filter(|_| serves_reads).map(Region::remote);
        let terms = config.negotiates().then(|| Terms {
            max_message: config.message_limit() as u32,
            buffer_size: shape.rings.receive_len as u32,
            window: (shape.receive_depth - UNCREDITED).try_into().unwrap_or(u16::MAX),
            version: VERSION,
            probe_target: byte.map(|byte| (byte.address(), byte.key())),
        });
        let messages = Self {
            machine: None,
            terms,
            padding: Padding::of(device.transport()),
            max_inline: queues.qp().max_inline(),
            inbox,
            positions: Positions::default(),
            operations: Operations::default(),
            budget,
            read_sink: None,
            may_post: false,
            is_stopped: false,
            is_deaf: false,
            overrun: Overrun::Impossible,
            stats: Stats::default(),
            awaits_credit: false,
            messages_by_tick: 0,
        };
        Ok((messages, queues))
    }

    fn private_data(&mut self, config: &Config, role: Role, _: Address) -> Result<Vec<u8>> {
        let Some(terms) = self.terms.filter(|_| role == Role::Client || self.machine.is_some()) else {
            return Ok(config.private_data.clone());
        };
        terms.append(&config.private_data, role, self.padding).ok_or_else(|| {
            let (len, most) = (config.private_data.len(), self.padding.most_private_data(role));
            let cause = format!(
                "the private data is {len} bytes, and `Protocol::Ucma` leaves room for {most}; \
                 to talk to another library, choose `Protocol::Plain`"
            );
            Error::new(ErrorKind::TooLarge, "negotiate", cause).with_errno(libc::EINVAL)
        })
    }

    fn meet(&mut self, info: &mut Info) -> Result<()> {
        let sender = if info.role == Role::Client { Role::Server } else { Role::Client };
        // A client that made no offer gets no answer.
        let is_expected = info.role == Role::Server || self.terms.is_some();
        let theirs =
            is_expected.then(|| Terms::extract(&mut info.peer_private_data, sender, self.padding)).flatten();
        if let (Some(ours), Some(theirs)) = (&mut self.terms, theirs) {
            ours.version = theirs.version;
            self.machine = Some(Machine::new(*ours, theirs)?);
        }
        Ok(())
    }

    fn probe_plan(&self, queues: &Queues, config: &Config, info: &Info) -> Result<ProbePlan> {
        if self.machine.is_none() && config.protocol == Some(Protocol::Ucma) {
            let cause = "the peer does not offer `Protocol::Ucma`, on which this end insists";
            return Err(Error::new(ErrorKind::Protocol, "negotiate", cause).with_errno(libc::EPROTO));
        }
        let target = self.machine.as_ref().and_then(|machine| machine.theirs().probe_target);
        Ok(ProbePlan {
            is_expected: self.machine.is_some(),
            may_read: info.may_probe_by_reading(config, target.is_some()),
            target: target.map(|(address, key)| RemoteRegion::new(address, 1, key)),
            sink: queues.set.probe_region.clone(),
        })
    }
}

impl Pool {
    /// Makes what `count` more connections with this config need on `device`, as far as the capacity allows.
    pub fn warm_up(&self, config: &Config, device: &Device, count: usize) -> Result<()> {
        Messages::check(config, Some(device))?;
        let shared = shared_domain(&config.clone().pool(self), device)?;
        for _ in 0..count.min(self.room()) {
            let mut set = self.create(device, shared.as_ref(), Messages::shape(config))?;
            set.complete()?;
            self.store(set, None);
        }
        Ok(())
    }
}
