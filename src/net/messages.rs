//! The traffic of a `Connection`: plain verbs, with no protocol of ours.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Config;
use super::link::{Facts, Traffic};
use super::message::{Message, Spares};
use super::operations::{Operations, address_of};
use super::probe::{PROBE, Prober};
use super::queues::{Queues, Shape};
use crate::verbs::{Buffer, Completion, Device, Local, QueuePair, Region, RemoteRegion, Work, WorkError};
use crate::{Error, Result};

// Tokens of the work that nobody waits for. Those of operations count up from 0.
const RECEIVE: u64 = PROBE - 1;
const DETACHED_SEND: u64 = PROBE - 2;

pub struct Messages {
    pub operations: Operations,
    arrived: VecDeque<(Buffer, Option<u32>)>,
    pub spares: Arc<Spares>,
    receives_wanted: u32,
    receives_posted: u32,
    /// Whether all receives were used up, the last time that one completed.
    pub ran_dry: bool,
    /// Work on the send queue, apart from a probe.
    unfinished: usize,
    unfinished_sends: usize,
    finished_sends: u64,
    has_lost_data: bool,
    /// Why the device did not start work that it has queued. The connection has to end.
    pub stall: Option<Error>,
    /// Where copying reads land.
    pub read_sink: Option<Region>,
    prober: Prober,
}

impl Messages {
    pub fn shape(config: &Config) -> Shape {
        let count = config.receive_count;
        Shape {
            // One more, for the probe.
            send_depth: config.queue_depth.max(1).saturating_add(1),
            receive_depth: if count == 0 { config.queue_depth.max(1) } else { count },
            max_inline: config.max_inline,
            // Two more, for the message in the caller's hands and a copy of its reply.
            buffer_count: if count == 0 { 0 } else { count as usize + 2 },
            buffer_size: config.receive_size.max(1),
        }
    }

    /// The oldest message that has arrived.
    pub fn take_message(&mut self) -> Option<Message> {
        let (buffer, immediate) = self.arrived.pop_front()?;
        Some(Message::new(buffer, immediate, Arc::clone(&self.spares)))
    }

    /// Posts a receive for each message that was taken, whether or not the caller still holds that.
    pub fn replenish(&mut self, qp: &QueuePair) -> Result<()> {
        while (self.receives_posted as usize + self.arrived.len()) < self.receives_wanted as usize {
            let buffer =
                self.spares.take(0).map_or_else(|| self.spares.register(qp.protection_domain(), 0), Ok)?;
            qp.post_receive(RECEIVE, buffer).map_err(|failure| self.spares.take_back(failure))?;
            self.receives_posted += 1;
        }
        Ok(())
    }

    pub fn has_receives_posted(&self) -> bool {
        self.receives_posted > 0
    }

    pub fn has_room(&self, qp: &QueuePair) -> bool {
        qp.send_space() > usize::from(!self.prober.is_probing())
    }

    /// Posts `work` for an operation, and gives that operation's slot.
    pub fn start(&mut self, qp: &QueuePair, work: Work<'_>) -> Result<usize, WorkError> {
        let slot = self.operations.open(work.buffer().map(address_of), |token| {
            post(qp, work.signalled().token(token), &mut self.stall)
        })?;
        self.unfinished += 1;
        Ok(slot)
    }

    /// Posts a copy as a message, which nobody waits for.
    pub fn send_copy(&mut self, qp: &QueuePair, copy: Local<'_>) -> Result<()> {
        post(qp, Work::send(copy).token(DETACHED_SEND), &mut self.stall)
            .map_err(|failure| self.spares.take_back(failure))?;
        self.unfinished += 1;
        self.unfinished_sends += 1;
        Ok(())
    }

    /// Posts a write of a copy, and gives its operation's slot.
    pub fn write_copy(&mut self, qp: &QueuePair, copy: Local<'_>, target: RemoteRegion) -> Result<usize> {
        self.start(qp, Work::write(copy, target)).map_err(|failure| self.spares.take_back(failure))
    }

    /// A number that changes when a send frees its copy. `None` if there is no send to wait for.
    pub fn next_send_to_finish(&self) -> Option<u64> {
        (self.unfinished_sends > 0).then_some(self.finished_sends)
    }

    pub fn recycle(&self, buffer: Option<Buffer>) {
        buffer.into_iter().for_each(|buffer| self.spares.give(buffer));
    }
}

/// Work that is queued may complete, so it counts as posted even if the device failed to start it.
fn post(qp: &QueuePair, work: Work<'_>, stall: &mut Option<Error>) -> Result<(), WorkError> {
    match qp.post(work) {
        Err(failure) if failure.is_queued => *stall = Some(failure.into()),
        outcome => outcome?,
    }
    Ok(())
}

impl Traffic for Messages {
    fn open(config: &Config, device: &Device) -> Result<(Self, Queues)> {
        let shape = Self::shape(config);
        let (queues, buffers) = Queues::open(config, device, shape)?;
        let messages = Self {
            operations: Operations::default(),
            arrived: VecDeque::new(),
            spares: Arc::new(Spares::new(buffers, shape)),
            receives_wanted: config.receive_count,
            receives_posted: 0,
            ran_dry: false,
            unfinished: 0,
            unfinished_sends: 0,
            finished_sends: 0,
            has_lost_data: false,
            stall: None,
            read_sink: None,
            prober: Prober::default(),
        };
        Ok((messages, queues))
    }

    fn prepare(&mut self, qp: &QueuePair, config: &Config) -> Result<Vec<u8>> {
        self.replenish(qp).map(|()| config.private_data.clone())
    }

    fn meet(&mut self, qp: &QueuePair, config: &Config, facts: &Facts) -> Result<()> {
        self.prober = Prober::new(qp, config, facts, None);
        Ok(())
    }

    fn complete(&mut self, _: &QueuePair, completion: Completion) -> Result<()> {
        let (outcome, opcode) = (completion.result(), completion.opcode());
        self.prober.observe(&completion);
        match completion.token() {
            PROBE => {}
            RECEIVE => {
                self.receives_posted -= 1;
                let immediate = completion.immediate();
                match completion.into_buffer() {
                    Some(buffer) if outcome.is_ok() => {
                        self.ran_dry = self.receives_posted == 0;
                        self.arrived.push_back((buffer, immediate));
                    }
                    buffer => self.recycle(buffer),
                }
            }
            DETACHED_SEND => {
                self.unfinished -= 1;
                self.unfinished_sends -= 1;
                self.finished_sends += 1;
                self.has_lost_data |= outcome.is_err();
                self.recycle(completion.into_buffer());
            }
            _ => {
                self.unfinished -= usize::from(!opcode.is_receive());
                self.operations.complete(completion);
            }
        }
        outcome
    }

    fn is_flushed(&self) -> bool {
        self.unfinished == 0
    }

    fn has_lost_data(&self) -> bool {
        self.has_lost_data
    }

    fn prober(&mut self) -> &mut Prober {
        &mut self.prober
    }

    fn keep_alive(&mut self, qp: &QueuePair) -> Result<()> {
        self.prober.keep_alive(qp, self.unfinished > 0)
    }

    fn reclaim(&mut self, posted: Vec<Buffer>, shape: Shape) -> Vec<Buffer> {
        self.has_lost_data |= self.unfinished_sends > 0;
        (self.unfinished, self.unfinished_sends, self.receives_posted) = (0, 0, 0);
        (self.read_sink, self.prober) = (None, Prober::default());
        let mut ours = self.spares.close();
        ours.append(&mut self.operations.abort(posted));
        ours.retain(|buffer| buffer.capacity() == shape.buffer_size);
        ours
    }
}
