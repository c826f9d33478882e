//! Flushing, closing, and giving a link's resources back.

use std::ops::Deref;
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use super::wait::Wait;
use super::{Endpoint, Link, State, Traffic};
use crate::deadline::Deadline;
use crate::net::Pool;
use crate::net::runtime::{Lane, Runtime, block_on};
use crate::{ErrorKind, Result};

const CLOSE: &str = "close the connection";

/// A peer that closes on receiving our last message can be heard before its acknowledgement is.
pub const LAST_ACKNOWLEDGEMENTS: Duration = Duration::from_millis(200);

/// The kernel gives up on an answer long before, and a timer needs a deadline that the clock can hold.
const LONGEST_LINGER: Duration = Duration::from_secs(24 * 60 * 60);

/// How long a close that is in doubt leaves TCP to deliver: several of its retransmissions.
const LINGER: Duration = Duration::from_secs(1);

/// Closes the link when dropped. Operations in flight may keep its state alive for longer.
pub struct Owner<T: Traffic>(pub(super) Arc<Link<T>>);

impl<T: Traffic> Deref for Owner<T> {
    type Target = Arc<Link<T>>;

    fn deref(&self) -> &Arc<Link<T>> {
        &self.0
    }
}

impl<T: Traffic> Link<T> {
    /// [`until`](Self::until), for a `check` that needs posted work back. After the end of the connection
    /// that work may never complete, so the queue pair is released; `check` must then give a value.
    pub async fn settle<V>(
        &self,
        wait: Wait,
        mut check: impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Result<V> {
        let ended = |state: &mut State<T>| check(state).map(Some).or(state.has_ended().then_some(None));
        if let Some(value) = self.until(wait, ended).await? {
            return Ok(value);
        }
        let grace = Wait { deadline: Deadline::after(LAST_ACKNOWLEDGEMENTS), ..wait };
        let flushed =
            |state: &mut State<T>| check(state).map(Some).or(state.traffic.is_flushed().then_some(None));
        if let Ok(Some(value)) = self.until(grace, flushed).await {
            return Ok(value);
        }
        self.release(wait.runtime.lane());
        self.until(Wait { deadline: Deadline(None), ..wait }, check).await
    }

    /// Waits until all that was sent has completed, and tells whether it all succeeded.
    pub async fn flush(&self, wait: Wait) -> Result<()> {
        let outcome = |state: &mut State<T>| match state.traffic.has_lost_data() {
            true => Some(Err(state.end_error(wait.operation))),
            false => state.traffic.is_flushed().then_some(Ok(())),
        };
        self.settle(wait, outcome).await?.map_err(|error| self.addressed(error))
    }

    pub async fn close(&self) -> Result<()> {
        self.close_as(self.runtime, true).await
    }

    async fn close_as(&self, runtime: Runtime, hears_answer: bool) -> Result<()> {
        {
            let mut state = self.enter(CLOSE)?;
            if state.is_closed {
                return Ok(());
            }
            (state.is_closing, state.has_changed) = (true, true);
        }
        let wait = Wait { operation: CLOSE, runtime, deadline: Deadline::after(self.config.close_timeout) };
        // Destroying the id any earlier would turn an accepted client's connect into a rejection.
        let is_open = |state: &mut State<T>| {
            ((state.is_confirmed && state.is_established) || state.has_ended()).then_some(())
        };
        let _ = self.until(wait, is_open).await;
        let outcome = self.deliver(wait).await.map_err(|error| match error.kind() {
            ErrorKind::TimedOut if wait.deadline.has_passed() => {
                let cause =
                    format!("the peer did not take all that was sent within {:?}", self.config.close_timeout);
                error.because(ErrorKind::TimedOut, cause)
            }
            _ => error,
        });
        if hears_answer {
            self.lock().say_goodbye();
            let _ = self.until(wait, |state| (!state.awaits_answer).then_some(())).await;
        }
        self.release(runtime.lane());
        let released = |state: &mut State<T>| state.is_released.then(|| state.is_closed = true);
        self.until(Wait { deadline: Deadline(None), ..wait }, released).await?;
        outcome
    }

    /// Flushes, and gives the peer time to get it all: on iWARP, its next packet resets a closed connection.
    async fn deliver(&self, wait: Wait) -> Result<()> {
        self.flush(wait).await?;
        let is_sure =
            |state: &mut State<T>| (state.has_ended() || !state.traffic.prober().is_in_doubt()).then_some(());
        if self.lock().live(CLOSE).is_ok_and(|(traffic, qp)| traffic.prober().ask_for_receipt(qp)) {
            return self.until(wait, is_sure).await;
        }
        let patience = wait.deadline.remaining().map_or(LINGER, |left| left.min(LINGER));
        let _ = self.until(Wait { deadline: Deadline::after(patience), ..wait }, is_sure).await;
        Ok(())
    }

    /// Releases the link after `delay`, unless that has happened by then.
    pub(super) fn release_after(&self, state: &mut State<T>, delay: Duration) {
        let Some(link) = self.this.upgrade().filter(|_| state.endpoint.is_some()) else { return };
        state.timer =
            self.driver.wake_at(Deadline::after(delay.min(LONGEST_LINGER)), Arc::new(Release(link)).into());
    }

    /// Starts to destroy the id and stop the queue pair. Waiters are woken when that is done.
    pub(super) fn release(&self, lane: Lane) {
        let Some(link) = self.this.upgrade() else { return };
        let mut state = self.lock();
        state.drain();
        let Some(endpoint) = state.endpoint.take() else { return };
        // With the endpoint gone this sends nothing; destroying the id tells the peer.
        let closed = state.end_error(CLOSE);
        state.end(closed);
        (state.awaits_answer, state.timer) = (false, None);
        // A peer that has not seen the disconnect would take this queue pair's next connection as stale.
        let may_reuse = state.is_disconnected && !state.is_deaf;
        drop(state);
        lane.spawn(move || link.dismantle(endpoint, may_reuse));
    }

    fn dismantle(&self, endpoint: Endpoint, may_reuse: bool) {
        let Endpoint { id, queues, .. } = { endpoint };
        let pool = self.config.pool.as_ref().filter(|_| may_reuse);
        let rest =
            pool.filter(|_| !queues.is_iwarp()).and_then(|_| Pool::rest_for(&id, &queues.qp, &self.config));
        drop(id);
        let mut remains = queues.stop(rest.is_some());
        remains.buffers = self.lock().traffic.reclaim(remains.buffers, remains.shape);
        match pool {
            Some(pool) => pool.recycle(remains, rest.unwrap_or_default()),
            None => drop(remains),
        }
        let mut state = self.lock();
        (state.is_released, state.has_changed) = (true, true);
    }
}

/// Keeps a link alive until its timer fires or is dropped.
struct Release<T>(Arc<Link<T>>);

impl<T: Traffic> Wake for Release<T> {
    fn wake(self: Arc<Self>) {
        self.0.release(Lane::Quick);
    }
}

impl<T: Traffic> State<T> {
    fn is_idle(&self) -> bool {
        self.is_confirmed && !self.has_ended() && self.traffic.is_flushed()
    }

    fn say_goodbye(&mut self) {
        if !self.has_ended() {
            self.awaits_answer = self.is_confirmed;
            self.end(self.end_error(CLOSE));
        }
    }
}

impl<T: Traffic> Drop for Owner<T> {
    fn drop(&mut self) {
        let link = Arc::clone(&self.0);
        let Ok(mut state) = self.0.enter(CLOSE) else {
            // In a forked child, nothing in it may be touched.
            return std::mem::forget(link);
        };
        let Some(is_iwarp) = state.endpoint.as_ref().map(|endpoint| endpoint.queues.is_iwarp()) else {
            return;
        };
        state.drain();
        // A pool needs the peer's answer, but no thread has to wait for that.
        if link.config.pool.is_some() && !is_iwarp && state.is_idle() {
            state.say_goodbye();
            state.is_orphaned = true;
            return link.release_after(&mut state, link.config.close_timeout);
        }
        // On iWARP a completion only means that TCP has the bytes; the answer means that they are out.
        let hears_answer = is_iwarp || link.config.pool.is_some();
        let has_nothing_to_wait_for =
            state.has_ended() || (state.is_confirmed && state.traffic.is_flushed() && !hears_answer);
        // A thread flushes before it goes on, because the process may exit next.
        let must_flush_here = link.runtime == Runtime::Blocking && (is_iwarp || !state.traffic.is_flushed());
        drop(state);
        if has_nothing_to_wait_for {
            return link.release(link.runtime.lane());
        }
        let lane = if must_flush_here { Lane::Inline } else { Lane::Slow };
        lane.spawn(move || drop(block_on(link.close_as(Runtime::Blocking, hears_answer))));
    }
}
