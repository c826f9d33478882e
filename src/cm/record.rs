//! What is known about an id, shared between its owner and whoever fetches its events.

use std::any::Any;
use std::sync::Arc;

use super::transitions::{Initial, Plan, Prepared};
use super::{DevicePort, Ece, EventKind, Key, QpType};
use crate::Address;
use crate::sync::Mutex;

/// A value of the user's that an id hands back with each of its events.
pub type Context = Arc<dyn Any + Send + Sync>;

/// It holds no kernel handle, so nothing that finds a record can issue a command on a dead id.
#[derive(Debug)]
pub(super) struct Record {
    pub key: Key,
    pub qp_type: QpType,
    /// Whether the id came from a connect request.
    pub is_child: bool,
    pub state: Mutex<State>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub context: Option<Context>,
    pub phase: Phase,
    pub names: Names,
    /// Whether `names` is the kernel's final word, rather than what the caller asked for.
    pub names_are_settled: bool,
    pub initial: Option<Initial>,
    /// A request's transitions, from its first query until it is accepted.
    pub plan: Option<Box<Plan>>,
    pub prepared: Option<Prepared>,
    pub peer_ece: Option<Ece>,
    /// From a client's parameters, for when it establishes.
    pub rnr_timer: Option<u8>,
    pub has_response: bool,
    pub is_ip_over_ib: bool,
    pub groups: Groups,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Names {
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

impl State {
    /// Never goes back: another thread may fetch a command's event before the command returns.
    pub fn advance(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
    }

    /// Returns the phase to go back to if the kernel refuses.
    pub fn start_resolving(&mut self, peer: Address) -> Phase {
        let earlier = self.phase;
        if earlier <= Phase::Bound {
            (self.names.peer, self.phase) = (Some(peer), Phase::ResolvingAddress);
        }
        earlier
    }

    pub fn stop_resolving(&mut self, back_to: Phase) {
        if self.phase == Phase::ResolvingAddress {
            self.phase = back_to;
        }
    }

    pub fn observe(&mut self, kind: EventKind) {
        use EventKind::*;
        match kind {
            AddressResolved => self.advance(Phase::AddressResolved),
            RouteResolved => self.advance(Phase::RouteResolved),
            ConnectResponse => {
                self.has_response = true;
                self.advance(Phase::Responded);
            }
            Established => self.advance(Phase::Connected),
            ConnectError | Rejected | Disconnected => self.advance(Phase::Ended),
            DeviceRemoved => self.advance(Phase::Removed),
            // A change of neighbour raises it too, and the handshake may still succeed.
            Unreachable => {}
            AddressError => self.stop_resolving(Phase::Bound),
            RouteError if self.phase == Phase::ResolvingRoute => self.phase = Phase::AddressResolved,
            _ => {}
        }
    }
}
