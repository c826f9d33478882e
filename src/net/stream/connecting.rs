//! A connect that goes on while its caller does other things.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::watch::Watch;
use super::{Socket, for_streams};
use crate::net::bound::Bound;
use crate::net::runtime::{Lane, Runtime, Ticket, Waiters, spawn_task};
use crate::net::target::Target;
use crate::net::{Config, dial};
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
        let (shared, config) = (Arc::new(Shared::default()), for_streams(config));
        let dial = async move {
            match from {
                Some(bound) => dial::connect_from(bound, peer, &config, Runtime::Blocking).await,
                None => dial::connect(Ok(Target::Addresses(vec![peer])), &config, Runtime::Blocking).await,
            }
            .map(Socket)
        };
        spawn_task(Arc::clone(&shared).run(dial));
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
        let (mut dial, mut ticket) = (pin!(dial), Ticket::default());
        let outcome = std::future::poll_fn(|cx| {
            ticket.enlist(&self.waiters, cx.waker());
            let is_wanted = matches!(*self.stage.lock(), Stage::Dialling);
            if is_wanted { dial.as_mut().poll(cx).map(Some) } else { Poll::Ready(None) }
        });
        let Some(outcome) = outcome.await else { return };
        drop(ticket);
        let mut stage = self.stage.lock();
        if !matches!(*stage, Stage::Dialling) {
            drop(stage);
            // Closing waits for the server.
            return Lane::Slow.spawn(move || drop(outcome));
        }
        *stage = Stage::Done(outcome);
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
