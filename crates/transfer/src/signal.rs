//! Waiting, for threads and for tasks alike.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ucma::Result;

use crate::error::exhausted;

/// A destructor must still be able to stop a transfer after a panic, so poison is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new()
        .name(name.into())
        .spawn(work)
        .map(drop)
        .map_err(|error| exhausted("start a thread", error))
}

/// Those who wait for one thing.
#[derive(Debug, Default)]
pub struct Waiters(Vec<Waker>);

impl Waiters {
    pub fn add<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self.0.iter().any(|waker| waker.will_wake(cx.waker())) {
            self.0.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Takes over `others`, to wake them when no lock is held.
    pub fn take(&mut self, others: &mut Self) {
        self.0.append(&mut others.0);
    }

    pub fn wake(self) {
        self.0.into_iter().for_each(Waker::wake);
    }
}

/// A value that comes once.
#[derive(Debug)]
pub struct Signal<T>(Mutex<(Option<T>, Waiters)>);

impl<T: Clone> Signal<T> {
    pub fn new(value: Option<T>) -> Arc<Self> {
        Arc::new(Self(Mutex::new((value, Waiters::default()))))
    }

    /// Does nothing if it has a value.
    pub fn set(&self, value: T, to_wake: &mut Waiters) {
        let (slot, waiters) = &mut *lock(&self.0);
        slot.get_or_insert(value);
        to_wake.take(waiters);
    }

    pub fn get(&self) -> Option<T> {
        lock(&self.0).0.clone()
    }

    pub fn poll(&self, cx: &Context<'_>) -> Poll<T> {
        let (slot, waiters) = &mut *lock(&self.0);
        slot.clone().map_or_else(|| waiters.add(cx), Poll::Ready)
    }
}

/// Runs a future on this thread.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    loop {
        if let Some(output) = block_for(future.as_mut(), Duration::MAX) {
            return output;
        }
    }
}

/// The same, unless that takes longer than `timeout`.
pub fn block_for<F: Future>(future: F, timeout: Duration) -> Option<F::Output> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    fn new_waker() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    thread_local! {
        /// Always the same, so that waits which time out do not pile up among the waiters.
        static WAKER: Waker = new_waker();
    }

    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| new_waker());
    let deadline = (timeout < Duration::MAX).then(|| Instant::now().checked_add(timeout)).flatten();
    let mut future = pin!(future);
    loop {
        match (future.as_mut().poll(&mut Context::from_waker(&waker)), deadline) {
            (Poll::Ready(output), _) => return Some(output),
            (Poll::Pending, None) => thread::park(),
            (Poll::Pending, Some(deadline)) => {
                thread::park_timeout(
                    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())?,
                );
            }
        }
    }
}
