//! Event channels.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::delivery::Delivery;
use super::link::{Link, command_error};
use super::table::Table;
use super::{Event, Events, Identifier, IdentifierBuilder, PortSpace};
use crate::deadline::Deadline;
use crate::ucma_abi::{Device, Exchange, GetEvent, Kernel, MAX_FETCH, Mode};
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
    pub(super) link: Arc<Link>,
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

    pub(super) fn open_as(mode: Mode) -> Result<Self> {
        Ok(Self::on(Arc::new(Device::open(mode)?), Table::of_process()))
    }

    pub(super) fn on(kernel: Arc<dyn Kernel>, table: Arc<Table>) -> Self {
        Self { link: Link::new(kernel, table), is_shut_down: AtomicBool::new(false) }
    }

    /// Creates an id, in the calling thread's network namespace.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id(&self, space: PortSpace) -> Result<Identifier> {
        self.id_builder(space).create()
    }

    /// Starts an id that has a context or a queue pair type of its own, or that resolves an address
    /// as it is created.
    pub fn id_builder(&self, space: PortSpace) -> IdentifierBuilder<'_> {
        IdentifierBuilder::new(&self.link, space)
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
            match self.link.call(fetch.call()) {
                Ok(()) => {}
                Err(libc::EAGAIN) => return Ok(None),
                Err(errno) => return Err(command_error(FETCH, errno)),
            }
            if let Some(delivery) = Delivery::of(&self.link, &fetch.reply) {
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
            events.refill(&self.link).map_err(|errno| command_error(FETCH, errno))?;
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
        if !self.link.is_inherited() {
            self.is_shut_down.store(true, Ordering::Release);
            self.link.kernel.wake();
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
        if self.link.is_inherited() {
            return others;
        }
        ids.iter().for_each(Identifier::unlist);
        for (done, id) in ids.into_iter().enumerate() {
            while done % MAX_FETCH == 0 && batch.refill(&self.link).is_ok() {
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
        self.link.check(FETCH)?;
        if self.is_shut_down.load(Ordering::Acquire) {
            return Err(Error::new(ErrorKind::Shutdown, FETCH, "the channel was shut down"));
        }
        Ok(())
    }

    fn wait(&self, deadline: Deadline) -> Result<()> {
        self.link.kernel.wait(deadline.remaining()).map_err(|errno| Error::os(FETCH, errno))
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.kernel.as_fd()
    }
}

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
