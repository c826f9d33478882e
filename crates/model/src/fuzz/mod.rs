//! Drivers that turn bytes into work for the library, and panic if it misbehaves. The targets in
//! `fuzz/` call them, and so do seeded tests.

mod calls;
mod input;
mod ledger;
mod replies;

pub use calls::calls;
pub use input::Input;
pub use ledger::Reach;
pub use replies::decode;
