//! What the program owns, and what must therefore be true of the kernel, the table and each event.

use std::collections::VecDeque;
use std::sync::Arc;

use ucma::cm::{Event, EventChannel, EventKind, Events, Identifier, Key, Request};
use ucma::internal::Table;

use crate::{Fetched, Model, Serial};

/// How far a run got, so that a test can tell that its inputs reach the states that matter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    /// Connections that were established.
    pub established: usize,
    /// Events that were fetched for an id or a join that then went.
    pub stale: usize,
    /// The connect requests among those.
    pub orphans: usize,
}

/// An id's context.
struct Tag {
    serial: Serial,
    table: Arc<Table>,
}

impl Drop for Tag {
    /// A user's destructor may call the library, so it must not run under the library's lock.
    fn drop(&mut self) {
        self.table.listed();
    }
}

pub(super) struct Owned {
    pub id: Identifier,
    pub serial: Serial,
}

/// A batch, and what the kernel put in it that has not been read.
#[derive(Default)]
pub(super) struct Batch {
    pub events: Events,
    pub unread: VecDeque<Fetched>,
}

pub(super) struct Ledger {
    pub model: Arc<Model>,
    pub channels: Vec<EventChannel>,
    pub ids: Vec<Owned>,
    pub requests: Vec<Request>,
    pub held: Vec<Event>,
    pub batch: Batch,
    reach: Reach,
    keys: Vec<Key>,
}

impl Ledger {
    pub fn new(model: Arc<Model>) -> Self {
        let (channels, batch, reach) = (vec![model.channel()], Batch::default(), Reach::default());
        Self { model, channels, ids: vec![], requests: vec![], held: vec![], batch, reach, keys: vec![] }
    }

    pub fn own(&mut self, id: Identifier) {
        assert!(!self.keys.contains(&id.key()), "key {} was given out twice", id.key());
        self.keys.push(id.key());
        self.ids.push(Owned { serial: self.model.serial(&id), id });
        self.tag(self.ids.len() - 1);
    }

    /// Gives an id a new context.
    pub fn tag(&self, at: usize) {
        let Owned { id, serial } = &self.ids[at];
        id.set_context(Arc::new(Tag { serial: *serial, table: Arc::clone(self.model.table()) }));
    }

    pub fn drop_id(&self, Owned { id, serial }: Owned) {
        drop(id);
        assert!(!self.model.is_alive(serial), "a dropped id is still in the kernel");
    }

    /// The library must yield the first of `fetched` whose id and join are alive, and to that id.
    /// Returns the id's place.
    pub fn check_event(&mut self, fetched: &mut VecDeque<Fetched>, event: Option<&Event>) -> Option<usize> {
        let is_wanted = |next: &Fetched| self.model.is_alive(next.join.unwrap_or(next.id));
        while let Some(stale) = fetched.front().copied().filter(|next| !is_wanted(next)) {
            fetched.pop_front();
            self.reach.stale += 1;
            self.reach.orphans += usize::from(stale.is_request);
        }
        let expected = fetched.pop_front();
        assert_eq!(event.map(Serial::of), expected.map(|next| next.event), "lost or stale event: {event:?}");
        let (event, expected) = event.zip(expected)?;
        let at = self.ids.iter().position(|owned| owned.serial == expected.id).expect("an owner");
        assert_eq!(event.key(), self.ids[at].id.key(), "{event:?} reached the wrong id");
        assert_eq!(
            event.context::<Tag>().map(|tag| tag.serial),
            Some(expected.id),
            "the context of {event:?}"
        );
        self.reach.established += usize::from(event.kind() == EventKind::Established);
        Some(at)
    }

    /// The kernel and the table hold what the program owns, no more and no less.
    pub fn check_balance(&self) {
        let census = self.model.census();
        let held = self.held.iter().filter(|event| event.kind() == EventKind::ConnectRequest).count();
        let owned = self.ids.len() + self.requests.len() + held;
        let unread = self.batch.unread.iter().filter(|fetched| fetched.is_request).count();
        assert_eq!(census.ids, owned + unread, "ids in the kernel");
        assert_eq!(self.model.table().listed(), owned + census.joins, "keys in the table");
    }

    /// Drops everything, channels first.
    pub fn close(self) -> Reach {
        let (model, reach) = (Arc::clone(&self.model), self.reach);
        drop(self);
        model.assert_empty();
        assert_eq!(Arc::strong_count(model.table()), 1, "a context was never dropped");
        reach
    }
}
