//! Keeping a client whose `accept` is cancelled while it is being answered.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::Caller;
use crate::cm::AnswerError;
use crate::net::link::{Owner, Traffic};
use crate::net::runtime::Waiters;
use crate::sync::Mutex;
use crate::{Error, Result};

pub type Answer<T> = Pin<Box<dyn Future<Output = Result<Owner<T>, AnswerError<Caller>>> + Send>>;

/// Answers that were in progress when their `accept` was cancelled.
pub struct Unclaimed<T: Traffic>(Mutex<Vec<Answer<T>>>);

impl<T: Traffic> Default for Unclaimed<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Traffic> Unclaimed<T> {
    pub(super) fn take(&self) -> Option<Answer<T>> {
        self.0.lock().pop()
    }

    /// Awaits `answer`. If this is cancelled, the answer waits here, and `waiters` are told.
    pub(super) async fn finish(&self, answer: Answer<T>, waiters: &Waiters) -> Result<Owner<T>> {
        let mut claim = Claim { answer: Some(answer), unclaimed: self, waiters };
        std::future::poll_fn(|cx| claim.poll(cx)).await.map_err(Error::from)
    }
}

struct Claim<'a, T: Traffic> {
    answer: Option<Answer<T>>,
    unclaimed: &'a Unclaimed<T>,
    waiters: &'a Waiters,
}

impl<T: Traffic> Claim<'_, T> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Owner<T>, AnswerError<Caller>>> {
        let outcome = ready!(self.answer.as_mut().map_or(Poll::Pending, |answer| answer.as_mut().poll(cx)));
        self.answer = None;
        Poll::Ready(outcome)
    }
}

impl<T: Traffic> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        if let Some(answer) = self.answer.take() {
            self.unclaimed.0.lock().push(answer);
            self.waiters.wake_all();
        }
    }
}
