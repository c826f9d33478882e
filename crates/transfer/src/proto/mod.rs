//! A session's protocol and its scheduler, as a state machine with no I/O, lock or clock.
//!
//! The receiver of a transfer, its *sink*, pulls the bytes with RDMA reads, so it alone decides when they stop
//! landing. The *source* only says where they are. `docs/protocol.md` has the wire format.

mod channel;
pub mod greeting;
#[cfg(any(test, fuzzing))]
pub mod hostile;
mod layout;
mod plan;
mod rail;
mod rails;
mod session;
mod sides;
mod transfers;
mod window;
mod wire;

pub use layout::{Layout, MAX_MEMORIES};
pub use plan::{Pair, Port};
pub use rail::{CREDITS, LinkFacts, READS_IN_A_SLICE, RailState, RailStats, Room};
pub use session::{Event, Role, Session, Timeouts};
pub use sides::Read;
pub use transfers::{Announcement, Outcome, session_closed};
pub use wire::{Direction, FRAME_LEN, MAX_TAG_LEN, Verdict};
