//! One end of a connected stream.

use std::fmt;
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

use super::breakage::as_breakage;
use super::for_streams;
use super::memory::start_of;
use super::traffic::{Rsocket, Session};
use super::watch::Watch;
use crate::cm::{Identifier, PathRecord};
use crate::deadline::Deadline;
use crate::net::link::{Owner, State, Wait};
use crate::net::rsocket::{MapSlot, Readiness, Settings};
use crate::net::runtime::{Runtime, block_on};
use crate::net::target::Target;
use crate::net::{Config, dial};
use crate::verbs::{Access, Region};
use crate::{Address, Error, ErrorKind, Result};

/// A connected stream. Any number of threads may use it at once. Dropping it closes it in good order, which
/// blocks until the peer's device has all that was written.
pub struct Socket(pub(super) Owner<Rsocket>);

/// For the Rust front ends.
impl Socket {
    pub(crate) async fn connect(target: Result<Target>, config: &Config, runtime: Runtime) -> Result<Self> {
        dial::connect(target, &for_streams(config), runtime).await.map(Self)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// Makes the call once, with all that has arrived taken in.
    #[inline]
    pub(crate) fn attempt<V>(
        &self,
        operation: &'static str,
        call: impl FnOnce(&mut Session<'_>) -> Result<V>,
    ) -> Result<V> {
        let mut state = self.0.enter(operation)?;
        state.drain();
        Rsocket::run(&mut state, call).map_err(|error| self.explain(operation, error))
    }

    /// Repeats the call until it no longer would block.
    #[inline]
    pub(crate) async fn wait<V>(
        &self,
        operation: &'static str,
        timeout: Option<Duration>,
        mut call: impl FnMut(&mut Session<'_>) -> Result<Option<V>>,
    ) -> Result<V> {
        let wait = Wait { operation, runtime: self.0.runtime, deadline: Deadline::after(timeout) };
        let outcome = self.0.until(wait, |state| Rsocket::run(state, &mut call).transpose()).await?;
        outcome.map_err(|error| self.explain(operation, error))
    }

    pub(crate) async fn finish(&self) -> Result<()> {
        self.shutdown(Shutdown::Both)?;
        self.0.close().await.map_err(as_breakage)
    }

    #[cold]
    fn explain(&self, operation: &'static str, error: Error) -> Error {
        self.0.addressed(error.during(operation))
    }

    pub(crate) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name).field("local", &self.local_addr()).field("peer", &self.peer_addr()).finish()
    }
}

impl Socket {
    /// Reads what has arrived. `Some(0)` is the end of the stream, and `None` would block.
    pub fn try_read(&self, into: &mut [IoSliceMut<'_>]) -> Result<Option<usize>> {
        self.attempt("read", |session| session.read_vectored(into))
    }

    /// Like [`Self::try_read`], leaving the bytes where they are.
    pub fn try_peek(&self, into: &mut [u8]) -> Result<Option<usize>> {
        self.attempt("peek", |session| session.peek(into))
    }

    /// Sends as much as there is room for. `None` would block.
    pub fn try_write(&self, slices: &[IoSlice<'_>]) -> Result<Option<usize>> {
        self.attempt("write", |session| session.write_vectored(slices))
    }

    /// Like [`Self::try_write`], into what the peer has mapped at `offset`. It stops short where the
    /// mappings end, and fails with `EINVAL` if none holds `offset`.
    pub fn try_write_mapped(&self, bytes: &[u8], offset: u64) -> Result<Option<usize>> {
        self.attempt("write", |Session { machine, wire, .. }| machine.write_mapped(wire, bytes, offset))
    }

    /// What `poll` would say now.
    pub fn readiness(&self) -> Result<Readiness> {
        self.attempt("poll", |session| Ok(session.machine().readiness()))
    }

    /// Watches for a readiness that `is_wanted`.
    pub fn watch(&self, waker: &Waker, is_wanted: impl Fn(Readiness) -> bool) -> Result<Watch> {
        drop(self.0.enter("poll")?);
        let check = |state: &mut State<Rsocket>| {
            is_wanted(Rsocket::run(state, |session| session.machine().readiness())).then_some(())
        };
        Ok(Watch::on_link(&self.0, waker, check))
    }

    /// Watches for a shutdown of writing, and all before it, to have reached the peer's device or failed.
    pub fn watch_flush(&self, waker: &Waker) -> Result<Watch> {
        drop(self.0.enter("flush")?);
        let check =
            |state: &mut State<Rsocket>| Rsocket::run(state, |session| session.is_flushed()).then_some(());
        Ok(Watch::on_link(&self.0, waker, check))
    }

    /// Whether the connection ended with a disconnect rather than a fault. A stream that broke in this way was
    /// abandoned by its peer, as when that process exits.
    pub fn is_disconnected(&self) -> bool {
        const USE: &str = "use the stream";
        let state = self.0.enter(USE);
        state.is_ok_and(|state| state.has_ended() && state.end_error(USE).kind() == ErrorKind::Disconnected)
    }

    /// The connection's paths. There are none on iWARP, or once it is released.
    pub fn paths(&self) -> Result<Vec<PathRecord>> {
        self.0.enter("get the paths")?.id().map_or(Ok(Vec::new()), Identifier::paths)
    }

    /// Why the stream broke, if it did. It stays.
    pub fn error(&self) -> Option<Error> {
        self.attempt("use the stream", |session| session.outcome()).err()
    }

    /// How many bytes wait to be read.
    pub fn available(&self) -> Result<usize> {
        self.attempt("poll", |session| Ok(session.machine().available()))
    }

    /// Ends one direction or both, without waiting. It does nothing to a stream that has broken.
    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        let mut state = self.0.enter("shut down the stream")?;
        state.drain();
        Rsocket::run(&mut state, |Session { machine, wire, .. }| machine.shutdown(wire, how));
        state.touch();
        Ok(())
    }

    /// Closes it as a drop would, also while others hold it, and tells whether the stream broke first.
    pub fn close(&self) -> Result<()> {
        block_on(self.finish())
    }

    /// Probes the peer at this interval, or no longer.
    pub fn set_keep_alive(&self, interval: Option<Duration>) -> Result<()> {
        self.0.set_keep_alive(interval)
    }

    /// The sizes in effect.
    pub fn settings(&self) -> Result<Settings> {
        Ok(self.0.enter("get the stream's sizes")?.traffic.plan.settings())
    }

    /// Registers `memory` and lets the peer write to it, as the offsets from `offset` on. It never blocks.
    ///
    /// # Safety
    /// `memory` must stay valid for reads and writes until the [`Mapping`] is gone, and no reference to it
    /// may be live until then.
    pub unsafe fn map(&self, memory: NonNull<[u8]>, offset: u64) -> Result<Mapping> {
        // SAFETY: the caller's promise. No work of ours holds the region, so it goes with the mapping.
        let region = unsafe { Region::from_raw_parts(&self.0.pd, memory, Access::REMOTE_WRITE, ()) }?;
        let (start, len) = (start_of(&region), region.len());
        let slot = self
            .attempt("map a buffer", |Session { machine, wire, .. }| machine.map(wire, offset, start, len))?;
        Ok(Mapping { slot, _region: region })
    }

    /// Frees the mapping's entry in the peer's table, and deregisters its memory.
    pub fn unmap(&self, mapping: Mapping) {
        if let Ok(mut state) = self.0.enter("unmap a buffer") {
            Rsocket::run(&mut state, |session| session.machine.unmap(mapping.slot));
            state.touch();
        }
    }

    /// This end's address.
    pub fn local_addr(&self) -> Address {
        self.0.facts.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Address {
        self.0.facts.peer
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // The link's owner goes on to flush and disconnect.
        let _ = self.shutdown(Shutdown::Both);
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("Socket", f)
    }
}

/// Memory that the peer may write. Dropping it deregisters that; only [`Socket::unmap`] frees its entry.
#[derive(Debug)]
pub struct Mapping {
    slot: MapSlot,
    _region: Region,
}

#[cfg(feature = "tokio")]
mod with_tokio {
    use std::task::{Context, Poll, ready};

    use super::*;
    use crate::net::link::Spin;
    use crate::net::runtime::Ticket;

    /// One direction's wait, between its polls.
    #[derive(Default)]
    pub struct Polling {
        ticket: Ticket,
        spin: Option<Spin>,
    }

    impl Socket {
        /// [`Self::wait`], for the traits that poll.
        pub(crate) fn poll<V>(
            &self,
            cx: &mut Context<'_>,
            polling: &mut Polling,
            operation: &'static str,
            mut call: impl FnMut(&mut Session<'_>) -> Result<Option<V>>,
        ) -> Poll<Result<V>> {
            drop(self.0.enter(operation)?);
            // A stream that is always ready must not starve other tasks.
            let budget = ready!(tokio::task::coop::poll_proceed(cx));
            let spin = polling.spin.get_or_insert_with(|| Spin::new(self.0.config.busy_poll));
            let mut check = |state: &mut State<Rsocket>| Rsocket::run(state, &mut call).transpose();
            let outcome = ready!(self.0.poll_until(cx, &mut polling.ticket, spin, &mut check));
            budget.made_progress();
            polling.spin = None;
            Poll::Ready(outcome.map_err(|error| self.explain(operation, error)))
        }
    }
}
#[cfg(feature = "tokio")]
pub use with_tokio::Polling;
