//! Ending a connection: by a close, an abort, a drop or a panic.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::shared::{Conn, Parts};
use super::state::State;
use super::traffic::Traffic;
use super::wait::Wait;
use crate::net::proto::lifecycle::{self, End, Event};
use crate::net::reactor::{Interest, Runtime};
use crate::{Error, ErrorKind, Result};

const CLOSE: &str = "close the connection";

/// How long a drop waits for a goodbye that follows no data. It then frees everything itself, which is cheapest.
const BRIEF: Duration = Duration::from_millis(10);

/// TCP sends this much without waiting for the peer, and goes on with it after its socket is closed.
const FIRST_FLIGHT: u64 = 8 << 10;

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
            state.is_abandoned &= state.is_closed();
            state.close(self.config.close_timeout, true);
            state.take_endpoint()
        })?;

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

    /// Shuts the peer out and releases, with no goodbye and no wait for the peer.
    pub fn abort(&self) {
        let Ok(mut state) = self.enter(CLOSE) else { return };
        self.is_closed.store(true, Ordering::Relaxed);
        let aborted =
            Error::new(ErrorKind::ConnectionAborted, CLOSE, "the connection was aborted at this end");
        let is_end_untraced = state.is_end_untraced;
        state.handle(Event::Broken(End::Failed(aborted.with_errno(libc::ECONNABORTED))));
        state.is_end_untraced = is_end_untraced;
        state.close(Duration::ZERO, false);
        let endpoint = state.take_endpoint();
        drop(state);
        if let Some(endpoint) = endpoint {
            self.release(endpoint, &self.reactor.executor(Runtime::Blocking));
        }
        // Another thread may be at it.
        let _ = self.block_until(closing(None), &mut |state| is_released(state).then_some(()));
    }

    /// One of its handles is dropped by a panic. If nothing else `can_send`, the peer must not be left waiting.
    pub fn abandon(&self, can_send: bool) {
        if let Ok(mut state) = self.enter(CLOSE)
            && !state.is_closed()
        {
            state.is_abandoned = true;
            if !can_send {
                state.close(self.config.close_timeout, false);
                state.orphan(Arc::clone(&self.conn) as _);
            }
        }
    }

    fn failure(&self, state: &mut State<T>) -> Option<Error> {
        match state.end() {
            Some(End::GaveUp) => state.breakage(CLOSE, &self.config),
            _ => state.delivery_error(CLOSE),
        }
    }
}

fn is_released<T: Traffic>(state: &State<T>) -> bool {
    state.phase() == lifecycle::State::Released
}

/// The lifecycle has a deadline of its own.
fn closing(timeout: Option<Duration>) -> Wait {
    Wait { operation: CLOSE, interest: Interest::CLOSE | Interest::FLUSH, timeout, attempt: None }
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
        state.is_abandoned |= std::thread::panicking() && !state.is_closed();
        state.drive();
        let is_exposed = self.pd.is_exposed();
        // A thread waits for what it has just sent, because it may end the process in a way that runs no handlers.
        let is_sending = state.is_busy() || state.undelivered_after(state.promised_by_ticks[0]) > 0;
        // A pool needs the peer's answer. On iWARP, destroying the id any earlier could reset the connection.
        let awaits_answer =
            self.config.pool.is_some() || self.pd.device().capabilities().loses_unsent_data_at_close;
        state.close(self.config.close_timeout, awaits_answer);

        let mut endpoint = state.take_endpoint();
        let is_task = self.runtime != Runtime::Blocking;
        if endpoint.is_none() && !state.has_ended() && (!is_task || (is_exposed && !state.revoke_access())) {
            drop(state);
            let mut has_ended = |state: &mut State<T>| {
                if is_task && state.is_handed_over() {
                    state.handle(Event::Broken(End::Closed));
                }
                state.has_ended().then(|| state.take_endpoint())
            };
            let wait = closing((!is_sending && !is_exposed).then_some(BRIEF));
            endpoint = self.block_until(wait, &mut has_ended).ok().flatten();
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

/// How a task's drop keeps the peer out of the program's memory, though it must not wait for the network.
impl<T: Traffic> State<T> {
    /// Tells whether the peer is now out, while what was sent is still delivered.
    pub(super) fn revoke_access(&self) -> bool {
        !T::IS_WRITTEN_TO
            && self.endpoint.as_ref().is_some_and(|endpoint| endpoint.queues.qp().revoke_access())
    }

    /// Whether the queue pair could be stopped now with no loss.
    fn is_handed_over(&self) -> bool {
        let is_with_tcp = !self.prober.is_acknowledged()
            && self.undelivered_after(self.promised_by_ticks[0]) <= FIRST_FLIGHT;
        matches!(self.phase(), lifecycle::State::Closing { .. })
            && !self.is_busy()
            && (is_with_tcp || self.traffic.progress().is_peers_turn)
    }
}
