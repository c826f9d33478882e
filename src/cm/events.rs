//! Batches of events.

use std::fmt;
use std::sync::Arc;

use super::Event;
use super::link::Link;
use crate::ucma_abi::{Errno, Exchange, GetEvent, MAX_BATCH};

const FEW: usize = 4;

/// A reusable buffer for [`EventChannel::fetch`](super::EventChannel::fetch), read by iterating.
///
/// Each event is matched to its id only as it is read, so after you drop an id, the rest of the
/// batch has nothing for it. Dropping the buffer rejects the connect requests left in it.
pub struct Events {
    slots: Box<[Exchange<GetEvent>; MAX_BATCH]>,
    read: usize,
    fetched: usize,
    /// Held while events are unread: the children of requests live on this descriptor.
    source: Option<Arc<Link>>,
}

impl Events {
    /// An empty buffer.
    pub fn new() -> Self {
        let slots = Box::new(std::array::from_fn(|_| Exchange::new(GetEvent { response: 0 })));
        Self { slots, read: 0, fetched: 0, source: None }
    }

    pub(super) fn has_unread(&self) -> bool {
        self.source.is_some()
    }

    pub(super) fn emptied_the_queue(&self) -> bool {
        self.fetched < MAX_BATCH
    }

    pub(super) fn refill(&mut self, link: &Arc<Link>) -> Result<(), Errno> {
        debug_assert!(!self.has_unread());
        let was_quiet = self.fetched < FEW;
        (self.read, self.fetched) = (0, 0);
        if !was_quiet {
            return self.append::<MAX_BATCH>(link);
        }
        // Every slot costs time, here and in the kernel, even if no event fills it.
        self.append::<FEW>(link)?;
        if self.fetched == FEW {
            // The events in hand come first. A lasting failure shows at the next fetch.
            let _ = self.append::<{ MAX_BATCH - FEW }>(link);
        }
        Ok(())
    }

    fn append<const COUNT: usize>(&mut self, link: &Arc<Link>) -> Result<(), Errno> {
        let slots = self.slots[self.fetched..].first_chunk_mut::<COUNT>().expect("the caller left room");
        match link.batch(&mut slots.each_mut().map(Exchange::call)) {
            Ok(count) => (self.fetched, self.source) = (self.fetched + count, Some(Arc::clone(link))),
            Err(libc::EAGAIN) => {}
            Err(errno) => return Err(errno),
        }
        Ok(())
    }
}

impl Iterator for Events {
    type Item = Event;

    #[inline]
    fn next(&mut self) -> Option<Event> {
        let link = self.source.as_ref()?;
        while self.read < self.fetched && !link.is_inherited() {
            self.read += 1;
            let event = Event::deliver(link, &self.slots[self.read - 1].reply);
            if event.is_some() {
                self.source.take_if(|_| self.read == self.fetched);
                return event;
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
