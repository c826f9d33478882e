//! Where the event thread leaves an id's events.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use crate::cm::{Event, EventKind};
use crate::sync::Mutex;
use crate::{Error, Result};

/// Takes events on the event thread, and so must not block.
pub trait Handler: Send + Sync {
    fn handle(&self, event: Event);

    /// No event will come again.
    fn fail(&self, error: Error);
}

/// The context of every id in `net`. It queues events during a handshake, and forwards them afterwards.
#[derive(Debug, Default)]
pub struct Mailbox(Mutex<Contents>);

#[derive(Debug, Default)]
struct Contents {
    events: VecDeque<Event>,
    reader: Option<Waker>,
    handler: Option<Weak<dyn Handler>>,
}

impl Mailbox {
    pub(super) fn dispatch(mut event: Event) {
        // A queued event that still held its mailbox would keep both alive for good.
        let Some(mailbox) = event.take_context::<Self>() else { return };
        let mut contents = mailbox.0.lock();
        if let Some(handler) = contents.handler.as_ref().map(Weak::upgrade) {
            drop(contents);
            if let Some(handler) = handler {
                handler.handle(event);
            }
            return;
        }
        contents.events.reserve_exact(1);
        contents.events.push_back(event);
        let reader = contents.reader.take();
        drop(contents);
        if let Some(reader) = reader {
            super::wake(reader);
        }
    }

    /// Waits for an event of this kind, or for one that means it will not come.
    pub async fn expect(&self, kind: EventKind) -> Result<Event> {
        std::future::poll_fn(|cx| {
            let mut contents = self.0.lock();
            while let Some(event) = contents.events.pop_front() {
                if !matches!(event.kind(), EventKind::AddressChanged | EventKind::Unknown) {
                    return Poll::Ready(event);
                }
            }
            contents.reader = Some(cx.waker().clone());
            Poll::Pending
        })
        .await
        .require(kind)
    }

    /// Gives `handler` the queued events and all later ones. A later one may overtake a queued one.
    pub fn forward_to(&self, handler: &Arc<impl Handler + 'static>) {
        let fresh = Contents { handler: Some(Arc::downgrade(handler) as _), ..Contents::default() };
        let queued = std::mem::replace(&mut *self.0.lock(), fresh);
        queued.events.into_iter().for_each(|event| handler.handle(event));
    }
}

#[cfg(test)]
mod tests {
    use testkit::{Fabric, PATIENCE, on_roce};

    use super::*;
    use crate::cm::{EventChannel, PortSpace};

    on_roce!(an_unread_event_is_freed_with_its_mailbox);

    fn an_unread_event_is_freed_with_its_mailbox(fabric: Fabric) {
        let (channel, mailbox) = (EventChannel::open().unwrap(), Arc::new(Mailbox::default()));
        let builder = channel.id_builder(PortSpace::Tcp).context(Arc::clone(&mailbox) as _);
        let id = builder.resolve_addr(None, fabric.v4(7), PATIENCE).unwrap();
        Mailbox::dispatch(channel.next_timeout(PATIENCE).unwrap());
        assert_eq!(mailbox.0.lock().events.len(), 1);
        drop(id);
        assert_eq!(Arc::strong_count(&mailbox), 1);
    }
}
