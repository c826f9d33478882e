//! Event channels: fetching from one, singly or in batches, and moving an id to another.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::event::{Delivery, Event};
use super::file::{ChannelFile, command_error};
use super::id::{CallInfo, Identifier, IdentifierBuilder, PortSpace};
use super::table::{Phase, Table};
use crate::deadline::Deadline;
use crate::ucma_abi::{Backend, Errno, Exchange, GetEvent, MAX_FETCH, Mode};
use crate::{Error, ErrorKind, Result};

const FETCH: &str = "fetch an event";

/// A queue of events for the ids that were created on it.
///
/// Any number of threads may fetch at once; each event goes to one of them. Its descriptor is
/// nonblocking, and polls as readable while events are queued. Ids keep the descriptor open, so
/// they may outlive their channel.
#[derive(Debug)]
#[doc(alias = "rdma_event_channel", alias = "rdma_destroy_event_channel")]
pub struct EventChannel {
    pub(crate) file: Arc<ChannelFile>,
    is_shut_down: AtomicBool,
}

impl EventChannel {
    /// Opens a channel. It costs two file descriptors.
    ///
    /// The kernel ties it to this process and its present credentials: after `fork` or `setuid`,
    /// calls fail with [`ErrorKind::ProcessChanged`].
    #[doc(alias = "rdma_create_event_channel")]
    pub fn open() -> Result<Self> {
        Self::open_as(Mode::Nonblocking)
    }

    pub(crate) fn open_as(mode: Mode) -> Result<Self> {
        Ok(Self::on(Backend::open(mode)?, Table::of_process()))
    }

    pub(crate) fn on(kernel: Backend, table: Arc<Table>) -> Self {
        Self { file: ChannelFile::new(kernel, table), is_shut_down: AtomicBool::new(false) }
    }

    /// Creates an id, in the calling thread's network namespace.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id(&self, space: PortSpace) -> Result<Identifier> {
        self.id_builder(space).create()
    }

    /// Starts an id that has a context or a queue pair type of its own, or that resolves an address
    /// as it is created.
    pub fn id_builder(&self, space: PortSpace) -> IdentifierBuilder<'_> {
        IdentifierBuilder::new(&self.file, space)
    }

    /// Waits for the next event. Signals do not end the wait; [`shutdown`](Self::shutdown) does.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn next(&self) -> Result<Event> {
        self.next_timeout(Duration::MAX)
    }

    /// Waits for the next event, and fails with [`ErrorKind::TimedOut`] if none comes in time.
    pub fn next_timeout(&self, timeout: Duration) -> Result<Event> {
        let mut deadline = None;
        loop {
            if let Some(event) = self.try_next()? {
                return Ok(event);
            }
            let deadline = *deadline.get_or_insert_with(|| Deadline::after(timeout));
            if deadline.has_passed() {
                return Err(Error::none_within(FETCH, timeout));
            }
            self.wait(deadline)?;
        }
    }

    /// The next event, if one is queued.
    pub fn try_next(&self) -> Result<Option<Event>> {
        self.check_open()?;
        let mut fetch = Exchange::<GetEvent>::blank();
        loop {
            match self.file.call(fetch.call()) {
                Ok(()) => {}
                Err(libc::EAGAIN) => return Ok(None),
                Err(errno) => return Err(command_error(FETCH, errno)),
            }
            if let Some(delivery) = Delivery::of(&self.file, &fetch.reply) {
                return Ok(Some(Event::new(&fetch.reply, delivery)));
            }
        }
    }

    /// Fetches up to 64 events with one system call, or two as a burst begins, waiting for the first.
    ///
    /// At the timeout it returns with `events` empty; `None` waits without end. If `events` still
    /// holds some from before, it returns at once and adds none.
    ///
    /// ```no_run
    /// # fn main() -> ucma::Result<()> {
    /// # let channel = ucma::cm::EventChannel::open()?;
    /// let mut events = ucma::cm::Events::new();
    /// loop {
    ///     channel.fetch(&mut events, None)?;
    ///     for event in &mut events {
    ///         println!("id {}: {}", event.key(), event.kind());
    ///     }
    /// }
    /// # }
    /// ```
    pub fn fetch(&self, events: &mut Events, timeout: Option<Duration>) -> Result<()> {
        self.check_open()?;
        let deadline = Deadline::after(timeout);
        // After a short batch the queue was empty, and most likely still is.
        let mut should_wait = events.emptied_the_queue() && timeout != Some(Duration::ZERO);
        while !events.has_unread() {
            if should_wait {
                self.wait(deadline)?;
                self.check_open()?;
            }
            events.refill(&self.file).map_err(|errno| command_error(FETCH, errno))?;
            if deadline.has_passed() {
                break;
            }
            should_wait = true;
        }
        Ok(())
    }

    /// Makes every fetch, waiting now or started later, fail with [`ErrorKind::Shutdown`].
    ///
    /// Ids are unaffected. This does not wake a caller who polls the descriptor.
    pub fn shutdown(&self) {
        // A forked child shares the eventfd, and would wake the parent's waiters for good.
        if !self.file.is_inherited() {
            self.is_shut_down.store(true, Ordering::Release);
            self.file.kernel.wake();
        }
    }

    /// Drops many ids in linear time, and returns the events that were queued for other ids.
    ///
    /// The kernel walks the whole event queue for each id that it destroys, so dropping thousands of
    /// ids with unfetched events takes quadratic time. This keeps the queue empty as it goes.
    #[must_use = "these events belong to ids that are still alive"]
    pub fn destroy_all(&self, ids: impl IntoIterator<Item = Identifier>) -> Vec<Event> {
        let ids: Vec<_> = ids.into_iter().collect();
        let (mut batch, mut others) = (Events::new(), Vec::new());
        if self.file.is_inherited() {
            return others;
        }
        ids.iter().for_each(Identifier::unlist);
        for (done, id) in ids.into_iter().enumerate() {
            while done % MAX_FETCH == 0 && batch.refill(&self.file).is_ok() {
                others.extend(&mut batch);
                if batch.emptied_the_queue() {
                    break;
                }
            }
            drop(id);
        }
        others
    }

    fn check_open(&self) -> Result<()> {
        self.file.check(FETCH)?;
        if self.is_shut_down.load(Ordering::Acquire) {
            return Err(Error::new(ErrorKind::Shutdown, FETCH, "the channel was shut down"));
        }
        Ok(())
    }

    fn wait(&self, deadline: Deadline) -> Result<()> {
        self.file.kernel.wait(deadline.remaining()).map_err(|errno| Error::os(FETCH, errno))
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.kernel.as_fd()
    }
}

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

const MIGRATE: CallInfo = CallInfo { name: "migrate the id", needs: "an id that is not a listener" };

impl Identifier {
    /// Moves the id to another channel, with the events queued for it, in order.
    ///
    /// The kernel wakes no one for those events, so fetch from `channel` afterwards. A listener cannot
    /// move, because its queued requests would be stranded: migrate before listening.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&mut self, channel: &EventChannel) -> Result<()> {
        if self.phase() == Phase::Listening {
            return Err(self.wrong_state(MIGRATE));
        }
        self.move_to(channel)
    }

    /// The same for any id. A listener's new channel keeps the old file open.
    pub(crate) fn move_to(&mut self, channel: &EventChannel) -> Result<()> {
        let (old, new) = (&self.handle.file, &channel.file);
        old.check(MIGRATE.name)?;
        new.check(MIGRATE.name)?;
        if Arc::ptr_eq(old, new) {
            return Ok(());
        }
        if self.phase() == Phase::Listening {
            new.expect_children_of(old);
        }
        new.take_from(&*old.kernel, self.handle.number).map_err(|errno| self.error(MIGRATE, errno))?;
        self.handle.file = Arc::clone(new);
        Ok(())
    }
}

/// One more than the events that a single connection raises together.
const FEW: usize = 3;

/// A reusable buffer for [`EventChannel::fetch`], read by iterating.
///
/// Each event is matched to its id only as it is read, so after you drop an id, the rest of the
/// batch has nothing for it. Dropping the buffer rejects the connect requests left in it.
pub struct Events {
    slots: Box<[Exchange<GetEvent>; MAX_FETCH]>,
    read: usize,
    fetched: usize,
    /// Held while events are unread: the children of requests live on this descriptor.
    source: Option<Arc<ChannelFile>>,
}

impl Events {
    /// An empty buffer.
    pub fn new() -> Self {
        let slots = Box::new(std::array::from_fn(|_| Exchange::new(GetEvent { response: 0 })));
        Self { slots, read: 0, fetched: 0, source: None }
    }

    pub(crate) fn has_unread(&self) -> bool {
        self.source.is_some()
    }

    fn emptied_the_queue(&self) -> bool {
        self.fetched < MAX_FETCH
    }

    fn refill(&mut self, file: &Arc<ChannelFile>) -> Result<(), Errno> {
        debug_assert!(!self.has_unread());
        // The kernel spends time on every slot, even if no event fills it.
        let wanted = if self.fetched < FEW { FEW } else { MAX_FETCH };
        (self.read, self.fetched) = (0, 0);
        self.fetched = file.fetch(&mut self.slots[..wanted])?;
        if wanted == FEW && self.fetched == FEW {
            // The events in hand come first. A lasting failure shows at the next fetch.
            self.fetched += file.fetch(&mut self.slots[FEW..]).unwrap_or(0);
        }
        self.source = (self.fetched > 0).then(|| Arc::clone(file));
        Ok(())
    }
}

impl Iterator for Events {
    type Item = Event;

    #[inline]
    fn next(&mut self) -> Option<Event> {
        let file = self.source.as_ref()?;
        while self.read < self.fetched && !file.is_inherited() {
            let raw = &self.slots[self.read].reply;
            self.read += 1;
            if let Some(delivery) = Delivery::of(file, raw) {
                self.source.take_if(|_| self.read == self.fetched);
                return Some(Event::new(raw, delivery));
            }
        }
        self.source = None;
        None
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}

impl Default for Events {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("unread", &(self.fetched - self.read)).finish()
    }
}
