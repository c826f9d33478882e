//! The calls of a listener, once for messages and streams and for all front ends.

use std::future::poll_fn;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::client::Client;
use super::queue::{ACCEPT, AcceptQueue, Queue, listen};
use crate::deadline::Deadline;
use crate::net::bound::{Bound, PORT_TRIES};
use crate::net::config::Config;
use crate::net::conn::{Handshake, Owner, Watch};
use crate::net::loopback;
use crate::net::reactor::{Call, Descriptor, Executor, Interest, Reactor, Runtime, Waiter, block_on};
use crate::net::stats::ListenerStats;
use crate::net::target::Target;
use crate::verbs::Device;
use crate::{Address, Error, ErrorKind, Result};

/// Dropping it frees the port.
pub struct Acceptor<T: Handshake> {
    queue: Arc<AcceptQueue<T>>,
    descriptor: OnceLock<Descriptor>,
    pub local: Address,
}

/// What a call finds in the queue.
enum Next<T: Handshake> {
    Answered(Result<Owner<T>>),
    /// For the calling thread to answer.
    Request(Client),
}

impl<T: Handshake> Acceptor<T> {
    /// Listens on the first of the target's addresses that works.
    pub async fn bind(target: Result<Target>, config: &Config, runtime: Runtime) -> Result<Self> {
        let target = target?;
        let executor =
            if runtime == Runtime::Blocking { Executor::Inline } else { Reactor::current()?.slow() };
        let mut addresses = target.resolve(executor).await?.into_iter();
        let first = addresses.next().ok_or_else(|| Error::os("bind", libc::EADDRNOTAVAIL))?;
        Self::bind_to(first, config, runtime).or_else(|error| {
            addresses.find_map(|other| Self::bind_to(other, config, runtime).ok()).ok_or(error)
        })
    }

    fn bind_to(address: Address, config: &Config, runtime: Runtime) -> Result<Self> {
        let is_loopback = loopback::is_loopback(address);
        let mut tries = if address.port() == 0 { PORT_TRIES } else { 1 };
        loop {
            let bound =
                Bound::new(if is_loopback { loopback::wildcard_for(address) } else { address }, config)?;
            let mut local = address.as_socket_addr().filter(|_| is_loopback);
            local.iter_mut().for_each(|local| local.set_port(bound.local.port()));
            match Self::listen(bound, local.map(Address::from), config, runtime) {
                Err(error) if error.kind() == ErrorKind::AddrInUse && tries > 1 => tries -= 1,
                outcome => return outcome,
            }
        }
    }

    /// With a `loopback` address, it goes by that, and admits only clients on this host.
    pub fn listen(
        bound: Bound,
        loopback: Option<Address>,
        config: &Config,
        runtime: Runtime,
    ) -> Result<Self> {
        let Bound { id, route, reactor, local } = bound;
        // Otherwise it would turn every client away.
        crate::verbs::sys::Library::get()?;
        let device = id.device().ok().filter(|_| config.has_sizes()).map(Device::open).transpose()?;
        T::check(config, device.as_ref())
            .and_then(|()| config.check_answer(&id))
            .map_err(|error| error.with_local(local))?;

        let queue = AcceptQueue::new(id, local, loopback.is_some(), config, reactor, runtime);
        route.forward_to(&queue);
        let acceptor = Self { queue, descriptor: OnceLock::new(), local: loopback.unwrap_or(local) };
        let listening = acceptor.queue.enter()?.id.as_ref().map_or(Ok(()), |id| listen::<T>(id, config));
        listening.map(|()| acceptor)
    }

    pub fn stats(&self) -> ListenerStats {
        self.queue.stats()
    }

    pub fn reconfigure(&self, config: &Config) -> Result<()> {
        self.queue.reconfigure(config)
    }

    /// Cancel-safe: a request leaves the queue only in the poll that returns it.
    pub async fn next(&self, timeout: Option<Duration>) -> Result<Client> {
        self.until(Deadline::after(timeout), take_request)
            .await?
            .map_err(|error| error.with_local(self.local))
    }

    pub fn try_next(&self) -> Result<Option<Client>> {
        self.try_now(take_request)?.transpose().map_err(|error| error.with_local(self.local))
    }

    /// The next client that can be accepted. Those that have left, or cannot be served, are passed over.
    ///
    /// Cancel-safe: what a worker has answered stays in the queue for the next call.
    pub async fn accept(&self, timeout: Option<Duration>) -> Result<Owner<T>> {
        let deadline = Deadline::after(timeout);
        let _demand =
            (self.queue.runtime != Runtime::Blocking).then(|| Demand::new(&self.queue)).transpose()?;
        loop {
            let next = self.until(deadline, |queue| self.take(queue)).await?;
            if let Some(outcome) = self.finish(next).await {
                return outcome;
            }
        }
    }

    /// It never waits for a client. The calling thread may make the queues of one that is there.
    pub fn try_accept(&self) -> Result<Option<Owner<T>>> {
        while let Some(next) = self.try_now(|queue| self.take(queue))? {
            if let Some(outcome) = block_on(self.finish(next)) {
                return outcome.map(Some);
            }
        }
        Ok(None)
    }

    fn take(&self, queue: &mut Queue<T>) -> Option<Next<T>> {
        let answers_here = self.queue.runtime == Runtime::Blocking && !queue.answers_ahead();
        queue
            .take_answered()
            .map(Next::Answered)
            .or_else(|| answers_here.then(|| queue.next_request())?.map(Next::Request))
    }

    async fn finish(&self, next: Next<T>) -> Option<Result<Owner<T>>> {
        match next {
            Next::Answered(outcome) => Some(outcome.map_err(|error| error.with_local(self.local))),
            Next::Request(client) => {
                let config = Arc::clone(&client.config);
                client.run(|client| client.serve(config)).await.map(Ok)
            }
        }
    }

    async fn until<V>(
        &self,
        deadline: Deadline,
        mut take: impl FnMut(&mut Queue<T>) -> Option<V>,
    ) -> Result<V> {
        let mut waiter = Waiter::default();
        let next = poll_fn(|cx| match self.poll(&mut waiter, Interest::READ, cx.waker(), &mut take) {
            Ok(None) => Poll::Pending,
            Ok(Some(value)) => Poll::Ready(Ok(value)),
            Err(error) => Poll::Ready(Err(error)),
        });
        let outcome = self.queue.reactor.within(deadline, next).await;
        waiter.withdraw();
        outcome.unwrap_or_else(|| {
            // This call may have had the wake-up for a request just as it timed out.
            self.queue.waiters.wake(Interest::READ, None, 1);
            let error = Error::new(ErrorKind::TimedOut, ACCEPT, "no client came in time");
            Err(error.with_errno(libc::ETIMEDOUT).with_local(self.local))
        })
    }

    fn try_now<V>(&self, mut take: impl FnMut(&mut Queue<T>) -> Option<V>) -> Result<Option<V>> {
        let Some(descriptor) = self.descriptor.get().filter(|_| !self.queue.reactor.is_inherited()) else {
            return self.poll(&mut Waiter::default(), Interest::NONE, Waker::noop(), &mut take);
        };
        // It waits for `WRITE`, which every request raises, so that it takes no blocked thread's turn.
        let poll =
            |waiter: &mut _, waker: &_| self.poll(waiter, Interest::WRITE, waker, &mut take).transpose();
        descriptor.attempt(Call::Read, poll).transpose()
    }

    fn poll<V>(
        &self,
        waiter: &mut Waiter,
        interest: Interest,
        waker: &Waker,
        take: &mut impl FnMut(&mut Queue<T>) -> Option<V>,
    ) -> Result<Option<V>> {
        // First, so that no wake-up for another request goes to a waiter that is leaving with this one.
        waiter.withdraw();
        let mut queue = self.queue.enter()?;
        let value = take(&mut queue);
        if value.is_none() && !interest.is_empty() {
            waiter.register(&self.queue.waiters, interest, waker);
        }
        // A call that leaves with a connection asks for no other.
        let may_fill = queue.answers_ahead() || (value.is_none() && queue.demand > 0);
        drop(queue);
        if may_fill {
            self.queue.fill();
        }
        Ok(value)
    }

    /// Watches for [`Self::try_accept`] to have an outcome, where workers answer.
    pub fn watch(&self, waker: &Waker) -> Result<Watch> {
        let queue = self.queue.enter()?;
        Ok(Watch::unless(queue.has_answered(), &self.queue.waiters, waker))
    }

    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        drop(self.queue.enter()?);
        Descriptor::get_or_create(&self.descriptor, None)
    }

    pub fn shutdown(&self) {
        if !self.queue.reactor.is_inherited() {
            self.queue.close(Error::new(ErrorKind::Shutdown, ACCEPT, "the listener was shut down"));
        }
    }

    /// Shuts it down, and frees the port before it returns.
    pub fn unbind(&self) {
        self.shutdown();
        let id = self.queue.enter().ok().and_then(|mut queue| queue.id.take());
        if id.is_some() {
            block_on(self.queue.reactor.executor(Runtime::Blocking).run(move || drop(id)));
        }
    }
}

fn take_request<T: Handshake>(queue: &mut Queue<T>) -> Option<Result<Client>> {
    queue.next_request().map(Ok).or_else(|| queue.end.clone().map(Err))
}

impl<T: Handshake> Drop for Acceptor<T> {
    fn drop(&mut self) {
        if self.queue.reactor.is_inherited() {
            // In a forked child, nothing in it may be touched.
            std::mem::forget((Arc::clone(&self.queue), self.descriptor.take()));
        }
        self.unbind();
    }
}

/// A task's call of `accept`, for which a worker answers a request.
struct Demand<'a, T: Handshake>(&'a AcceptQueue<T>);

impl<'a, T: Handshake> Demand<'a, T> {
    fn new(queue: &'a AcceptQueue<T>) -> Result<Self> {
        queue.enter()?.demand += 1;
        Ok(Self(queue))
    }
}

impl<T: Handshake> Drop for Demand<'_, T> {
    fn drop(&mut self) {
        drop(self.0.enter().map(|mut queue| queue.demand -= 1));
    }
}
