//! Where channels come from: the kernel or, for the fuzzer, a model of it.

use std::cell::RefCell;
use std::rc::Rc;

use ucma::cm::EventChannel;
use ucma::internal::{self, abi::Mode};

use crate::entry::Result;

type Opener = Rc<dyn Fn() -> EventChannel>;

thread_local! {
    static STAND_IN: RefCell<Option<Opener>> = const { RefCell::new(None) };
}

/// Makes `open` the source of this thread's channels. Returns `false` without debug assertions, as in
/// the shipped library, where it has no effect.
pub fn stand_in_for_the_kernel(open: Option<Opener>) -> bool {
    STAND_IN.set(open);
    cfg!(debug_assertions)
}

pub fn open_channel() -> Result<EventChannel> {
    if cfg!(debug_assertions)
        && let Some(open) = STAND_IN.with_borrow(Clone::clone)
    {
        return Ok(open());
    }
    Ok(internal::open_channel(Mode::Blocking)?)
}
