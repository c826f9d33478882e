//! Drivers that turn bytes into work for the library, and panic if it misbehaves. The targets in
//! `fuzz/` call them, and so do seeded tests.
//!
//! | Target | Input | Fails on |
//! |---|---|---|
//! | `calls` | API calls against the model, with failing commands, stray events and device removal | A lost, repeated, stale or misdelivered event; any difference between what the program owns and what the kernel and the table hold |
//! | `decode` | Replies of the kernel; addresses as text and as bytes | A panic, an unescaped byte in a message, a key left in the table, an address that changes on a round trip |
//! | `c_calls` | Calls of `librdmacm.so.1` against the model, with failing commands | An event that names a destroyed id, a failure with no errno, a command on a stale handle, a leak |
//! | `messages` | Two ends of the message protocol in any order, and what a peer sends | A lost or changed message, an overrun, a stall, a panic |
//! | `stream` | What an rsocket peer sends | A panic, or a broken invariant of the protocol |

mod calls;
mod input;
mod ledger;
mod replies;

pub use calls::calls;
pub use input::Input;
pub use ledger::Reach;
pub use replies::decode;
