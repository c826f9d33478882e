//! A server's side: listening, and handing out the clients that call.

mod caller;
mod lobby;
mod unclaimed;

use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

pub use caller::Caller;
pub use unclaimed::Unclaimed;

use self::lobby::Lobby;
use self::unclaimed::Answer;
use super::Config;
use super::bound::Bound;
use super::link::{Owner, Traffic};
use super::runtime::{Disposal, Driver, Lane, Runtime, Ticket, within};
use super::target::Target;
use crate::cm::Identifier;
use crate::deadline::Deadline;
use crate::{Address, Error, ErrorKind, Result};

pub const ACCEPT: &str = "accept";

#[derive(Debug)]
pub struct Acceptor {
    /// Dropped by the caller, not a worker, so that the port is free when the drop returns.
    _id: Identifier,
    lobby: Disposal<Arc<Lobby>>,
    driver: Driver,
    runtime: Runtime,
    config: Arc<Config>,
    pub local: Address,
}

impl Acceptor {
    /// Listens on the first of the target's addresses that works.
    pub async fn bind(target: Result<Target>, config: &Config, runtime: Runtime) -> Result<Self> {
        let lane = if runtime == Runtime::Blocking { Lane::Inline } else { Lane::Slow };
        let mut addresses = target?.resolve(lane).await?.into_iter();
        let first = addresses.next().ok_or_else(|| Error::os("bind", libc::EADDRNOTAVAIL))?;
        Self::bind_to(first, config, runtime).or_else(|error| {
            addresses.find_map(|other| Self::bind_to(other, config, runtime).ok()).ok_or(error)
        })
    }

    fn bind_to(address: Address, config: &Config, runtime: Runtime) -> Result<Self> {
        Self::listen(Bound::new(address, config)?, config, runtime)
    }

    pub fn listen(bound: Bound, config: &Config, runtime: Runtime) -> Result<Self> {
        let Bound { id, mailbox, driver, local } = bound;
        let lobby = Arc::new(Lobby::new(config.max_pending, runtime));
        mailbox.forward_to(&lobby);
        driver.watch_over(Arc::downgrade(&lobby) as _);
        config.set_path_options(&id)?;
        id.listen(config.backlog)?;
        let config = Arc::new(config.clone());
        Ok(Self { _id: id, lobby: Disposal::new(lobby, runtime.lane()), driver, runtime, config, local })
    }

    /// Cancel-safe: a request leaves the queue only in the poll that returns it.
    pub async fn next(&self, timeout: Option<Duration>) -> Result<Caller> {
        if self.driver.is_inherited() {
            return Err(Error::inherited(ACCEPT));
        }
        let mut ticket = Ticket::default();
        let next = std::future::poll_fn(|cx| self.poll_next(&mut ticket, cx.waker()));
        let outcome = client_within(&self.driver, timeout, next).await;
        ticket.withdraw();
        if outcome.is_err() && self.lobby.has_requests() {
            // This call may have had the wake-up for one just as it timed out.
            self.lobby.waiters.wake_one();
        }
        outcome.map_err(|error| error.with_local(self.local))
    }

    pub fn poll_next(&self, ticket: &mut Ticket, waker: &Waker) -> Poll<Result<Caller>> {
        loop {
            let request = ready!(self.lobby.poll_request(ticket, waker))?;
            // It fails if the request's device has gone, which is no reason to stop listening.
            if let Ok(caller) = Caller::new(request, self) {
                return Poll::Ready(Ok(caller));
            }
        }
    }

    /// The next client that can be accepted. Those that have left are passed over.
    ///
    /// An answer in progress waits in `unclaimed` if this is cancelled, and another call takes it up.
    pub async fn accept<T: Traffic>(&self, unclaimed: &Unclaimed<T>) -> Result<Owner<T>> {
        loop {
            let answer = self.next_answer(unclaimed).await?;
            match unclaimed.finish(answer, &self.lobby.waiters).await {
                Err(error) if is_the_clients_doing(&error) => {}
                outcome => return outcome,
            }
        }
    }

    async fn next_answer<T: Traffic>(&self, unclaimed: &Unclaimed<T>) -> Result<Answer<T>> {
        if self.driver.is_inherited() {
            return Err(Error::inherited(ACCEPT));
        }
        let (mut ticket, resume) = (Ticket::default(), || unclaimed.take().map(Ok));
        let next = std::future::poll_fn(|cx| {
            let answer = resume().or_else(|| match self.poll_next(&mut ticket, cx.waker()) {
                Poll::Ready(caller) => Some(caller.map(|caller| Box::pin(caller.accept(None)) as _)),
                // One that was left before this call enlisted has woken nobody.
                Poll::Pending => resume(),
            });
            answer.map_or(Poll::Pending, Poll::Ready)
        });
        next.await.map_err(|error| error.with_local(self.local))
    }

    pub fn shutdown(&self) {
        if !self.driver.is_inherited() {
            drop(Disposal::new(self.lobby.close(shut_down()), self.runtime.lane()));
        }
    }
}

/// The client that `next` gives, unless the timeout comes first.
pub async fn client_within<C>(
    driver: &Driver,
    timeout: Option<Duration>,
    next: impl Future<Output = Result<C>> + Unpin,
) -> Result<C> {
    within(driver, Deadline::after(timeout), next).await.unwrap_or_else(|| {
        Err(Error::new(ErrorKind::TimedOut, ACCEPT, "no client came in time").with_errno(libc::ETIMEDOUT))
    })
}

pub fn shut_down() -> Error {
    Error::new(ErrorKind::Shutdown, ACCEPT, "the listener was shut down")
}

/// Such as a client that has left, or whose request cannot be put into a queue pair.
pub fn is_the_clients_doing(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        ConnectionAborted | ConnectionReset | InvalidState | Protocol | TimedOut | Unreachable
    )
}
