//! The reactor's thread.
//!
//! It fetches the connection manager's events for every listener and connection, keeps their timers, and takes
//! the completions of those that nobody waits on. So a connection is served even while its program is busy. A
//! caller that waits takes its completions itself. The thread ends a second after its last user.

use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;

use super::exit;
use super::park::Notifier;
use super::route::{Route, Source};
use super::timers::{Timer, Timers};
use super::waiters::wake;
use super::workers::{Executor, Workers, isolate, spawn_thread};
use crate::cm::{DevicePort, EventChannel, Events, Identifier};
use crate::deadline::Deadline;
use crate::process::ProcessLocal;
use crate::sync::Mutex;
use crate::verbs::Device;
use crate::{Error, ErrorKind, Result};

const START: &str = "start the event thread";

/// Long enough that a client who connects again and again keeps one thread.
const LINGER: Duration = Duration::from_secs(1);

// What epoll reports, apart from the keys of sources.
const NOTIFIER: u64 = u64::MAX;
const CHANNEL: u64 = u64::MAX - 1;

/// Who makes the calls on an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// A thread, which may block.
    Blocking,
    /// A task, which may not.
    #[cfg(feature = "tokio")]
    Tokio,
}

/// A handle, which keeps the thread running.
#[derive(Debug)]
pub struct Reactor(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    epoll: Epoll,
    timers: Arc<Timers>,
    /// For jobs that wait for the kernel or the device, and for those that wait for a peer.
    quick: Arc<Workers>,
    slow: Arc<Workers>,
    users: AtomicUsize,
    /// The credentials have changed, and only this reactor's own threads can use its ids.
    is_renewed: AtomicBool,
    /// The channel is to be tried, even if it has no events.
    is_suspect: AtomicBool,
    registry: Mutex<Registry>,
}

#[derive(Debug)]
struct Registry {
    channel: Arc<EventChannel>,
    /// It takes no new users.
    is_retired: bool,
    idle_since: Instant,
    sources: Slab<Weak<dyn Source>>,
    /// Timers that keep the devices with these indexes open.
    kept: Vec<(Option<u32>, Timer)>,
}

impl Reactor {
    /// Runs `create` on the channel of a reactor that the calling thread can use.
    pub fn create_id(create: impl Fn(&EventChannel) -> Result<Identifier>) -> Result<(Self, Identifier)> {
        let (reactor, channel) = Self::join()?;
        match create(&channel) {
            // After a setuid, a channel opened now works.
            Err(error) if error.kind() == ErrorKind::ProcessChanged => {
                reactor.0.registry.lock().is_retired = true;
                reactor.check_credentials();
                let (reactor, channel) = Self::join()?;
                create(&channel).map(|id| (reactor, id))
            }
            outcome => outcome.map(|id| (reactor, id)),
        }
    }

    pub fn current() -> Result<Self> {
        Self::join().map(|(reactor, _)| reactor)
    }

    fn join() -> Result<(Self, Arc<EventChannel>)> {
        static CURRENT: ProcessLocal<Mutex<Weak<Shared>>> = ProcessLocal::new();
        let mut current = CURRENT.get().lock();
        if let Some(shared) = current.upgrade()
            && let Registry { channel, is_retired: false, .. } = &*shared.registry.lock()
        {
            shared.users.fetch_add(1, Ordering::Relaxed);
            return Ok((Self(Arc::clone(&shared)), Arc::clone(channel)));
        }

        let channel = Arc::new(EventChannel::open()?);
        let shared = Arc::new(Shared::new(&channel).map_err(|errno| Error::os(START, errno as i32))?);
        let (for_thread, its_channel) = (Arc::clone(&shared), Arc::clone(&channel));
        let delay = exit::Delay::new(&shared.timers);
        spawn_thread("ucma-events", move || for_thread.run(its_channel, delay)).map_err(|error| {
            Error::io(START, error).because(ErrorKind::ResourceExhausted, "the process cannot start a thread")
        })?;
        *current = Arc::downgrade(&shared);
        Ok((Self(shared), channel))
    }

    /// Runs `create` on its channel. Only its own threads are sure to be allowed that.
    pub fn with_channel(
        &self,
        create: impl FnOnce(&EventChannel) -> Result<Identifier>,
    ) -> Result<Identifier> {
        let channel = Arc::clone(&self.0.registry.lock().channel);
        create(&channel)
    }

    /// Whether this came through a fork, which the thread did not.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.timers.epoch.is_inherited()
    }

    /// A command was refused, so the credentials may have changed.
    pub fn check_credentials(&self) {
        self.0.is_suspect.store(true, Ordering::Release);
        self.0.timers.notifier.notify();
    }

    /// Where a caller's kernel calls run that take a while, but never wait for a peer.
    pub fn executor(&self, runtime: Runtime) -> Executor {
        let may_run_inline = runtime == Runtime::Blocking && !self.0.is_renewed.load(Ordering::Acquire);
        if may_run_inline { Executor::Inline } else { self.quick() }
    }

    /// A few threads, for jobs that wait for the kernel or the device.
    pub fn quick(&self) -> Executor {
        Executor::Workers(Arc::clone(&self.0.quick))
    }

    /// Many threads, for jobs that wait for a peer and so must not hold up others.
    pub fn slow(&self) -> Executor {
        Executor::Workers(Arc::clone(&self.0.slow))
    }

    /// Wakes `waker` on the reactor's thread at that time, unless the timer is dropped first.
    pub fn timer(&self, when: Instant, waker: Waker) -> Timer {
        self.0.timers.set(when, waker)
    }

    /// The future's output, or `None` at the deadline.
    ///
    /// The caller pins it: an `async fn` would hold room for it twice, and copy it from one to the other.
    pub fn within<F: Future + Unpin>(
        &self,
        deadline: Deadline,
        mut future: F,
    ) -> impl Future<Output = Option<F::Output>> {
        let mut timer = None;
        std::future::poll_fn(move |cx| match Pin::new(&mut future).poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.poll_deadline(deadline, &mut timer, cx.waker()).map(|()| None),
        })
    }

    /// Ready once the deadline has passed. Until then `timer` stands ready to wake `waker`.
    pub fn poll_deadline(
        &self,
        deadline: Deadline,
        timer: &mut Option<(Timer, Waker)>,
        waker: &Waker,
    ) -> Poll<()> {
        let Some(when) = deadline.0 else { return Poll::Pending };
        if deadline.has_passed() {
            return Poll::Ready(());
        }
        if !timer.as_ref().is_some_and(|(_, old)| old.will_wake(waker)) {
            *timer = Some((self.timer(when, waker.clone()), waker.clone()));
        }
        Poll::Pending
    }

    /// Opens a device for a connection, and keeps it open for the next, even if this one comes to nothing.
    pub fn open_device(&self, port: DevicePort) -> Result<Device> {
        Device::open(port).inspect(|device| self.keep_open(port, device))
    }

    /// Opening takes milliseconds on an adapter, which matters only while connections follow each other closely.
    /// An open device can hold up its removal, so this lasts only for a moment.
    pub fn keep_open(&self, port: DevicePort, device: &Device) {
        let now = Instant::now();
        let timer = self.timer(now + LINGER, Arc::new(Keeper { _device: device.clone() }).into());
        let mut registry = self.0.registry.lock();
        let old = registry.kept.extract_if(.., |(index, timer)| *index == port.index() || timer.when() < now);
        let old: Vec<_> = old.collect();
        registry.kept.push((port.index(), timer));
        drop((registry, old));
    }

    /// Lists `source` until the registration is dropped.
    pub fn register(&self, source: Weak<dyn Source>) -> Registration {
        let key = self.0.registry.lock().sources.insert(source.clone());
        Registration {
            reactor: self.clone(),
            key,
            is_added: false,
            alarm: Arc::new(Alarm(source)).into(),
            timer: None,
        }
    }
}

impl Clone for Reactor {
    fn clone(&self) -> Self {
        self.0.users.fetch_add(1, Ordering::Relaxed);
        Self(Arc::clone(&self.0))
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if !self.is_inherited() && self.0.users.fetch_sub(1, Ordering::AcqRel) == 1 {
            let now = Instant::now();
            self.0.registry.lock().idle_since = now;
            self.0.timers.wake_by(now + LINGER);
        }
    }
}

/// A source's place in the reactor.
#[derive(Debug)]
pub struct Registration {
    pub reactor: Reactor,
    key: usize,
    /// Whether epoll knows its descriptor.
    is_added: bool,
    alarm: Waker,
    timer: Option<Timer>,
}

/// A waker that only holds on to a device.
struct Keeper {
    _device: Device,
}

impl Wake for Keeper {
    fn wake(self: Arc<Self>) {}
}

struct Alarm(Weak<dyn Source>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let Some(source) = self.0.upgrade() {
            source.on_timer();
        }
    }
}

impl Registration {
    /// Asks for a call of [`Source::on_timer`] no later than that. The call must [`Self::cancel_timer`].
    pub fn wake_by(&mut self, when: Instant) {
        if self.timer.as_ref().is_none_or(|timer| when < timer.when()) {
            self.timer = Some(self.reactor.timer(when, self.alarm.clone()));
        }
    }

    pub fn cancel_timer(&mut self) {
        self.timer = None;
    }

    /// Asks for one call of [`Source::on_readable`]. Each call must name the same descriptor.
    pub fn watch(&mut self, fd: BorrowedFd<'_>) -> Result<()> {
        let epoll = &self.reactor.0.epoll;
        let mut event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, self.key as u64);
        let outcome = if self.is_added { epoll.modify(fd, &mut event) } else { epoll.add(fd, event) };
        self.is_added |= outcome.is_ok();
        outcome.map_err(|errno| Error::os("watch the completion channel", errno as i32))
    }

    pub fn unwatch(&mut self, fd: BorrowedFd<'_>) {
        if std::mem::take(&mut self.is_added) {
            let _ = self.reactor.0.epoll.delete(fd);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.reactor.is_inherited() {
            self.reactor.0.registry.lock().sources.remove(self.key);
        }
    }
}

impl Shared {
    fn new(channel: &Arc<EventChannel>) -> Result<Self, Errno> {
        let (epoll, notifier) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Notifier::new()?);
        epoll.add(notifier.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN, NOTIFIER))?;
        epoll.add(channel.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN, CHANNEL))?;
        let registry = Registry {
            channel: Arc::clone(channel),
            is_retired: false,
            idle_since: Instant::now(),
            sources: Slab::new(),
            kept: Vec::new(),
        };
        Ok(Self {
            epoll,
            timers: Timers::new(notifier),
            quick: Workers::new(32),
            slow: Workers::new(1024),
            users: AtomicUsize::new(1),
            is_renewed: AtomicBool::new(false),
            is_suspect: AtomicBool::new(false),
            registry: Mutex::new(registry),
        })
    }

    fn run(&self, mut channel: Arc<EventChannel>, delay: exit::Delay) {
        let (mut events, mut due, mut ready) = (Events::new(), Vec::new(), [EpollEvent::empty(); 64]);
        let (mut delay, mut undelivered) = (Some(delay), None);
        loop {
            let now = Instant::now();
            let next_timer = self.timers.take_due(now, &mut due);
            due.drain(..).for_each(wake);
            let ControlFlow::Continue(retires_at) = self.retire(now) else { return };
            let wakes_at = next_timer.into_iter().chain(retires_at).min();
            let mut timeout = wakes_at.map(|when| when.saturating_duration_since(now));

            if delay.as_ref().is_some_and(exit::Delay::is_awaited) {
                let sources = undelivered.get_or_insert_with(|| self.sources());
                sources.retain(|source| source.upgrade().is_some_and(|source| !source.on_exit()));
                delay.take_if(|_| sources.is_empty());
                timeout = Some(timeout.unwrap_or(Duration::MAX).min(Duration::from_millis(1)));
            }

            // A failure is a stop signal or a passing lack of memory, and the same as a spurious wake-up.
            let count = self.epoll.wait(&mut ready, rounded_up(timeout)).unwrap_or(0);
            let mut has_events = false;
            for key in ready[..count].iter().map(EpollEvent::data) {
                match key {
                    NOTIFIER => self.timers.notifier.reset(),
                    CHANNEL => has_events = true,
                    key => self
                        .source(key as usize)
                        .into_iter()
                        .for_each(|source| isolate(|| source.on_readable())),
                }
            }
            if self.is_suspect.swap(false, Ordering::Acquire) | has_events {
                isolate(|| self.fetch(&mut channel, &mut events));
            }
            while events.has_unread() {
                isolate(|| events.by_ref().for_each(Route::dispatch));
            }
        }
    }

    /// Ends the thread if it has had no user for long enough, or tells when that will be.
    fn retire(&self, now: Instant) -> ControlFlow<(), Option<Instant>> {
        if self.users.load(Ordering::Acquire) > 0 {
            return ControlFlow::Continue(None);
        }
        let mut registry = self.registry.lock();
        let end = registry.idle_since + LINGER;
        // Users join under this lock.
        if now < end || self.users.load(Ordering::Acquire) > 0 {
            return ControlFlow::Continue(Some(end).filter(|&end| end > now));
        }
        registry.is_retired = true;
        ControlFlow::Break(())
    }

    fn source(&self, key: usize) -> Option<Arc<dyn Source>> {
        self.registry.lock().sources.get(key)?.upgrade()
    }

    fn sources(&self) -> Vec<Weak<dyn Source>> {
        self.registry.lock().sources.iter().map(|(_, source)| source.clone()).collect()
    }

    fn fetch(&self, channel: &mut Arc<EventChannel>, events: &mut Events) {
        let Err(error) = channel.fetch(events, Some(Duration::ZERO)) else { return };
        let _ = self.epoll.delete(channel.as_fd());
        self.registry.lock().is_retired = true;
        let renewed = if error.kind() == ErrorKind::ProcessChanged { self.renew() } else { Err(error) };
        for source in self.sources().iter().filter_map(Weak::upgrade) {
            isolate(|| source.on_channel(renewed.as_ref()));
        }
        if let Ok(renewed) = renewed {
            *channel = Arc::new(renewed);
            let old = std::mem::replace(&mut self.registry.lock().channel, Arc::clone(channel));
            drop(old);
            // The kernel wakes nobody for the events that have moved.
            self.is_suspect.store(true, Ordering::Release);
            self.timers.notifier.notify();
        }
    }

    /// After a `setuid` no thread can use the old channel, but ids can be moved out of it.
    fn renew(&self) -> Result<EventChannel> {
        let channel = EventChannel::open()?;
        let event = EpollEvent::new(EpollFlags::EPOLLIN, CHANNEL);
        self.epoll.add(channel.as_fd(), event).map_err(|errno| Error::os(START, errno as i32))?;
        self.quick.adopt().and_then(|()| self.slow.adopt()).map_err(|error| Error::io(START, error))?;
        self.is_renewed.store(true, Ordering::Release);
        Ok(channel)
    }
}

fn rounded_up(timeout: Option<Duration>) -> EpollTimeout {
    let Some(timeout) = timeout else { return EpollTimeout::NONE };
    EpollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(EpollTimeout::MAX)
}
