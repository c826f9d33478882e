//! Keeping deregistrations out of a critical section.
//!
//! The last handle of some memory can go anywhere, as when work that nobody waits for completes. Deregistering is
//! slow, and then runs the destructor of the memory's owner, which may call the library.

use std::cell::{Cell, RefCell};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Off,
    On,
    HasPostponed,
}

thread_local! {
    static STAGE: Cell<Stage> = const { Cell::new(Stage::Off) };
    static POSTPONED: RefCell<Vec<Box<dyn Send>>> = const { RefCell::new(Vec::new()) };
}

/// Memory that is deregistered when this is dropped.
pub struct Postponed(#[expect(dead_code, reason = "only kept alive")] Vec<Box<dyn Send>>);

/// From now until [`end`], this thread keeps the registrations that it drops. Such sections do not nest.
#[inline]
pub fn begin() {
    STAGE.set(Stage::On);
}

#[inline]
pub fn end() -> Option<Postponed> {
    #[cold]
    fn take() -> Option<Postponed> {
        POSTPONED.try_with(RefCell::take).ok().map(Postponed)
    }
    if STAGE.replace(Stage::Off) == Stage::HasPostponed { take() } else { None }
}

/// Runs `action` once all that this thread has dropped so far is deregistered.
pub fn after_deregistering(action: impl FnOnce() + Send + 'static) {
    struct OnDrop<F: FnOnce()>(Option<F>);

    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|action| action());
        }
    }
    if is_active() { postpone(Box::new(OnDrop(Some(action)))) } else { action() }
}

/// A thread that is ending has nowhere to keep them.
pub(super) fn is_active() -> bool {
    STAGE.get() != Stage::Off && POSTPONED.try_with(|_| ()).is_ok()
}

pub(super) fn postpone(registration: Box<dyn Send>) {
    STAGE.set(Stage::HasPostponed);
    POSTPONED.with_borrow_mut(|postponed| postponed.push(registration));
}
