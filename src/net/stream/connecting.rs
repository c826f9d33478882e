//! A connect that goes on while its caller does other things.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::handshake::for_streams;
use super::socket::Socket;
use crate::net::bound::Bound;
use crate::net::config::Config;
use crate::net::conn::Watch;
use crate::net::dial;
use crate::net::reactor::{Interest, Waiter, Waiters, spawn_task};
use crate::process::Epoch;
use crate::sync::Mutex;
use crate::{Address, Error, Result};

/// A connect in the background. Dropping it withdraws the request, or closes the stream.
#[derive(Debug)]
pub struct Connecting(Arc<Shared>, Epoch);

#[derive(Debug, Default)]
struct Shared {
    stage: Mutex<Stage>,
    waiters: Arc<Waiters>,
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Dialling,
    Done(Result<Socket>),
    /// The outcome was taken, or nobody wants it.
    Over,
}

impl Connecting {
    /// Starts to connect, within the config's `connect_timeout`. Every failure is an outcome.
    pub fn start(from: Option<Bound>, peer: Address, config: &Config) -> Self {
        let shared = Arc::new(Shared::default());
        match for_streams(config).and_then(|config| dial::begin(from, peer, &config)) {
            Ok((executor, dial)) => {
                spawn_task(executor, Arc::clone(&shared).run(async { dial.await.map(Socket) }))
            }
            Err(error) => *shared.stage.lock() = Stage::Done(Err(error)),
        }
        Self(shared, Epoch::current())
    }

    /// The outcome, once.
    pub fn try_finish(&self) -> Option<Result<Socket>> {
        if self.1.is_inherited() {
            return Some(Err(Error::inherited("connect")));
        }
        let mut stage = self.0.stage.lock();
        match std::mem::replace(&mut *stage, Stage::Over) {
            Stage::Done(outcome) => Some(outcome),
            other => {
                *stage = other;
                None
            }
        }
    }

    /// Watches for the outcome. It is also ready if another thread has taken that.
    pub fn watch(&self, waker: &Waker) -> Result<Watch> {
        if self.1.is_inherited() {
            return Err(Error::inherited("connect"));
        }
        let stage = self.0.stage.lock();
        Ok(Watch::unless(!matches!(*stage, Stage::Dialling), &self.0.waiters, waker))
    }
}

impl Shared {
    async fn run(self: Arc<Self>, dial: impl Future<Output = Result<Socket>>) {
        let (mut dial, mut waiter) = (pin!(dial), Waiter::default());
        let outcome = std::future::poll_fn(|cx| {
            let stage = self.stage.lock();
            waiter.register(&self.waiters, Interest::CLOSE, cx.waker());
            let is_wanted = matches!(*stage, Stage::Dialling);
            drop(stage);
            if is_wanted { dial.as_mut().poll(cx).map(Some) } else { Poll::Ready(None) }
        });
        let Some(outcome) = outcome.await else { return };
        drop(waiter);
        let mut stage = self.stage.lock();
        if matches!(*stage, Stage::Dialling) {
            *stage = Stage::Done(outcome);
        }
        drop(stage);
        self.waiters.wake_all();
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            let stage = std::mem::replace(&mut *self.0.stage.lock(), Stage::Over);
            self.0.waiters.wake_all();
            drop(stage);
        }
    }
}
