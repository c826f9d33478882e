//! Waiting for a link's state to change.
//!
//! A waiter drains the completion queue itself and sleeps on its channel. Whoever changes the state,
//! or uses up the channel's notification, wakes the other waiters.

use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::AsFd;
use std::task::Waker;
use std::time::Duration;

use super::{Link, State, Traffic};
use crate::deadline::Deadline;
use crate::net::runtime::{Runtime, Sleeper, Ticket};
use crate::verbs::CompletionChannel;
use crate::{Error, ErrorKind, Result};

/// One wait on a link.
#[derive(Clone, Copy)]
pub struct Wait {
    pub operation: &'static str,
    pub runtime: Runtime,
    pub deadline: Deadline,
}

impl<T: Traffic> Link<T> {
    /// A wait of the owner's, for `timeout` or else the configured time.
    pub fn waiting(&self, operation: &'static str, timeout: Option<Duration>) -> Wait {
        Wait {
            operation,
            runtime: self.runtime,
            deadline: Deadline::after(timeout.or(self.config.io_timeout)),
        }
    }

    /// Runs `check` under the lock, with all completions drained, until it gives a value.
    ///
    /// The future is ready in the same poll as `check` succeeds, so what `check` does then is atomic
    /// with respect to cancelling. `check` has to give a value once the connection has ended.
    pub async fn until<V>(&self, wait: Wait, check: impl FnMut(&mut State<T>) -> Option<V>) -> Result<V> {
        if self.driver.is_inherited() {
            return Err(Error::inherited(wait.operation));
        }
        let outcome = match wait.runtime {
            Runtime::Blocking => self.block_until(wait.deadline, check),
            #[cfg(feature = "tokio")]
            Runtime::Tokio => self.await_until(wait.deadline, check).await,
        };
        outcome.ok_or_else(|| {
            self.addressed(
                Error::new(ErrorKind::TimedOut, wait.operation, "timed out").with_errno(libc::ETIMEDOUT),
            )
        })
    }

    /// One look, for a caller who sleeps by itself. If `check` gives nothing, then the channel turns readable
    /// or `waker` is woken when that may have changed. A readable channel calls for [`Self::take_notification`].
    pub fn look_or_enlist<V>(
        &self,
        ticket: &mut Ticket,
        waker: &Waker,
        mut check: impl FnMut(&mut State<T>) -> Option<V>,
    ) -> ControlFlow<V, Option<CompletionChannel>> {
        loop {
            let mut state = self.lock();
            state.look(&mut Spin::new(Duration::ZERO), &mut check)?;
            if !state.has_changed {
                ticket.enlist(&self.waiters, waker);
                return Continue(state.channel());
            }
        }
    }

    pub fn take_notification(&self) {
        self.lock().take_notification();
    }

    fn block_until<V>(
        &self,
        deadline: Deadline,
        mut check: impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Option<V> {
        let (mut spin, mut ticket, mut sleeper) = (Spin::new(self.config.busy_poll), Ticket::default(), None);
        let mut was_notified = false;
        loop {
            let mut state = self.lock();
            if std::mem::take(&mut was_notified) {
                state.take_notification();
            }
            match state.look(&mut spin, &mut check) {
                Break(value) => return Some(value),
                Continue(_) if deadline.has_passed() => return None,
                Continue(Next::Poll) => continue,
                Continue(Next::Sleep) => {}
            }
            // Others hear of what this look changed before this thread joins them.
            if state.has_changed {
                continue;
            }
            let sleeper = sleeper.get_or_insert_with(Sleeper::of_this_thread);
            ticket.enlist(&self.waiters, &sleeper.waker());
            let channel = state.channel();
            drop(state);
            was_notified = sleeper.sleep(channel.as_ref().map(AsFd::as_fd), deadline);
            ticket.withdraw();
        }
    }
}

/// What to do after a look has found nothing.
enum Next {
    Poll,
    Sleep,
}

/// The busy polling at the start of a wait.
pub struct Spin {
    length: Duration,
    end: Option<Deadline>,
}

impl Spin {
    pub fn new(length: Duration) -> Self {
        Self { length, end: None }
    }

    fn goes_on(&mut self) -> bool {
        !self.length.is_zero() && !self.end.get_or_insert_with(|| Deadline::after(self.length)).has_passed()
    }
}

impl<T: Traffic> State<T> {
    /// If it says to sleep, the next completion is sure to notify the channel.
    fn look<V>(
        &mut self,
        spin: &mut Spin,
        check: &mut impl FnMut(&mut Self) -> Option<V>,
    ) -> ControlFlow<V, Next> {
        loop {
            self.drain();
            if let Some(value) = check(self) {
                return Break(value);
            }
            if spin.goes_on() {
                return Continue(Next::Poll);
            }
            let Some(endpoint) = self.endpoint.as_ref().filter(|_| !self.is_armed && !self.is_deaf) else {
                return Continue(Next::Sleep);
            };
            // Completions that came before this raise no notification, so look once more.
            match endpoint.queues.cq().arm() {
                Ok(()) => self.is_armed = true,
                Err(error) => self.go_deaf(error),
            }
        }
    }

    fn channel(&self) -> Option<CompletionChannel> {
        self.endpoint.as_ref().filter(|_| !self.is_deaf).map(|endpoint| endpoint.queues.channel.clone())
    }

    fn take_notification(&mut self) {
        match self.endpoint.as_ref().map(|endpoint| endpoint.queues.channel.try_next()) {
            Some(Ok(Some(_))) => (self.is_armed, self.has_changed) = (false, true),
            Some(Err(error)) => self.go_deaf(error),
            Some(Ok(None)) | None => {}
        }
    }
}

#[cfg(feature = "tokio")]
mod with_tokio {
    use std::future::poll_fn;
    use std::pin::pin;
    use std::sync::Arc;
    use std::task::{Context, Poll};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;
    use tokio::task::coop::{consume_budget, unconstrained};

    use super::*;
    use crate::net::runtime::within;

    impl<T: Traffic> Link<T> {
        pub(super) async fn await_until<V>(
            &self,
            deadline: Deadline,
            mut check: impl FnMut(&mut State<T>) -> Option<V>,
        ) -> Option<V> {
            // A connection that is always ready must not starve other tasks.
            consume_budget().await;
            let (mut spin, mut ticket) = (Spin::new(self.config.busy_poll), Ticket::default());
            let ready = poll_fn(|cx| self.poll_until(cx, &mut ticket, &mut spin, &mut check));
            within(&self.driver, deadline, ready).await
        }

        pub fn poll_until<V>(
            &self,
            cx: &mut Context<'_>,
            ticket: &mut Ticket,
            spin: &mut Spin,
            check: &mut impl FnMut(&mut State<T>) -> Option<V>,
        ) -> Poll<V> {
            loop {
                ticket.withdraw();
                let mut state = self.lock();
                match state.look(spin, check) {
                    Break(value) => return Poll::Ready(value),
                    Continue(Next::Poll) => {
                        drop(state);
                        cx.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                    Continue(Next::Sleep) if state.has_changed => continue,
                    Continue(Next::Sleep) => ticket.enlist(&self.waiters, cx.waker()),
                }
                // Tokio keeps one waker for a descriptor, so it gets the one that wakes all waiters.
                match state.poll_channel(&Waker::from(Arc::clone(&self.waiters))) {
                    Poll::Pending => return Poll::Pending,
                    Poll::Ready(Ok(())) => state.take_notification(),
                    Poll::Ready(Err(error)) => state.go_deaf(error),
                }
                ticket.withdraw();
            }
        }
    }

    impl<T> State<T> {
        /// One arming raises one notification, so readiness is cleared without reading until empty.
        fn poll_channel(&mut self, waker: &Waker) -> Poll<Result<()>> {
            const WAIT: &str = "wait for a completion";
            let Some(endpoint) = self.endpoint.as_mut().filter(|_| !self.is_deaf) else {
                return Poll::Pending;
            };
            let registration = match &mut endpoint.registration {
                Some(registration) => registration,
                None if tokio::runtime::Handle::try_current().is_err() => {
                    return Poll::Ready(Err(Error::new(
                        ErrorKind::InvalidState,
                        WAIT,
                        "there is no tokio runtime",
                    )));
                }
                vacant => {
                    let channel = endpoint.queues.channel.clone();
                    // SAFETY: the handle keeps its channel, and so that one descriptor, open.
                    let registration =
                        unsafe { AsyncFd::register_with_interest(channel, Interest::READABLE) };
                    vacant.insert(registration.map_err(|error| Error::io(WAIT, error.into()))?)
                }
            };
            let registration = &*registration;
            // Out of budget, tokio may wake the waker at once, and so run the waiters' code under this lock.
            let readiness = pin!(unconstrained(poll_fn(|cx| registration.poll_read_ready(cx))))
                .poll(&mut Context::from_waker(waker));
            readiness.map_ok(|mut guard| guard.clear_ready()).map_err(|error| Error::io(WAIT, error))
        }
    }
}
