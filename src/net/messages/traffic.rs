//! The traffic of a `Connection`: the crate's protocol if the peer speaks it, and else plain verbs.

use std::sync::Arc;

use super::inbox::{Inbox, RECEIVE};
use super::operations::{Operations, Outcome};
use super::send_queue::{CONTROL_SLOTS, Purpose, SendQueue};
use super::sending::CALLERS_RECEIVE;
use super::spares::{Aging, Spares};
use super::state::{Messages, Outgoing};
use crate::cm::Identifier;
use crate::net::config::{Config, Protocol};
use crate::net::conn::{Info, PROBE_SLOTS, ProbePlan, Progress, Traffic, open_queues, shared_domain};
use crate::net::pool::Pool;
use crate::net::proto::lifecycle::End;
use crate::net::proto::messages::{
    FEWEST_RECEIVES, Machine, Padding, PeerEnd, Role, SMALLEST_BUFFER, TRAILER, Terms, UNCREDITED,
};
use crate::net::queues::{Queues, Shape};
use crate::net::reactor::Interest;
use crate::net::stats::Stats;
use crate::verbs::{Buffer, Completion, Device, Opcode, QueuePair, Region, RemoteRegion};
use crate::{Address, Error, ErrorKind, Result};

impl Messages {
    fn shape(config: &Config) -> Shape {
        let (count, size, negotiates) = (config.receive_count(), config.receive_size(), config.negotiates());
        let trailer = if negotiates { TRAILER } else { 0 };
        let receive_depth = match count {
            0 => config.send_depth(),
            _ if negotiates => count.max(FEWEST_RECEIVES),
            _ => count,
        };
        Shape {
            send_depth: config.send_depth().saturating_add(CONTROL_SLOTS + PROBE_SLOTS),
            receive_depth,
            max_inline: if config.max_inline > 0 {
                config.max_inline.saturating_add(trailer as u32)
            } else {
                0
            },
            // Two more, for the message in the caller's hands and a copy of its reply.
            buffer_count: if count == 0 { 0 } else { (count as usize + 2).max(receive_depth as usize) },
            buffer_size: if negotiates { size.saturating_add(trailer).max(SMALLEST_BUFFER) } else { size },
            serves_probes: negotiates,
            shares_cq: config.shares_queues,
        }
    }
}

/// Completions.
impl Messages {
    #[inline(always)]
    fn receive(&mut self, buffer: Buffer, immediate: Option<u32>, is_write: bool) -> Result<Interest> {
        let Some(machine) = &mut self.machine else {
            return self.inbox.receive_plain(buffer, immediate, &self.spares).map(|()| Interest::READ);
        };
        let (credits, peer_end) = (machine.credits(), machine.peer_end());
        let arrival = machine.receive((!is_write).then_some(&buffer));
        let has_news = self.inbox.receive(buffer, immediate, arrival, machine, &self.spares)?;
        self.awaits_credit &= machine.credits() <= credits;
        Ok(Interest::READ.only_if(has_news)
            | Interest::WRITE.only_if(machine.credits() > credits)
            | Interest::ALL.only_if(machine.peer_end() != peer_end))
    }

    /// Takes work other than the inbox's off the books.
    #[inline(always)]
    fn purpose_of(&mut self, token: u64) -> Option<Purpose> {
        match token & CALLERS_RECEIVE {
            0 => self.queue.complete(token),
            _ => Some(Purpose::Operation((token & !CALLERS_RECEIVE) as usize)),
        }
    }

    fn finish_operation(&mut self, key: usize, completion: Completion) -> Interest {
        let mut changed = Interest::operation(key);
        if completion.token() & CALLERS_RECEIVE == 0 {
            let is_read = completion.opcode() == Opcode::Read;
            self.last_write.take_if(|write| is_read && write.next_work <= completion.token());
            changed |= Interest::WRITE | Interest::FLUSH;
        } else {
            self.inbox.count(completion.byte_len());
        }
        self.operations.complete(key, Outcome::Completed(completion));
        changed
    }
}

impl Traffic for Messages {
    fn check(config: &Config, device: Option<&Device>) -> Result<()> {
        let shape = Self::shape(config);
        let deepest = device.map_or(1 << 18, |device| device.limits().queue_depth);
        let cause = if config.protocol == Some(Protocol::Ucma) && !config.negotiates() {
            "`Protocol::Ucma` needs `receive_buffers` with a count above 0".into()
        } else if config.message_limit() > Buffer::MAX_CAPACITY {
            format!("`max_message_size` is {}, and the limit is 2 GiB", config.message_limit())
        } else if shape.buffer_size > Buffer::MAX_CAPACITY && shape.buffer_count > 0 {
            format!("the size in `receive_buffers` is {}, and the limit is 2 GiB", config.receive_size())
        } else if shape.send_depth > deepest {
            let most = deepest.saturating_sub(CONTROL_SLOTS + PROBE_SLOTS);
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
        let (queues, mut buffers) = open_queues(id, device, config, shape)?;
        let spare = buffers.split_off(buffers.len().min(shape.receive_depth as usize));
        let spares = Spares::new(queues.set.pd.clone(), spare, shape.buffer_size);
        let mut inbox = Inbox::new(buffers, shape.buffer_size, config);
        inbox.replenish(&queues.qp, None, &spares)?;

        let serves_reads = config.params.read_depths.responder > 0;
        let byte = queues.set.probe_region.as_ref().filter(|_| serves_reads).map(Region::remote);
        let terms = config.negotiates().then(|| Terms {
            max_message: config.message_limit() as u32,
            buffer_size: shape.buffer_size as u32,
            window: (shape.receive_depth - UNCREDITED).try_into().unwrap_or(u16::MAX),
            probe_target: byte.map(|byte| (byte.address(), byte.key())),
        });
        let messages = Self {
            machine: None,
            terms,
            padding: Padding::of(device.transport()),
            inbox,
            queue: SendQueue::new(config.send_depth() as usize, queues.qp.max_inline()),
            operations: Operations::default(),
            spares: Arc::new(spares),
            outgoing: Outgoing::None,
            left_count: 0,
            may_post: false,
            stats: Stats::default(),
            awaits_credit: false,
            has_lost_copy: false,
            last_write: None,
            read_sink: None,
        };
        Ok((messages, queues))
    }

    fn private_data(&mut self, config: &Config, role: Role, _: Address) -> Result<Vec<u8>> {
        let terms = self.terms.filter(|_| role == Role::Client || self.machine.is_some());
        let bytes = terms.and_then(|terms| terms.append(&config.private_data, role, self.padding));
        if terms.is_some() && bytes.is_none() && config.protocol == Some(Protocol::Ucma) {
            let cause = format!(
                "{} bytes of private data leave no room to agree on `Protocol::Ucma`",
                config.private_data.len()
            );
            return Err(Error::new(ErrorKind::TooLarge, "negotiate", cause));
        }
        if bytes.is_none() {
            (self.terms, self.machine) = (None, None);
        }
        Ok(bytes.unwrap_or_else(|| config.private_data.clone()))
    }

    fn meet(&mut self, info: &mut Info) -> Result<()> {
        let sender = if info.role == Role::Client { Role::Server } else { Role::Client };
        // A client that made no offer gets no answer.
        let is_expected = info.role == Role::Server || self.terms.is_some();
        let theirs =
            is_expected.then(|| Terms::extract(&mut info.peer_private_data, sender, self.padding)).flatten();
        self.machine = self
            .terms
            .zip(theirs)
            .map(|(ours, theirs)| Machine::new(ours, theirs, self.inbox.posted()))
            .transpose()?;
        Ok(())
    }

    fn start_sending(&mut self, _: &QueuePair) {
        self.may_post = true;
    }

    #[inline(always)]
    fn complete(&mut self, _: &QueuePair, mut completion: Completion) -> Result<Interest> {
        let token = completion.token();
        if token == RECEIVE {
            let (immediate, is_write) = (completion.immediate(), completion.opcode() == Opcode::ReceiveWrite);
            let Some(buffer) = completion.into_buffer() else { return Ok(Interest::NONE) };
            return self.receive(buffer, immediate, is_write);
        }
        if let Some(Purpose::Operation(key)) = self.purpose_of(token) {
            return Ok(self.finish_operation(key, completion));
        }
        self.inbox.note_success(token);
        if let Some(buffer) = completion.take_buffer() {
            self.spares.give(buffer);
        }
        Ok(Interest::WRITE | Interest::FLUSH)
    }

    fn fail(&mut self, completion: Completion, error: Error) -> Error {
        if completion.token() == RECEIVE {
            return self.inbox.fail(completion.into_buffer(), error, &self.spares);
        }
        match self.purpose_of(completion.token()) {
            Some(Purpose::Operation(key)) => self.operations.complete(key, Outcome::Completed(completion)),
            purpose => {
                self.has_lost_copy |= purpose == Some(Purpose::Copy);
                completion.into_buffer().into_iter().for_each(|buffer| self.spares.give(buffer));
            }
        }
        error
    }

    #[inline(always)]
    fn advance(&mut self, qp: &QueuePair) -> Result<Interest> {
        // Some devices refuse receives as soon as the peer's disconnect arrives. What is in the queue then decides.
        let _ = self.inbox.replenish(qp, self.machine.as_mut(), &self.spares);
        let is_due = self.has_unposted() || self.machine.as_ref().is_some_and(Machine::owes_grant);
        let changed = if is_due { self.send_due(qp) } else { Ok(Interest::NONE) };
        self.take_fault().map_or(changed, Err)
    }

    fn relieve(&mut self) -> bool {
        self.inbox.relieve(self.machine.as_ref(), &self.spares)
    }

    fn needs_service(&self) -> bool {
        self.machine.is_some() || self.inbox.posted() > 0
    }

    fn has_surplus(&self) -> bool {
        self.read_sink.is_some() || self.inbox.is_starved() || self.spares.has_surplus()
    }

    fn trim(&mut self) -> Option<Box<dyn Send>> {
        self.inbox.trim();
        Some(Box::new((self.read_sink.take_if(Aging::has_expired), self.spares.trim())))
    }

    fn finish(&mut self, _: &QueuePair, is_abandoned: bool) {
        if let Some(machine) = self.machine.as_mut().filter(|_| !is_abandoned) {
            machine.close();
        }
    }

    fn progress(&self) -> Progress {
        let is_left = matches!(self.outgoing, Outgoing::Left { .. });
        let has_peer_closed = self.peer_end() == PeerEnd::Everything;
        // If the two closes have crossed, ours must still arrive, or the peer would take us for dead.
        let awaits_peer = has_peer_closed && !self.machine.as_ref().is_some_and(Machine::has_sent_close);
        Progress {
            sent: self.queue.sent,
            unproven: if self.padding == Padding::None && !has_peer_closed {
                self.queue.data_sent
            } else {
                0
            },
            has_unfinished_data: self.queue.unfinished_data > 0 || is_left,
            in_flight_bytes: self.queue.in_flight_bytes,
            is_flushed: self.queue.has_completed(self.queue.next())
                && (!self.has_unposted() || has_peer_closed),
            has_peer_closed: awaits_peer,
            awaits_peer,
        }
    }

    fn stats(&self) -> Stats {
        let (messages_received, bytes_received) = self.inbox.total;
        let (work_in_flight, unread_messages) = (self.queue.unfinished_data, self.inbox.unread_count());
        Stats { messages_received, bytes_received, work_in_flight, unread_messages, ..self.stats }
    }

    fn has_lost_data(&self) -> bool {
        self.has_lost_copy
            || matches!(self.outgoing, Outgoing::Left { .. })
            || self.operations.has_unseen_loss()
    }

    fn explain(&self, end: &End) -> Option<Error> {
        use ErrorKind::{ConnectionReset, Disconnected};
        let is_iwarp = self.padding == Padding::None;
        let error = |kind, cause| Error::new(kind, "use the connection", cause);
        let kind = match end {
            End::Closed | End::GaveUp | End::Unconfirmed => return None,
            End::Disconnected => Disconnected,
            // A post may be refused before the disconnect is reported.
            End::Failed(error) => error.kind(),
        };
        match (kind, &self.machine) {
            // What fails after that has only run into the close.
            (Disconnected | ConnectionReset, _) if self.peer_end() == PeerEnd::Everything => {
                Some(error(Disconnected, "the peer closed the connection"))
            }
            (Disconnected, Some(_)) => {
                let cause = if is_iwarp {
                    "the connection went down before the peer had finished: its process died or gave up, \
                     or either end refused an access to memory that is gone or forbidden"
                } else {
                    "the connection went down before the peer had finished: its process died or gave up"
                };
                Some(error(ConnectionReset, cause).with_errno(libc::ECONNRESET))
            }
            (Disconnected, None) if is_iwarp && self.inbox.may_have_overrun() => {
                let cause = "the peer closed the connection, or sent more messages at once than there are \
                             `receive_buffers`, which ends a plain connection on iWARP";
                Some(error(Disconnected, cause).with_errno(libc::EOVERFLOW))
            }
            _ => None,
        }
    }

    fn reclaim(&mut self, posted: Vec<Buffer>, wanted: bool) -> Vec<Buffer> {
        self.has_lost_copy |= self.queue.unfinished_copies > 0;
        self.queue.abort();
        self.read_sink = None;
        let mut ours = self.inbox.close(wanted, &self.spares);
        ours.append(&mut self.spares.close());
        ours.append(&mut self.operations.abort(posted));
        ours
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
