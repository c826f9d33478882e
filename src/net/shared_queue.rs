//! Completion queues that many connections share, and so need no descriptor of their own.
//!
//! Whoever polls one sorts its completions by queue pair. It is always armed, so the reactor hears of each, and
//! then calls on the connections that have some waiting. A caller only ever takes its own.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use slab::Slab;

use super::reactor::{Reactor, Registration, Source, isolate};
use crate::process::{Epoch, ProcessLocal};
use crate::sync::Mutex;
use crate::verbs::{CompletionChannel, CompletionQueue, Device, QueuePair, RawCompletion};
use crate::{Error, Result};

/// Room for several hundred connections. Beyond that, their threads would contend for one lock. Drivers add an entry
/// (and `verbs` one on iWARP), and then round up to a power of two.
const CAPACITY: u32 = 16_382;

/// How often the queue is polled while epoll has no memory to watch it.
const RETRY: Duration = Duration::from_millis(20);

/// One connection's part of a shared queue: room for all its work, so that no peer can make the queue overflow.
#[derive(Debug)]
pub struct Share {
    queue: Arc<SharedQueue>,
    key: usize,
    entries: u32,
    epoch: Epoch,
}

#[derive(Debug)]
struct SharedQueue {
    cq: CompletionQueue,
    channel: CompletionChannel,
    members: Mutex<Members>,
    registration: Mutex<Registration>,
}

#[derive(Debug, Default)]
struct Members {
    free_entries: u32,
    slots: Slab<Member>,
    by_qp_number: HashMap<u32, usize>,
    /// Those who have got completions since the reactor last looked.
    due: Vec<usize>,
    failure: Option<Error>,
}

#[derive(Debug, Default)]
struct Member {
    qp_number: Option<u32>,
    completions: Vec<RawCompletion>,
    /// `None` during the handshake.
    source: Option<Weak<dyn Source>>,
}

impl Share {
    /// Room for so many completions, in a queue that has it or else in a new one.
    pub fn reserve(device: &Device, entries: u32) -> Result<Self> {
        static QUEUES: ProcessLocal<Mutex<Vec<Weak<SharedQueue>>>> = ProcessLocal::new();
        let mut queues = QUEUES.get().lock();
        queues.retain(|queue| queue.strong_count() > 0);
        let live = queues.iter().filter_map(Weak::upgrade).filter(|queue| queue.cq.device() == device);
        if let Some(share) = live.rev().find_map(|queue| queue.admit(entries)) {
            return Ok(share);
        }
        let queue = SharedQueue::new(device, CAPACITY.min(device.limits().completions).max(entries))?;
        queues.push(Arc::downgrade(&queue));
        queue.admit(entries).ok_or_else(|| Error::os("share a completion queue", libc::EIO))
    }

    pub fn cq(&self) -> &CompletionQueue {
        &self.queue.cq
    }

    /// Takes the completions of this queue pair from now on.
    pub fn bind(&self, qp: &QueuePair) {
        let mut members = self.queue.members.lock();
        // The last holder of the number may have left completions.
        members.sort(&self.queue.cq);
        members.slots[self.key].qp_number = Some(qp.number());
        members.by_qp_number.insert(qp.number(), self.key);
    }

    /// Has the reactor call [`Source::on_readable`] when later completions come.
    pub fn notify(&self, source: Weak<dyn Source>) {
        self.queue.members.lock().slots[self.key].source = Some(source);
    }

    /// Its own completions, unless the queue has failed.
    pub fn take(&self) -> Result<Vec<RawCompletion>> {
        let mut members = self.queue.members.lock();
        members.sort(&self.queue.cq);
        let completions = std::mem::take(&mut members.slots[self.key].completions);
        members.failure.clone().map_or(Ok(completions), Err)
    }

    /// Follows the stop of its queue pair.
    pub fn unbind(&self) {
        let mut members = self.queue.members.lock();
        // What the queue pair has left in the queue takes up room until it is polled.
        members.sort(&self.queue.cq);
        let Member { qp_number, .. } = std::mem::take(&mut members.slots[self.key]);
        // The device may have given the number to another by now.
        if let Some(number) = qp_number.filter(|number| members.by_qp_number.get(number) == Some(&self.key)) {
            members.by_qp_number.remove(&number);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            self.unbind();
            let mut members = self.queue.members.lock();
            members.slots.remove(self.key);
            members.free_entries += self.entries;
        }
    }
}

impl SharedQueue {
    fn new(device: &Device, capacity: u32) -> Result<Arc<Self>> {
        let (reactor, channel) = (Reactor::current()?, CompletionChannel::new(device)?);
        let cq = CompletionQueue::with_channel(&channel, capacity)?;
        cq.arm()?;
        let queue = Arc::new_cyclic(|this: &Weak<Self>| Self {
            cq,
            channel,
            members: Mutex::new(Members { free_entries: capacity, ..Members::default() }),
            registration: Mutex::new(reactor.register(this.clone())),
        });
        queue.watch();
        Ok(queue)
    }

    fn admit(self: Arc<Self>, entries: u32) -> Option<Share> {
        let mut members = self.members.lock();
        members.free_entries =
            members.free_entries.checked_sub(entries).filter(|_| members.failure.is_none())?;
        let key = members.slots.insert(Member::default());
        drop(members);
        Some(Share { queue: self, key, entries, epoch: Epoch::current() })
    }

    fn watch(&self) {
        let mut registration = self.registration.lock();
        if registration.watch(self.channel.as_fd()).is_err() {
            registration.wake_by(Instant::now() + RETRY);
        }
    }
}

impl Source for SharedQueue {
    /// Each connection gets one turn, and has no more completions than its queues have places.
    fn on_readable(&self) {
        let rearmed = self.channel.try_next().and_then(|_| self.cq.arm());
        let mut members = self.members.lock();
        match rearmed {
            Ok(()) => members.sort(&self.cq),
            Err(error) => members.fail(error),
        }
        let (sources, is_broken) = (members.take_due(), members.failure.is_some());
        drop(members);
        if !is_broken {
            self.watch();
        }
        sources.iter().filter_map(Weak::upgrade).for_each(|source| isolate(|| source.on_readable()));
    }

    fn on_timer(&self) {
        self.registration.lock().cancel_timer();
        self.on_readable();
    }
}

impl Members {
    fn sort(&mut self, cq: &CompletionQueue) {
        let mut room = RawCompletion::room();
        while self.failure.is_none() {
            let batch = cq.fetch(&mut room).inspect_err(|error| self.fail(error.clone())).unwrap_or_default();
            batch.iter().for_each(|&completion| self.file(completion));
            if batch.len() < RawCompletion::BATCH {
                break;
            }
        }
    }

    fn file(&mut self, completion: RawCompletion) {
        let Some(&key) = self.by_qp_number.get(&completion.qp_number()) else { return };
        let waiting = &mut self.slots[key].completions;
        self.due.extend(waiting.is_empty().then_some(key));
        waiting.push(completion);
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.due = self.slots.iter().map(|(key, _)| key).collect();
    }

    fn take_due(&mut self) -> Vec<Weak<dyn Source>> {
        let is_due = |member: &&Member| !member.completions.is_empty() || self.failure.is_some();
        self.due.drain(..).filter_map(|key| self.slots.get(key).filter(is_due)?.source.clone()).collect()
    }
}
