//! The table through which events reach ids.
//!
//! The kernel echoes a cookie in every event. Ours is a [`Key`], never a pointer and never reused, so
//! an event for an id that is gone finds nothing and is discarded. That is why no event needs an
//! acknowledgement and no drop waits.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::device::DevicePort;
use super::queue_pair::{Ece, QpState, QpType};
use crate::Address;
use crate::process::ProcessLocal;
use crate::sync::Mutex;
use crate::ucma_abi::{Exchange, InitQpAttr};

/// The name of an id in its events. No two ids of a process ever have the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(super) u64);

impl Key {
    /// The key as a number, which is never 0.
    pub fn as_u64(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One table serves all channels, because an event can be fetched while its id migrates.
///
/// The lock covers one map operation: never a system call, a destructor or user code.
#[derive(Debug, Default)]
pub struct Table {
    /// The kernel raises no events for cookie 0, so the first key is 1.
    last_key: AtomicU64,
    records: Mutex<HashMap<Key, Arc<IdRecord>, BuildHasherDefault<KeyHasher>>>,
}

impl Table {
    pub(super) fn of_process() -> Arc<Self> {
        static TABLE: ProcessLocal<Arc<Table>> = ProcessLocal::new();
        Arc::clone(TABLE.get())
    }

    /// How many ids and multicast joins are listed.
    pub fn listed(&self) -> usize {
        self.records.lock().len()
    }

    /// Lists a new id under a new key.
    pub(super) fn list_new(&self, qp_type: QpType, is_child: bool, state: IdState) -> Arc<IdRecord> {
        let record = Arc::new(IdRecord { key: self.next_key(), qp_type, is_child, state: Mutex::new(state) });
        self.list(record.key, &record);
        record
    }

    pub(super) fn next_key(&self) -> Key {
        Key(self.last_key.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Must come before the command that can raise the first event for `key`.
    pub(super) fn list(&self, key: Key, record: &Arc<IdRecord>) {
        self.records.lock().insert(key, Arc::clone(record));
    }

    pub(super) fn unlist(&self, key: Key) {
        let record = self.records.lock().remove(&key);
        // Only now, unlocked: it may hold the last reference to the user's context.
        drop(record);
    }

    pub(crate) fn trim(&self) {
        let records = &mut self.records.lock();
        if records.is_empty() {
            records.shrink_to_fit();
        }
    }

    #[inline]
    pub(super) fn find(&self, key: Key) -> Option<Arc<IdRecord>> {
        self.records.lock().get(&key).cloned()
    }
}

/// Keys are ours and consecutive, so one multiplication spreads them well enough.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write_u64(&mut self, key: u64) {
        self.0 = (self.0 ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// A value of the user's that an id hands back with each of its events.
pub type Context = Arc<dyn Any + Send + Sync>;

/// What is known about an id, shared between its owner and whoever fetches its events.
///
/// It holds no kernel handle, so nothing that finds a record can issue a command on a dead id.
#[derive(Debug)]
pub(super) struct IdRecord {
    pub key: Key,
    pub qp_type: QpType,
    /// Whether the id came from a connect request.
    pub is_child: bool,
    pub state: Mutex<IdState>,
}

#[derive(Debug, Default)]
pub(super) struct IdState {
    pub context: Option<Context>,
    pub phase: Phase,
    pub endpoints: Endpoints,
    /// Whether `endpoints` is the kernel's final word, rather than what the caller asked for.
    pub has_final_endpoints: bool,
    pub initial: Option<InitAttributes>,
    /// A request's transitions, from its first query until it is accepted.
    pub transitions: Option<Box<Transitions>>,
    pub prepared: Option<PreparedQp>,
    pub peer_ece: Option<Ece>,
    /// From a client's parameters, for when it establishes.
    pub rnr_timer: Option<u8>,
    /// Kept for a listener and its requests, whose path has the client's value.
    pub type_of_service: Option<u8>,
    pub has_response: bool,
    pub is_ip_over_ib: bool,
    pub groups: Groups,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Endpoints {
    pub local: Option<Address>,
    pub peer: Option<Address>,
    pub device: Option<DevicePort>,
}

/// Few ids have any, so the others pay for one word only.
#[derive(Debug, Default)]
#[expect(clippy::box_collection, reason = "a third of the size of a `Vec`")]
pub(super) struct Groups(Option<Box<Vec<Group>>>);

impl Groups {
    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.0.iter().flat_map(|groups| groups.iter())
    }

    pub fn edit(&mut self) -> &mut Vec<Group> {
        self.0.get_or_insert_default()
    }
}

/// A multicast join. Its key is listed in the table, and leads to the record of its id.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    pub key: Key,
    pub address: Address,
    /// `None` while the join command runs.
    pub handle: Option<u32>,
}

/// How far an id has come, as far as its commands and fetched events tell.
///
/// The kernel is the judge of what an id may do. This explains its bare EINVAL, and guards the few
/// calls that would do harm in the wrong state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    #[default]
    Fresh,
    Bound,
    ResolvingAddress,
    AddressResolved,
    Listening,
    ResolvingRoute,
    RouteResolved,
    Requested,
    Connecting,
    Responded,
    Connected,
    Ended,
    Removed,
}

impl Phase {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Fresh => "is neither bound nor resolved",
            Self::Bound => "is bound",
            Self::ResolvingAddress => "is resolving an address",
            Self::AddressResolved => "has resolved an address",
            Self::Listening => "is listening",
            Self::ResolvingRoute => "is resolving a route",
            Self::RouteResolved => "has resolved a route",
            Self::Requested => "is an unanswered connect request",
            Self::Connecting => "is connecting",
            Self::Responded => "has the server's response",
            Self::Connected => "is connected",
            Self::Ended => "has failed or been disconnected",
            Self::Removed => "has lost its device",
        }
    }
}

impl IdState {
    /// Never goes back: another thread may fetch a command's event before the command returns.
    pub fn advance(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
    }

    /// Returns the phase to go back to if the kernel refuses.
    pub fn start_resolving(&mut self, peer: Address) -> Phase {
        let earlier = self.phase;
        if earlier <= Phase::Bound {
            (self.endpoints.peer, self.phase) = (Some(peer), Phase::ResolvingAddress);
        }
        earlier
    }

    pub fn stop_resolving(&mut self, back_to: Phase) {
        if self.phase == Phase::ResolvingAddress {
            self.phase = back_to;
        }
    }
}

/// The move to INIT before there is a handshake. It never changes, so it is kept, in few bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct InitAttributes {
    /// All attributes of that state have bits in the first byte.
    pub mask: u8,
    pub qkey: u32,
    pub pkey_index: u16,
    pub port_num: u8,
}

/// The queue pair that [`Identifier::prepare`] moved, and what it gave it.
#[derive(Clone, Copy, Debug)]
pub(super) struct PreparedQp {
    pub number: u32,
    pub access_flags: u32,
    pub pkey_index: u16,
    pub port_num: u8,
}

/// All three moves of a connected queue pair, as the queries that the kernel answers in place.
#[derive(Debug)]
pub(super) struct Transitions {
    pub init: Exchange<InitQpAttr>,
    pub receive: Exchange<InitQpAttr>,
    pub send: Exchange<InitQpAttr>,
}

impl Transitions {
    #[inline(always)]
    pub fn unanswered(id: u32) -> Self {
        Self {
            init: attribute_query(id, QpState::Init),
            receive: attribute_query(id, QpState::ReadyToReceive),
            send: attribute_query(id, QpState::ReadyToSend),
        }
    }

    /// The same, built where it is kept.
    pub fn boxed(id: u32) -> Box<Self> {
        Box::write(Box::new_uninit(), Self::unanswered(id))
    }
}

#[inline]
pub(super) fn attribute_query(id: u32, state: QpState) -> Exchange<InitQpAttr> {
    Exchange::new(InitQpAttr { response: 0, id, qp_state: state.as_raw() })
}
