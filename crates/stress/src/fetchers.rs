//! Threads that fetch from shared channels, and check each event against its id.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::thread::Scope;

use testkit::Rng;
use ucma::cm::{Event, EventChannel, EventKind, Events, Identifier, Key};
use ucma::{ErrorKind, Result};

use crate::tally::Tally;

/// Orders the start of each fetch and the end of each drop.
static CLOCK: AtomicU64 = AtomicU64::new(0);

fn now() -> u64 {
    CLOCK.fetch_add(1, Ordering::SeqCst)
}

/// An id's context.
#[derive(Debug)]
struct Tag {
    key: Key,
    dropped_at: AtomicU64,
    /// One bit for each kind of event that has come.
    kinds: AtomicU32,
    is_listener: AtomicBool,
    inbox: Sender<Event>,
}

/// Watches over one id. Drop it after that id.
#[derive(Debug)]
pub struct Watch(Arc<Tag>);

impl Watch {
    /// Sends the events of `id` to `inbox`.
    pub fn new(id: &Identifier, inbox: &Sender<Event>) -> Self {
        let tag = Arc::new(Tag {
            key: id.key(),
            dropped_at: u64::MAX.into(),
            kinds: 0.into(),
            is_listener: false.into(),
            inbox: inbox.clone(),
        });
        id.set_context(tag.clone());
        Self(tag)
    }

    pub fn expect_requests(&self) {
        self.0.is_listener.store(true, Ordering::SeqCst);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.dropped_at.store(now(), Ordering::SeqCst);
    }
}

fn forward(event: Event, asked_at: u64) {
    let tag = event
        .shared_context::<Tag>()
        .unwrap_or_else(|| panic!("{event:?} came before its id's first command"));
    assert_eq!(event.key(), tag.key, "{event:?} has another id's context");
    assert!(asked_at < tag.dropped_at.load(Ordering::SeqCst), "{event:?} came after its id was dropped");
    if event.kind() == EventKind::ConnectRequest {
        assert!(tag.is_listener.load(Ordering::SeqCst), "{event:?} reached an id that does not listen");
    } else {
        let bit = 1 << event.raw_kind();
        assert_eq!(tag.kinds.fetch_or(bit, Ordering::SeqCst) & bit, 0, "{event:?} came twice");
    }
    // If nobody waits for it any more, it is dropped here, against its id's drop.
    let _ = tag.inbox.send(event);
}

#[derive(Debug)]
pub struct Channels([EventChannel; 2]);

impl Channels {
    pub fn open() -> Self {
        Self([(); 2].map(|()| EventChannel::open().unwrap()))
    }

    pub fn any(&self, rng: &mut Rng) -> &EventChannel {
        &self.0[rng.usize(..self.0.len())]
    }

    /// Two threads on each channel: one fetches singly, and one in batches.
    pub fn spawn_fetchers<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, tally: &'scope Tally) {
        for channel in &self.0 {
            scope.spawn(|| until_shutdown(|| fetch_one(channel)));
            scope.spawn(|| {
                let mut batch = Events::new();
                until_shutdown(|| fetch_batch(channel, &mut batch, tally));
            });
        }
    }

    /// The kernel wakes no fetcher for events that migrate, so whoever moved them fetches.
    pub fn drain(channel: &EventChannel) {
        let mut asked_at = now();
        while let Some(event) = channel.try_next().unwrap() {
            forward(event, asked_at);
            asked_at = now();
        }
    }

    pub fn shutdown(&self) {
        self.0.iter().for_each(EventChannel::shutdown);
    }
}

fn until_shutdown(mut fetch: impl FnMut() -> Result<()>) {
    let error = std::iter::repeat_with(&mut fetch).find_map(Result::err).expect("it repeats without end");
    assert_eq!(error.kind(), ErrorKind::Shutdown, "{error}");
}

fn fetch_one(channel: &EventChannel) -> Result<()> {
    let asked_at = now();
    channel.next().map(|event| forward(event, asked_at))
}

fn fetch_batch(channel: &EventChannel, batch: &mut Events, tally: &Tally) -> Result<()> {
    channel.fetch(batch, None)?;
    // Widens the gap between the kernel's handing an event out and its finding its id.
    std::thread::yield_now();
    let (mut asked_at, mut is_all_stale) = (now(), true);
    for event in batch {
        forward(event, asked_at);
        (asked_at, is_all_stale) = (now(), false);
    }
    if is_all_stale {
        tally.add("batches whose ids were all dropped between the fetch and the read");
    }
    Ok(())
}
