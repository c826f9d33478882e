//! Waiting in a `poll` that is the caller's.

use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;

use super::traffic::Rsocket;
use crate::net::link::{Link, State};
use crate::net::runtime::{Ticket, Waiters};
use crate::verbs::CompletionChannel;

/// One object's part in one sleep. Unless it [is ready](Self::is_ready), its waker is woken or its
/// [descriptor](Self::fd) turns readable when that may have changed. Dropping it withdraws the waker.
#[must_use]
pub struct Watch {
    ticket: Option<Ticket>,
    channel: Option<(CompletionChannel, Arc<Link<Rsocket>>)>,
}

impl Watch {
    const READY: Self = Self { ticket: None, channel: None };

    pub(super) fn on_link(
        link: &Arc<Link<Rsocket>>,
        waker: &Waker,
        check: impl FnMut(&mut State<Rsocket>) -> Option<()>,
    ) -> Self {
        let mut ticket = Ticket::default();
        match link.look_or_enlist(&mut ticket, waker, check) {
            Break(()) => Self::READY,
            Continue(channel) => {
                Self { ticket: Some(ticket), channel: channel.map(|channel| (channel, Arc::clone(link))) }
            }
        }
    }

    /// Call it under the lock that guards what `is_ready` tells of.
    pub fn unless(is_ready: bool, waiters: &Arc<Waiters>, waker: &Waker) -> Self {
        if is_ready {
            return Self::READY;
        }
        let mut ticket = Ticket::default();
        ticket.enlist(waiters, waker);
        Self { ticket: Some(ticket), channel: None }
    }

    /// Whether what was wanted is there already, so that the caller must not sleep.
    pub fn is_ready(&self) -> bool {
        self.ticket.is_none()
    }

    /// The completion channel, to be polled for `POLLIN`. It stays open for as long as this lives.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(|(channel, _)| channel.as_fd())
    }

    /// Ends the watch after its descriptor turned readable, which it stays until somebody calls this.
    pub fn notified(self) {
        drop(self.ticket);
        if let Some((_, link)) = self.channel {
            link.take_notification();
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("is_ready", &self.is_ready()).field("fd", &self.fd()).finish()
    }
}
