//! Waiting for a connection's state to change.
//!
//! Every wait is [`Conn::poll`]: it takes the completions itself, and if they do not help, it arms the queue and
//! registers a waker. The front ends differ only in who then sleeps on the channel: the caller's thread, tokio,
//! or the caller's own event loop.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::shared::{Conn, Locked};
use super::state::State;
use super::traffic::Traffic;
use crate::deadline::Deadline;
use crate::net::reactor::{Call, Descriptor, Interest, Parker, Runtime, Waiter, Waiters};
use crate::verbs::CompletionChannel;
use crate::{Error, ErrorKind, Result};

/// One wait on a connection.
#[derive(Clone, Copy)]
pub struct Wait {
    pub operation: &'static str,
    pub interest: Interest,
    pub timeout: Option<Duration>,
    /// With one, it fails with `QueueFull` in place of waiting.
    pub attempt: Option<Call>,
}

impl<T: Traffic> Conn<T> {
    /// A wait for the configured time.
    #[inline]
    pub fn wait(&self, operation: &'static str, interest: Interest) -> Wait {
        Wait { operation, interest, timeout: self.config.io_timeout, attempt: None }
    }

    /// Runs `check` under the lock until it gives a value. It may first run with completions not yet taken.
    ///
    /// The future is ready in the same poll as `check` succeeds, so what `check` does then is atomic with respect
    /// to cancelling. `check` has to give a value once the connection is released.
    #[inline]
    pub async fn until<V>(&self, wait: Wait, mut check: impl FnMut(&mut State<T>) -> Option<V>) -> Result<V> {
        if let Some(call) = wait.attempt {
            let full = || Error::new(ErrorKind::QueueFull, wait.operation, "there is no room now");
            return self.try_now(wait.operation, call, check)?.ok_or_else(full);
        }
        match self.runtime {
            Runtime::Blocking => self.block_until(wait, &mut check),
            #[cfg(feature = "tokio")]
            Runtime::Tokio => self.await_until(wait, &mut check).await,
        }
    }

    /// Runs `check` with all completions taken. If it gives nothing, the descriptor tells when to try again.
    #[inline]
    pub fn try_now<V>(
        &self,
        operation: &'static str,
        call: Call,
        mut check: impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Result<Option<V>> {
        let Some(descriptor) = self.descriptor() else {
            return Ok(look(&mut *self.enter(operation)?, &mut check));
        };
        Ok(descriptor.attempt(call, |waiter, waker| {
            let mut state = self.lock();
            // A program that only has operations makes no further call that would take the notification.
            let early = if let Call::Finish(_) = call { None } else { look(&mut state, &mut check) };
            early.or_else(|| {
                state.touch();
                state.on_notified();
                check(&mut state)
                    .or_else(|| self.poll(&mut state, waiter, call.interest(), waker, &mut check))
            })
        }))
    }

    /// Tells the descriptor that a call is not going through [`Self::try_now`].
    #[inline]
    pub fn withdraw(&self, call: Call) {
        self.descriptor().into_iter().for_each(|descriptor| descriptor.withdraw(call));
    }

    #[inline]
    fn descriptor(&self) -> Option<&Descriptor> {
        self.descriptor.get().filter(|_| !self.epoch.is_inherited())
    }

    /// For a caller who sleeps by itself. The watch is ready if `check` gives a value.
    pub fn watch(
        self: &Arc<Self>,
        operation: &'static str,
        interest: Interest,
        waker: &Waker,
        mut check: impl FnMut(&mut State<T>) -> Option<()>,
    ) -> Result<Watch> {
        let (mut state, mut waiter) = (self.enter(operation)?, Waiter::default());
        state.drive();
        if look(&mut state, &mut check)
            .or_else(|| self.poll(&mut state, &mut waiter, interest, waker, &mut check))
            .is_some()
        {
            return Ok(Watch::default());
        }
        Ok(Watch { waiter, channel: state.channel().map(|channel| (channel.clone(), Arc::clone(self) as _)) })
    }

    /// Follows a look that found nothing. If it gives nothing either, then the channel turns readable or `waker` is
    /// woken when that may have changed.
    pub(super) fn poll<V>(
        &self,
        state: &mut Locked<'_, T>,
        waiter: &mut Waiter,
        interest: Interest,
        waker: &Waker,
        check: &mut impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Option<V> {
        // Completions that came before the arming raise no notification.
        if state.arm()
            && let Some(value) = look(state, check)
        {
            return Some(value);
        }
        state.own_waiter = Some(waiter.register(&self.waiters, interest, waker));
        None
    }

    /// [`Self::until`], for a thread.
    #[inline]
    pub fn block_until<V>(
        &self,
        wait: Wait,
        check: &mut impl FnMut(&mut State<T>) -> Option<V>,
    ) -> Result<V> {
        let mut state = self.enter(wait.operation)?;
        if let Some(value) = look(&mut state, check) {
            return Ok(value);
        }
        let (deadline, mut spin) = (Deadline::after(wait.timeout), Spin::default());
        let (parker, mut waiter) = (Parker::of_this_thread(), Waiter::default());
        while !deadline.has_passed() {
            let mut is_readable = false;
            if spin.goes_on(self.config.busy_poll) {
                drop(state);
            } else {
                if let Some(value) = self.poll(&mut state, &mut waiter, wait.interest, &parker.waker(), check)
                {
                    return Ok(value);
                }
                let channel = state.channel().cloned();
                state.will_sleep = channel.is_some();
                drop(state);
                is_readable = parker.park(channel.as_ref().map(AsFd::as_fd), deadline);
                waiter.withdraw();
            }
            state = self.lock();
            if is_readable {
                state.on_notified();
            }
            if let Some(value) = look(&mut state, check) {
                return Ok(value);
            }
        }
        drop(state);
        Err(self.timed_out(wait.operation))
    }

    #[cold]
    pub fn timed_out(&self, operation: &'static str) -> Error {
        self.report(Error::new(ErrorKind::TimedOut, operation, "timed out").with_errno(libc::ETIMEDOUT))
    }
}

/// Runs `check`, and once more if there were completions to take.
#[inline]
pub(super) fn look<T: Traffic, V>(
    state: &mut State<T>,
    check: &mut impl FnMut(&mut State<T>) -> Option<V>,
) -> Option<V> {
    state.touch();
    check(state).or_else(|| state.drive().then(|| check(state))?)
}

/// The busy polling at the start of a wait.
#[derive(Default)]
pub(super) struct Spin(Option<Deadline>);

impl Spin {
    pub(super) fn goes_on(&mut self, length: Duration) -> bool {
        !length.is_zero() && !self.0.get_or_insert_with(|| Deadline::after(length)).has_passed()
    }
}

/// A connection whose channel has turned readable under a [`Watch`].
trait Notified: Send + Sync {
    fn take_notification(&self);
}

impl<T: Traffic> Notified for Conn<T> {
    fn take_notification(&self) {
        let mut state = self.lock();
        state.touch();
        state.on_notified();
    }
}

/// One object's part in one sleep. Unless it [is ready](Self::is_ready), its waker is woken or its
/// [descriptor](Self::fd) turns readable when that may have changed. Dropping it withdraws the waker.
#[derive(Default)]
#[must_use]
pub struct Watch {
    waiter: Waiter,
    channel: Option<(CompletionChannel, Arc<dyn Notified>)>,
}

impl Watch {
    /// Call it under the lock that guards what `is_ready` tells of.
    pub fn unless(is_ready: bool, waiters: &Arc<Waiters>, waker: &Waker) -> Self {
        let mut watch = Self::default();
        if !is_ready {
            watch.waiter.register(waiters, Interest::ALL, waker);
        }
        watch
    }

    /// Whether what was wanted is there already, so that the caller must not sleep.
    pub fn is_ready(&self) -> bool {
        !self.waiter.is_registered()
    }

    /// The completion channel, to be polled for `POLLIN`. It stays open for as long as this lives.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(|(channel, _)| channel.as_fd())
    }

    /// Ends the watch after its descriptor turned readable, which it stays until somebody calls this.
    pub fn notified(self) {
        drop(self.waiter);
        if let Some((_, conn)) = self.channel {
            conn.take_notification();
        }
    }

    /// Sleeps until any of the watches, which have `parker`'s waker, may be ready.
    pub(crate) fn park(parker: &Parker, watches: Vec<Self>, deadline: Deadline) {
        let fds = watches.iter().filter_map(Self::fd).chain(parker.fd());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        parker.park_on(&mut fds, deadline);
        let readable: Vec<_> = fds.iter().map(|fd| fd.any() == Some(true)).collect();
        let watches = watches.into_iter().filter(|watch| watch.channel.is_some());
        watches.zip(readable).filter(|&(_, is_readable)| is_readable).for_each(|(watch, _)| watch.notified());
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("is_ready", &self.is_ready()).field("fd", &self.fd()).finish()
    }
}
