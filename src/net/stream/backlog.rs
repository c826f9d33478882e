//! A stream listener. As with TCP, a client's connect succeeds before the application accepts it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use super::watch::Watch;
use super::{Socket, for_streams};
use crate::net::Config;
use crate::net::bound::Bound;
use crate::net::listen::{ACCEPT, Acceptor, Caller, client_within, is_the_clients_doing, shut_down};
use crate::net::rsocket::Hello;
use crate::net::runtime::{Driver, Lane, Runtime, Ticket, Waiters};
use crate::net::target::Target;
use crate::sync::Mutex;
use crate::{Address, Error, Result};

const DEFAULT_LIMIT: usize = 128;

/// Answers clients on worker threads, up to the config's `backlog`; further requests wait for room.
/// Dropping it frees the port.
pub struct Backlog {
    shared: Arc<Shared>,
    driver: Driver,
    local: Address,
}

struct Shared {
    queue: Mutex<Queue>,
    waiters: Arc<Waiters>,
    /// Woken when a request comes.
    doorbell: Waker,
}

struct Queue {
    config: Arc<Config>,
    /// Or why it no longer listens.
    acceptor: Result<Acceptor>,
    ticket: Ticket,
    answering: usize,
    answered: VecDeque<Result<Socket>>,
}

impl Backlog {
    pub(crate) async fn bind(target: Result<Target>, config: &Config, runtime: Runtime) -> Result<Self> {
        Self::new(Acceptor::bind(target, &for_kernel(config), runtime).await?, config)
    }

    /// Starts to listen. Its streams get `config`.
    pub fn listen(bound: Bound, config: &Config) -> Result<Self> {
        Self::new(Acceptor::listen(bound, &for_kernel(config), Runtime::Blocking)?, config)
    }

    fn new(acceptor: Acceptor, config: &Config) -> Result<Self> {
        let (local, driver) = (acceptor.local, Driver::current()?);
        let queue = Queue {
            config: Arc::new(for_streams(config)),
            acceptor: Ok(acceptor),
            ticket: Ticket::default(),
            answering: 0,
            answered: VecDeque::new(),
        };
        let shared = Arc::new_cyclic(|shared| Shared {
            queue: Mutex::new(queue),
            waiters: Arc::default(),
            doorbell: Arc::new(Doorbell(shared.clone())).into(),
        });
        shared.fill();
        Ok(Self { shared, driver, local })
    }

    /// Gives another config to the streams whose clients are yet to be answered.
    pub fn reconfigure(&self, config: &Config) -> Result<()> {
        self.check()?;
        self.shared.queue.lock().config = Arc::new(for_streams(config));
        self.shared.fill();
        Ok(())
    }

    /// The next client, or `None` if that would block. An error is one client's, such as a lack of locked
    /// memory, unless it is `Shutdown`, `DeviceRemoved` or `ProcessChanged`.
    pub fn try_accept(&self) -> Result<Option<Socket>> {
        self.check()?;
        let mut queue = self.shared.queue.lock();
        let next = queue.answered.pop_front().or_else(|| queue.acceptor.as_ref().err().cloned().map(Err));
        drop(queue);
        self.shared.fill();
        next.transpose().map_err(|error| error.with_local(self.local))
    }

    /// Watches for [`Self::try_accept`] to have an outcome.
    pub fn watch(&self, waker: &Waker) -> Result<Watch> {
        self.check()?;
        let queue = self.shared.queue.lock();
        Ok(Watch::unless(!queue.answered.is_empty() || queue.acceptor.is_err(), &self.shared.waiters, waker))
    }

    /// Cancel-safe: a client leaves the queue only in the poll that returns it.
    pub(crate) async fn accept(&self, timeout: Option<Duration>) -> Result<Socket> {
        let mut watch = None;
        let next = std::future::poll_fn(|cx| {
            loop {
                if let Some(socket) = self.try_accept()? {
                    return Poll::Ready(Ok(socket));
                }
                if !watch.insert(self.watch(cx.waker())?).is_ready() {
                    return Poll::Pending;
                }
            }
        });
        client_within(&self.driver, timeout, next).await.map_err(|error| error.with_local(self.local))
    }

    /// Frees the port, closes the streams that nobody has accepted, and fails every wait.
    pub fn shutdown(&self) {
        if self.check().is_err() {
            return;
        }
        let mut queue = self.shared.queue.lock();
        let acceptor = std::mem::replace(&mut queue.acceptor, Err(shut_down()));
        let unclaimed = std::mem::take(&mut queue.answered);
        drop(queue);
        drop(acceptor);
        self.shared.waiters.wake_all();
        unclaimed.into_iter().for_each(close_unclaimed);
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> Address {
        self.local
    }

    fn check(&self) -> Result<()> {
        if self.driver.is_inherited() { Err(Error::inherited(ACCEPT)) } else { Ok(()) }
    }
}

/// Closing waits for the client, who may be in this process and need a quick worker.
fn close_unclaimed(socket: Result<Socket>) {
    Lane::Slow.spawn(move || drop(socket));
}

/// The kernel's own backlog drops or resets what overflows it, so that stays at its maximum.
fn for_kernel(config: &Config) -> Config {
    config.clone().backlog(0)
}

impl Shared {
    /// Starts to answer as many requests as there is room for.
    fn fill(self: &Arc<Self>) {
        while let Some(caller) = self.next_caller() {
            let shared = Arc::clone(self);
            Lane::Quick.spawn(move || shared.answer(caller));
        }
    }

    fn next_caller(&self) -> Option<Caller> {
        let mut guard = self.queue.lock();
        let queue = &mut *guard;
        let limit = if queue.config.backlog == 0 { DEFAULT_LIMIT } else { queue.config.backlog as usize };
        let acceptor =
            queue.acceptor.as_ref().ok().filter(|_| queue.answering + queue.answered.len() < limit)?;
        let Poll::Ready(outcome) = acceptor.poll_next(&mut queue.ticket, &self.doorbell) else { return None };
        match outcome {
            Ok(caller) => {
                queue.answering += 1;
                Some(caller)
            }
            Err(error) => {
                let acceptor = std::mem::replace(&mut queue.acceptor, Err(error));
                drop(guard);
                Lane::Quick.spawn(move || drop(acceptor));
                self.waiters.wake_all();
                None
            }
        }
    }

    fn answer(self: Arc<Self>, caller: Caller) {
        let config = Arc::clone(&self.queue.lock().config);
        // A stranger is turned away before any memory is spent on it.
        let outcome = Hello::parse(Hello::in_request_from(caller.peer, caller.request.private_data()))
            .and_then(|_| caller.answer(config).map(Socket).map_err(Error::from));
        let is_clients_fault = outcome.as_ref().is_err_and(is_the_clients_doing);
        let mut queue = self.queue.lock();
        queue.answering -= 1;
        if queue.acceptor.is_err() {
            drop(queue);
            return close_unclaimed(outcome);
        }
        if !is_clients_fault {
            queue.answered.push_back(outcome);
        }
        drop(queue);
        self.waiters.wake_all();
        self.fill();
    }
}

struct Doorbell(Weak<Shared>);

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            shared.fill();
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        if self.driver.is_inherited() {
            // In a forked child, nothing in it may be touched.
            std::mem::forget(Arc::clone(&self.shared));
        }
        self.shutdown();
    }
}

impl fmt::Debug for Backlog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamListener").field("local", &self.local).finish()
    }
}
