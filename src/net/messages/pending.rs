//! Waiting for operations.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::operations::Outcome;
use super::state::Messages;
use crate::deadline::Deadline;
use crate::net::conn::{Conn, State, Wait, Watch};
use crate::net::proto::lifecycle::LAST_ACKNOWLEDGEMENTS;
use crate::net::reactor::{Call, Interest, Parker};
use crate::verbs::{Buffer, Completion, WorkError};
use crate::{Error, ErrorKind, Result};

const FINISH: &str = "finish the operation";

/// An operation with its index among those that the caller gave, and its key.
type Unfinished<'a> = (usize, &'a Pending, usize);

/// Posted work. Dropping it lets the work run on. If it then fails, a flush or the close reports that.
pub struct Pending {
    conn: Arc<Conn<Messages>>,
    /// `None` once the outcome is taken.
    key: Option<usize>,
}

impl Pending {
    pub(super) fn new(conn: &Arc<Conn<Messages>>, key: usize) -> Self {
        Self { conn: Arc::clone(conn), key: Some(key) }
    }

    pub async fn wait(&mut self) -> Result<Completion, WorkError> {
        self.finish(FINISH).await.unwrap_or_else(|error| Err(WorkError::from_parts(error, None)))
    }

    pub fn try_wait(&mut self) -> Result<Option<Completion>, WorkError> {
        if self.conn.config.receive_count() == 0 {
            // The descriptor starts out readable for a `try_recv`, which such a connection refuses.
            self.conn.withdraw(Call::Read);
        }
        let attempt = |key| self.conn.try_now(FINISH, Call::Finish(key), |state| take(state, key, FINISH));
        let outcome = self.key().and_then(attempt);
        outcome
            .map_err(|error| WorkError::from_parts(error, None))?
            .map(|outcome| self.conclude(outcome))
            .transpose()
    }

    /// The outer error is of the wait, and leaves the work posted.
    pub(super) async fn finish(&mut self, operation: &'static str) -> Result<Result<Completion, WorkError>> {
        self.finish_within(operation, self.conn.config.io_timeout).await
    }

    pub(super) async fn finish_within(
        &mut self,
        operation: &'static str,
        timeout: Option<Duration>,
    ) -> Result<Result<Completion, WorkError>> {
        let key = self.key()?;
        self.conn.withdraw(Call::Finish(key));
        let wait = Wait { timeout, ..self.conn.wait(operation, Interest::operation(key)) };
        let outcome = self.conn.until(wait, |state| take(state, key, operation)).await?;
        Ok(self.conclude(outcome))
    }

    fn key(&self) -> Result<usize> {
        self.key.ok_or_else(|| Error::new(ErrorKind::InvalidState, FINISH, "its outcome was already taken"))
    }

    fn conclude(
        &mut self,
        outcome: Result<Completion, (Error, Option<Buffer>)>,
    ) -> Result<Completion, WorkError> {
        self.key = None;
        outcome.map_err(|(error, buffer)| WorkError::from_parts(self.conn.report(error), buffer))
    }

    /// Those that have an outcome to come, and the earliest of their deadlines.
    fn unfinished<'a>(all: impl Iterator<Item = &'a Self>) -> Result<(Vec<Unfinished<'a>>, Deadline)> {
        let unfinished: Vec<_> =
            all.enumerate().filter_map(|(index, this)| Some((index, this, this.key?))).collect();
        if unfinished.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidState,
                FINISH,
                "no operation has an outcome still to be taken",
            ));
        }
        let timeout = unfinished.iter().filter_map(|(_, this, _)| this.conn.config.io_timeout).min();
        Ok((unfinished, Deadline::after(timeout)))
    }

    /// The index of the first that has an outcome.
    pub fn block_on_any<'a>(all: impl Iterator<Item = &'a Self>) -> Result<usize> {
        let (unfinished, deadline) = Self::unfinished(all)?;
        let parker = Parker::of_this_thread();
        loop {
            let mut watches = Vec::new();
            // Neighbours on one connection share a watch.
            for group in unfinished.chunk_by(|(_, one, _), (_, other, _)| Arc::ptr_eq(&one.conn, &other.conn))
            {
                let mut first = None;
                let interest =
                    group.iter().fold(Interest::NONE, |sum, &(.., key)| sum | Interest::operation(key));
                watches.push(group[0].1.conn.watch(FINISH, interest, &parker.waker(), |state| {
                    first = group.iter().find(|&&(.., key)| is_done(state, key));
                    first.map(drop)
                })?);
                if let Some(&(index, ..)) = first {
                    return Ok(index);
                }
            }
            if deadline.has_passed() {
                return Err(unfinished[0].1.conn.timed_out(FINISH));
            }
            Watch::park(&parker, watches, deadline);
        }
    }

    #[cfg(feature = "tokio")]
    pub async fn any(all: Vec<&Self>) -> Result<usize> {
        use futures_util::StreamExt;
        let mut waits = futures_util::stream::FuturesUnordered::new();
        for (index, this, key) in Self::unfinished(all.into_iter())?.0 {
            let wait = this.conn.wait(FINISH, Interest::operation(key));
            waits.push(this.conn.until(wait, move |state| is_done(state, key).then_some(index)));
        }
        waits.next().await.expect("there is at least one")
    }
}

/// After the end of the connection, work may never complete. Stopping the queue pair then gives its buffer back.
fn is_done(state: &mut State<Messages>, key: usize) -> bool {
    if state.has_ended() && !state.traffic.operations.is_done(key) {
        state.close(LAST_ACKNOWLEDGEMENTS, false);
    }
    state.traffic.operations.is_done(key)
}

fn take(
    state: &mut State<Messages>,
    key: usize,
    operation: &'static str,
) -> Option<Result<Completion, (Error, Option<Buffer>)>> {
    let buffer = match is_done(state, key).then(|| state.traffic.operations.take(key))?? {
        Outcome::Completed(completion) => match completion.result() {
            Ok(()) => return Some(Ok(completion)),
            Err(_) if completion.is_flushed() => completion.into_buffer(),
            Err(error) => {
                // This is the cause of the end, which has thereby been reported.
                state.end_error(operation);
                return Some(Err((error, completion.into_buffer())));
            }
        },
        Outcome::Aborted(buffer) => buffer,
    };
    Some(Err((flushed(state.end_error(operation)), buffer)))
}

/// The error for work that ran into the end.
pub fn flushed(end: Error) -> Error {
    let kind = match end.kind() {
        ErrorKind::Disconnected | ErrorKind::DeviceRemoved | ErrorKind::ConnectionAborted => end.kind(),
        _ => ErrorKind::ConnectionReset,
    };
    let cause = format!("the work was flushed, because the connection has ended: {}", end.cause());
    end.because(kind, cause)
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.conn.withdraw(Call::Finish(key));
            drop(self.conn.enter(FINISH).map(|mut state| state.traffic.operations.abandon(key)));
        }
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.key.is_some() { "Pending" } else { "Finished" })
    }
}
