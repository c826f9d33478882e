//! Where the reactor takes an id's events.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use super::waiters::wake;
use crate::cm::{Event, EventChannel, EventKind};
use crate::sync::Mutex;
use crate::{Error, Result};

/// A listener, a connection or a pool. The reactor's thread makes these calls, so none may block.
pub trait Source: Send + Sync {
    fn on_event(&self, _event: Event) {}

    /// The time that it had [asked for](super::Registration::wake_by) has come.
    fn on_timer(&self) {}

    /// The descriptor that it had [watched](super::Registration::watch) is readable.
    fn on_readable(&self) {}

    /// The process's credentials have changed, so its ids must move to this channel. An error says that no event
    /// will come again.
    fn on_channel(&self, _channel: Result<&EventChannel, &Error>) {}

    /// The process is exiting. Tells whether nothing more needs to be delivered; it is asked until then.
    fn on_exit(&self) -> bool {
        true
    }
}

/// The context of every id in `net`. It queues events during a handshake, and forwards them afterwards.
#[derive(Debug)]
pub struct Route(Mutex<Target>);

#[derive(Debug)]
enum Target {
    Handshake { events: VecDeque<Event>, waker: Option<Waker> },
    Source(Weak<dyn Source>),
}

impl Route {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Target::Handshake { events: VecDeque::new(), waker: None })))
    }

    pub(super) fn dispatch(mut event: Event) {
        // A queued event that still held its route would keep both alive for good.
        let Some(route) = event.take_context::<Self>() else { return };
        let mut target = route.0.lock();
        match &mut *target {
            Target::Source(source) => {
                let source = source.upgrade();
                drop(target);
                if let Some(source) = source {
                    source.on_event(event);
                }
            }
            Target::Handshake { events, waker } => {
                events.reserve_exact(1);
                events.push_back(event);
                let waker = waker.take();
                drop(target);
                waker.into_iter().for_each(wake);
            }
        }
    }

    /// Waits for an event of this kind, or for one that means it will not come.
    pub async fn expect(&self, kind: EventKind) -> Result<Event> {
        let next = std::future::poll_fn(|cx| {
            let Target::Handshake { events, waker } = &mut *self.0.lock() else { return Poll::Pending };
            while let Some(event) = events.pop_front() {
                if !matches!(event.kind(), EventKind::AddressChanged | EventKind::Unknown) {
                    return Poll::Ready(event);
                }
            }
            *waker = Some(cx.waker().clone());
            Poll::Pending
        });
        next.await.require(kind)
    }

    /// Gives `source` the queued events and all later ones, in order.
    pub fn forward_to(&self, source: &Arc<impl Source + 'static>) {
        loop {
            let mut target = self.0.lock();
            let Target::Handshake { events, .. } = &mut *target else { return };
            let Some(event) = events.pop_front() else {
                *target = Target::Source(Arc::downgrade(source) as _);
                return;
            };
            drop(target);
            source.on_event(event);
        }
    }
}

#[cfg(test)]
mod tests {
    use testkit::{Fabric, PATIENCE, on_roce};

    use super::*;
    use crate::cm::PortSpace;

    on_roce!(an_unread_event_is_freed_with_its_route);

    fn an_unread_event_is_freed_with_its_route(fabric: Fabric) {
        let (channel, route) = (EventChannel::open().unwrap(), Route::new());
        let builder = channel.id_builder(PortSpace::Tcp).context(Arc::clone(&route) as _);
        let id = builder.resolve_addr(None, fabric.v4(7), PATIENCE).unwrap();
        Route::dispatch(channel.next_timeout(PATIENCE).unwrap());
        assert!(matches!(&*route.0.lock(), Target::Handshake { events, .. } if events.len() == 1));
        drop(id);
        assert_eq!(Arc::strong_count(&route), 1);
    }
}
