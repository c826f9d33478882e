//! Getting a connection safely through two races in Soft-iWARP's handshake.
//!
//! - A client fails its handshake if data follows the server's reply too closely. So a server sends nothing
//!   until it has heard from the client, or a moment has passed.
//! - A server replies before it takes over its socket, and overlooks data that arrives in between until more
//!   follows. So a client that has spoken and heard nothing follows up with a few empty writes.

use std::time::Duration;

use crate::verbs::provider::NOWHERE;
use crate::verbs::{Completion, Opcode, QueuePair, Work};

const SERVER_PAUSE: Duration = Duration::from_millis(100);
const FOLLOW_UPS: &[Duration] =
    &[Duration::from_millis(100), Duration::from_millis(400), Duration::from_secs(2)];
const FOLLOW_UP: u64 = u64::MAX - 3;

/// What is still to be done about them.
pub enum Precaution {
    None,
    ServerPause,
    FollowUps { delays: &'static [Duration], has_spoken: bool },
}

impl Precaution {
    pub fn new(qp: &QueuePair, is_client: bool) -> Self {
        match (qp.device().capabilities().has_handshake_races, is_client) {
            (false, _) => Self::None,
            (true, false) => Self::ServerPause,
            (true, true) => Self::FollowUps { delays: FOLLOW_UPS, has_spoken: false },
        }
    }

    /// When [`act`](Self::act) is due.
    pub fn delay(&self) -> Option<Duration> {
        match self {
            Self::None => None,
            Self::ServerPause => Some(SERVER_PAUSE),
            Self::FollowUps { delays, .. } => delays.first().copied(),
        }
    }

    /// Looks at every completion, and tells whether it is a follow-up's and so nobody else's.
    pub fn observe(&mut self, completion: &Completion) -> bool {
        match (&mut *self, completion.opcode()) {
            (Self::FollowUps { has_spoken, .. }, Opcode::Send | Opcode::Write) => *has_spoken = true,
            _ => *self = Self::None,
        }
        completion.token() == FOLLOW_UP
    }

    pub fn act(&mut self, qp: &QueuePair, has_work_in_flight: bool) {
        match self {
            Self::FollowUps { delays: delays @ [_, ..], has_spoken } if *has_spoken || has_work_in_flight => {
                *delays = &delays[1..];
                // A full queue has more data coming anyway.
                let _ = qp.post(Work::write((), NOWHERE).token(FOLLOW_UP));
            }
            _ => *self = Self::None,
        }
    }
}
