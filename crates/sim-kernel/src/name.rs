//! Names that are never reused.

use ucma::cm::Event;
use ucma::internal::raw_event;

/// Names one kernel object or event for good, unlike a handle, and without trusting the library's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial(pub u32);

impl Serial {
    /// The serial of an event that the model raised.
    pub fn of(event: &Event) -> Self {
        Self(raw_event(event).reserved)
    }
}

/// Names an id for good. Its handle alone would be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    pub(crate) handle: u32,
    pub(crate) serial: Serial,
}
