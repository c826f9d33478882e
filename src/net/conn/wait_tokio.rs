//! Waiting as a task, with tokio watching the channel.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::task::coop::{poll_proceed, unconstrained};

use super::shared::Conn;
use super::state::State;
use super::traffic::Traffic;
use super::wait::{Spin, Wait, look};
use crate::deadline::Deadline;
use crate::net::reactor::{Interest, Timer, Waiter};
use crate::verbs::CompletionChannel;
use crate::{Error, ErrorKind, Result};

const WAIT: &str = "wait for a completion";

/// A task that is woken is taken to run within this time.
const LONGEST_LAG: Duration = Duration::from_millis(50);

/// One wait, between its polls.
#[derive(Default)]
pub struct Polling {
    waiter: Waiter,
    spin: Spin,
    deadline: Option<Deadline>,
    timer: Option<(Timer, Waker)>,
    checkpoint: Option<Checkpoint>,
}

/// The traits that poll are not told when a call is cancelled, so its deadline would pass to the next. To find out,
/// the task is woken a few times before the deadline. If it does not poll then, it has given up the wait.
struct Checkpoint {
    due: Deadline,
    missed: Deadline,
    timer: Option<(Timer, Waker)>,
}

impl Checkpoint {
    fn within(timeout: Duration) -> Self {
        let interval = timeout / 4;
        let missed = Deadline::after(interval + interval.max(LONGEST_LAG));
        Self { due: Deadline::after(interval), missed, timer: None }
    }
}

/// If a wait is cancelled, the reactor has to learn that nobody takes the completions.
struct Cancellable<'a, T: Traffic>(&'a Conn<T>, Polling);

impl<T: Traffic> Drop for Cancellable<'_, T> {
    fn drop(&mut self) {
        if self.1.waiter.is_registered() {
            self.1.waiter.withdraw();
            drop(self.0.enter(WAIT).map(|mut state| state.touch()));
        }
    }
}

impl<T: Traffic> Conn<T> {
    pub(super) async fn await_until<V>(
        &self,
        wait: Wait,
        check: &mut impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Result<V> {
        let mut polling = Cancellable(self, Polling::default());
        poll_fn(|cx| self.poll_wait(cx, &mut polling.1, wait, check)).await
    }

    /// [`Self::until`], for the traits that poll.
    pub fn poll_until<V>(
        &self,
        cx: &mut Context<'_>,
        polling: &mut Polling,
        wait: Wait,
        check: &mut impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Poll<Result<V>> {
        if polling.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.missed.has_passed()) {
            *polling = Polling::default();
        }
        let outcome = self.poll_wait(cx, polling, wait, check);
        if outcome.is_pending()
            && let Some(timeout) = wait.timeout
        {
            polling.checkpoint.take_if(|checkpoint| checkpoint.due.has_passed());
            let checkpoint = polling.checkpoint.get_or_insert_with(|| Checkpoint::within(timeout));
            if self.reactor.poll_deadline(checkpoint.due, &mut checkpoint.timer, cx.waker()).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        outcome
    }

    #[inline]
    fn poll_wait<V>(
        &self,
        cx: &mut Context<'_>,
        polling: &mut Polling,
        wait: Wait,
        check: &mut impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Poll<Result<V>> {
        // A connection that is always ready must not starve other tasks.
        let budget = ready!(poll_proceed(cx));
        let outcome = match self.poll_once(cx.waker(), polling, wait, check) {
            Ok(None) => {
                let deadline = *polling.deadline.get_or_insert_with(|| Deadline::after(wait.timeout));
                ready!(self.reactor.poll_deadline(deadline, &mut polling.timer, cx.waker()));
                Err(self.timed_out(wait.operation))
            }
            Ok(Some(value)) => Ok(value),
            Err(error) => Err(self.report(error)),
        };
        budget.made_progress();
        *polling = Polling::default();
        Poll::Ready(outcome)
    }

    fn poll_once<V>(
        &self,
        waker: &Waker,
        polling: &mut Polling,
        wait: Wait,
        check: &mut impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Result<Option<V>> {
        polling.waiter.withdraw();
        let mut state = self.enter(wait.operation)?;
        if let Some(value) = look(&mut state, check) {
            return Ok(Some(value));
        }
        if polling.spin.goes_on(self.config.busy_poll) {
            drop(state);
            waker.wake_by_ref();
            return Ok(None);
        }
        if state.tokio.is_none()
            && let Some(channel) = state.channel().cloned()
        {
            self.register_with_tokio(&mut state, channel)?;
            if let Some(value) = check(&mut state) {
                return Ok(Some(value));
            }
        }
        Ok(self.poll(&mut state, &mut polling.waiter, wait.interest, waker, check))
    }

    fn register_with_tokio(&self, state: &mut State<T>, channel: CompletionChannel) -> Result<()> {
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::new(ErrorKind::InvalidState, WAIT, "there is no tokio runtime"));
        }
        // SAFETY: the handle keeps its channel, and so that one descriptor, open.
        let fd = unsafe { AsyncFd::register_with_interest(channel, tokio::io::Interest::READABLE) };
        let waker = Arc::new(OnReadable(self.this.clone())).into();
        state.tokio = Some((fd.map_err(|error| Error::io(WAIT, error.into()))?, waker));
        self.serve_readiness(state)
    }

    /// Takes what tokio has found on the channel, and asks it for the next.
    fn serve_readiness(&self, state: &mut State<T>) -> Result<()> {
        while let Some((fd, waker)) = &state.tokio {
            // Out of budget, tokio may wake the waker at once, which would take this lock again.
            let readiness = pin!(unconstrained(poll_fn(|cx| fd.poll_read_ready(cx))))
                .poll(&mut Context::from_waker(waker));
            // One arming raises one notification, so readiness is cleared without reading until empty.
            match readiness.map_ok(|mut guard| guard.clear_ready()) {
                Poll::Pending => break,
                Poll::Ready(Ok(())) => state.serve(),
                Poll::Ready(Err(error)) => {
                    // The runtime is shutting down. That ends its tasks' waits, and not the connection.
                    state.tokio = None;
                    state.notify(Interest::ALL);
                    return Err(Error::io(WAIT, error));
                }
            }
        }
        Ok(())
    }
}

/// Tokio keeps one waker for a descriptor. This one takes the completions, and so wakes only the tasks that
/// they concern.
struct OnReadable<T>(Weak<Conn<T>>);

impl<T: Traffic> Wake for OnReadable<T> {
    fn wake(self: Arc<Self>) {
        if let Some(conn) = self.0.upgrade()
            && let Ok(mut state) = conn.enter(WAIT)
        {
            let _ = conn.serve_readiness(&mut state);
        }
    }
}
