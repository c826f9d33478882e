//! The requests that wait for the application.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::ACCEPT;
use crate::cm::{Event, EventKind, Request};
use crate::net::runtime::{Disposal, Handler, Lane, Runtime, Ticket, Waiters};
use crate::sync::Mutex;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Lobby {
    limit: usize,
    runtime: Runtime,
    waiting: Mutex<Waiting>,
    pub waiters: Arc<Waiters>,
}

#[derive(Debug, Default)]
struct Waiting {
    requests: VecDeque<Request>,
    end: Option<Error>,
}

impl Lobby {
    /// It rejects the requests that find `limit` others waiting.
    pub fn new(limit: usize, runtime: Runtime) -> Self {
        Self { limit, runtime, waiting: Mutex::default(), waiters: Arc::default() }
    }

    /// The oldest request, or why none will come.
    pub fn poll_request(&self, ticket: &mut Ticket, waker: &Waker) -> Poll<Result<Request>> {
        // First, so that no wake-up for another request goes to a waiter that is leaving with this one.
        ticket.withdraw();
        let mut waiting = self.waiting.lock();
        match (waiting.requests.pop_front(), &waiting.end) {
            (Some(request), _) => Poll::Ready(Ok(request)),
            (None, Some(error)) => Poll::Ready(Err(error.clone())),
            (None, None) => {
                ticket.enlist(&self.waiters, waker);
                Poll::Pending
            }
        }
    }

    pub fn has_requests(&self) -> bool {
        !self.waiting.lock().requests.is_empty()
    }

    /// Gives the requests, to be rejected.
    pub fn close(&self, error: Error) -> VecDeque<Request> {
        let mut waiting = self.waiting.lock();
        waiting.end.get_or_insert(error);
        let requests = std::mem::take(&mut waiting.requests);
        drop(waiting);
        self.waiters.wake_all();
        requests
    }
}

impl Handler for Lobby {
    fn handle(&self, event: Event) {
        if let Some(error) = event.error().filter(|_| event.kind() == EventKind::DeviceRemoved) {
            return self.fail(error.during(ACCEPT));
        }
        let Some(request) = event.into_request() else { return };
        let mut waiting = self.waiting.lock();
        if waiting.end.is_some() || waiting.requests.len() >= self.limit {
            drop(waiting);
            return drop(request);
        }
        waiting.requests.push_back(request);
        drop(waiting);
        // A thread that is woken is sure to look. A future may never be polled again.
        if self.runtime == Runtime::Blocking { self.waiters.wake_one() } else { self.waiters.wake_all() }
    }

    fn fail(&self, error: Error) {
        drop(Disposal::new(self.close(error), Lane::Quick));
    }
}
