//! Batches of events.

use std::fmt;
use std::sync::Arc;

use super::Event;
use super::delivery::Delivery;
use super::link::Link;
use crate::ucma_abi::{Errno, Exchange, GetEvent, MAX_FETCH};

/// One more than the events that a single connection raises together.
const FEW: usize = 3;

/// A reusable buffer for [`EventChannel::fetch`](super::EventChannel::fetch), read by iterating.
///
/// Each event is matched to its id only as it is read, so after you drop an id, the rest of the
/// batch has nothing for it. Dropping the buffer rejects the connect requests left in it.
pub struct Events {
    slots: Box<[Exchange<GetEvent>; MAX_FETCH]>,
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
        self.fetched < MAX_FETCH
    }

    pub(super) fn refill(&mut self, link: &Arc<Link>) -> Result<(), Errno> {
        debug_assert!(!self.has_unread());
        // The kernel spends time on every slot, even if no event fills it.
        let wanted = if self.fetched < FEW { FEW } else { MAX_FETCH };
        (self.read, self.fetched) = (0, 0);
        self.fetched = link.fetch(&mut self.slots[..wanted])?;
        if wanted == FEW && self.fetched == FEW {
            // The events in hand come first. A lasting failure shows at the next fetch.
            self.fetched += link.fetch(&mut self.slots[FEW..]).unwrap_or(0);
        }
        self.source = (self.fetched > 0).then(|| Arc::clone(link));
        Ok(())
    }
}

impl Iterator for Events {
    type Item = Event;

    #[inline]
    fn next(&mut self) -> Option<Event> {
        let link = self.source.as_ref()?;
        while self.read < self.fetched && !link.is_inherited() {
            let raw = &self.slots[self.read].reply;
            self.read += 1;
            if let Some(delivery) = Delivery::of(link, raw) {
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
