//! A connection's id and queues, whatever is spoken over them: its state, waits and end.

mod close;
mod events;
mod soft_iwarp;
mod state;
mod traffic;
mod wait;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard, Weak};

pub use close::{LAST_ACKNOWLEDGEMENTS, Owner};
pub use state::{Endpoint, State};
pub use traffic::{Facts, Traffic};
#[cfg(feature = "tokio")]
pub use wait::Spin;
pub use wait::Wait;

use super::Config;
use super::runtime::{Driver, Mailbox, Runtime, Waiters};
use crate::sync::Mutex;
use crate::verbs::ProtectionDomain;
use crate::{Error, Result};

pub struct Link<T> {
    state: Mutex<State<T>>,
    waiters: Arc<Waiters>,
    this: Weak<Self>,
    driver: Driver,
    pub runtime: Runtime,
    pub config: Arc<Config>,
    pub facts: Facts,
    pub pd: ProtectionDomain,
}

impl<T: Traffic> Link<T> {
    /// Takes over from the handshake, which for a server still awaits the client's confirmation.
    pub fn adopt(parts: Parts<T>, facts: Facts, is_established: bool) -> Owner<T> {
        let Parts { endpoint, traffic, mailbox, driver, runtime, config } = parts;
        let pd = endpoint.queues.qp.protection_domain().clone();
        let state = Mutex::new(State::new(traffic, endpoint, &config, is_established));
        let waiters = Arc::default();
        let link = Arc::new_cyclic(|this| Self {
            state,
            waiters,
            this: this.clone(),
            driver,
            runtime,
            config,
            facts,
            pd,
        });
        let mut state = link.lock();
        if is_established {
            state.establish();
        }
        link.set_timer(&mut state);
        drop(state);
        mailbox.forward_to(&link);
        Owner(link)
    }

    /// The state, unless this came through a fork.
    pub fn enter(&self, operation: &'static str) -> Result<Locked<'_, T>> {
        if self.driver.is_inherited() { Err(Error::inherited(operation)) } else { Ok(self.lock()) }
    }

    fn lock(&self) -> Locked<'_, T> {
        Locked { guard: Some(self.state.lock()), waiters: &self.waiters }
    }

    pub fn addressed(&self, error: Error) -> Error {
        error.with_local(self.facts.local).with_peer(self.facts.peer)
    }
}

/// What a handshake hands to [`Link::adopt`].
pub struct Parts<T> {
    pub endpoint: Endpoint,
    pub traffic: T,
    pub mailbox: Arc<Mailbox>,
    pub driver: Driver,
    pub runtime: Runtime,
    pub config: Arc<Config>,
}

/// The locked state. If that has changed, waiters are woken once it is unlocked.
pub struct Locked<'a, T> {
    /// `None` only in `drop`.
    guard: Option<MutexGuard<'a, State<T>>>,
    waiters: &'a Waiters,
}

impl<T> Deref for Locked<'_, T> {
    type Target = State<T>;

    fn deref(&self) -> &State<T> {
        self.guard.as_ref().expect("held until drop")
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut State<T> {
        self.guard.as_mut().expect("held until drop")
    }
}

impl<T> Drop for Locked<'_, T> {
    fn drop(&mut self) {
        let has_changed = std::mem::take(&mut self.has_changed);
        self.guard = None;
        if has_changed {
            self.waiters.wake_all();
        }
    }
}
