//! Closing a connection, by a call or by a drop.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::shared::{Conn, Parts};
use super::state::State;
use super::traffic::Traffic;
use super::wait::Wait;
use crate::net::proto::lifecycle::{self, End};
use crate::net::reactor::{Interest, Runtime, block_on};
use crate::{Error, Result};

const CLOSE: &str = "close the connection";

/// How long a drop waits for a goodbye that follows no data. It then frees everything itself, which is cheapest.
const BRIEF: Duration = Duration::from_millis(10);

/// Closes the connection when dropped. Operations in flight may keep its state alive for longer.
pub struct Owner<T: Traffic> {
    conn: Arc<Conn<T>>,
    /// Whether a close has returned.
    is_closed: AtomicBool,
}

impl<T: Traffic> Owner<T> {
    pub fn new(parts: Parts<T>) -> Self {
        Self { conn: Conn::new(parts), is_closed: AtomicBool::new(false) }
    }

    /// Delivers what was sent, disconnects and releases. Only the first call to return reports a failure.
    pub async fn close(&self) -> Result<()> {
        let wait = closing(None);
        let mut endpoint = self.enter(CLOSE).map(|mut state| {
            state.close(self.config.close_timeout, true);
            state.take_endpoint()
        })?;

        let is_released = |state: &mut State<T>| state.phase() == lifecycle::State::Released;
        if endpoint.is_none() {
            let is_spent =
                |state: &mut State<T>| state.take_endpoint().map(Some).or(is_released(state).then_some(None));
            endpoint = self.until(wait, is_spent).await?;
        }
        if let Some(endpoint) = endpoint {
            self.release(endpoint, &self.reactor.executor(self.runtime));
        }
        let failure = self.until(wait, |state| is_released(state).then(|| self.failure(state))).await?;
        let is_first = !self.is_closed.swap(true, Ordering::Relaxed);
        failure.filter(|_| is_first).map_or(Ok(()), |error| Err(self.report(error)))
    }

    fn failure(&self, state: &mut State<T>) -> Option<Error> {
        match state.end() {
            Some(End::GaveUp) => state.breakage(CLOSE, &self.config),
            _ => state.delivery_error(CLOSE),
        }
    }
}

/// The lifecycle has a deadline of its own.
fn closing(timeout: Option<Duration>) -> Wait {
    Wait { operation: CLOSE, interest: Interest::CLOSE, timeout, may_block: true }
}

impl<T: Traffic> Deref for Owner<T> {
    type Target = Arc<Conn<T>>;

    #[inline]
    fn deref(&self) -> &Arc<Conn<T>> {
        &self.conn
    }
}

impl<T: Traffic> Drop for Owner<T> {
    fn drop(&mut self) {
        let Ok(mut state) = self.conn.enter(CLOSE) else {
            // In a forked child, nothing in it may be touched.
            return std::mem::forget(Arc::clone(&self.conn));
        };
        if state.id().is_none() {
            return;
        }
        state.is_abandoned = std::thread::panicking();
        state.drain();
        // A thread waits for what it has just sent, because it may end the process in a way that runs no handlers.
        let is_sending = state.is_sending();
        // A pool needs the peer's answer. On iWARP, destroying the id any earlier could reset the connection.
        let awaits_answer =
            self.config.pool.is_some() || self.pd.device().capabilities().loses_unsent_data_at_close;
        state.close(self.config.close_timeout, awaits_answer);

        let mut endpoint = state.take_endpoint();
        if endpoint.is_none() && self.runtime == Runtime::Blocking && !state.has_ended() {
            drop(state);
            let has_ended = |state: &mut State<T>| state.has_ended().then(|| state.take_endpoint());
            endpoint =
                block_on(self.until(closing((!is_sending).then_some(BRIEF)), has_ended)).ok().flatten();
            state = self.lock();
        }
        match endpoint {
            Some(endpoint) => {
                drop(state);
                self.release(endpoint, &self.reactor.executor(self.runtime));
            }
            None => state.orphan(Arc::clone(&self.conn) as _),
        }
    }
}
