//! One end of a connected stream.

use std::fmt;
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Duration;

use super::breakage::as_breakage;
use super::handshake::for_streams;
use super::memory::start_of;
use super::traffic::{Rsocket, Session};
use crate::cm::{Identifier, PathRecord};
use crate::net::config::{Config, SHORTEST_KEEP_ALIVE};
use crate::net::conn::{Owner, State, Traffic, Wait, Watch};
use crate::net::dial;
use crate::net::proto::lifecycle::{Delivery, End};
use crate::net::proto::rsocket::{MOST_COPIED, MapSlot, Readiness, Settings};
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::{Call, Interest, Runtime, block_on};
use crate::net::target::Target;
use crate::verbs::{Access, Region};
use crate::{Address, Error, Result};

/// A stream has only one next byte, so any write repeats the last.
const WRITE: Call = Call::Write(0);

/// A connected stream. Any number of threads may use it at once. Dropping it closes it in good order.
pub struct Socket(pub(super) Owner<Rsocket>);

/// For the Rust front ends.
impl Socket {
    pub(crate) async fn connect(target: Result<Target>, config: &Config, runtime: Runtime) -> Result<Self> {
        dial::connect(target, &for_streams(config)?, runtime).await.map(Self)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// The usual case of a read, if it applies.
    pub(crate) fn read_now(&self, into: &mut [u8]) -> Option<usize> {
        self.0.enter_quietly()?.traffic.read_at_once(into)
    }

    /// The same for a write of all the bytes. Tells whether it applied.
    pub(crate) fn write_now(&self, bytes: &[u8]) -> bool {
        self.0.withdraw(WRITE);
        let Some(mut state) = self.0.enter_quietly() else { return false };
        state.parts_unchecked().is_some_and(|(stream, rings)| stream.write_at_once(rings, bytes))
    }

    /// Makes the call once, with all that has arrived taken in.
    fn attempt<V>(
        &self,
        operation: &'static str,
        call: impl FnOnce(&mut Session<'_>) -> Result<V>,
    ) -> Result<V> {
        let mut state = self.0.enter(operation)?;
        state.touch();
        state.drive();
        let outcome = Rsocket::run(&mut state, call);
        drop(state);
        outcome.map_err(|error| self.explain(operation, error))
    }

    /// Makes a call that may find nothing to do. The descriptor then tells when to try again.
    #[inline]
    pub(crate) fn try_now<V>(
        &self,
        operation: &'static str,
        interest: Interest,
        mut call: impl FnMut(&mut Session<'_>) -> Result<Option<V>>,
    ) -> Result<Option<V>> {
        let kind = if interest == Interest::READ { Call::Read } else { WRITE };
        let outcome = self.0.try_now(operation, kind, |state| check(state, interest, &mut call))?;
        outcome.transpose().map_err(|error| self.explain(operation, error))
    }

    /// Repeats the call until it no longer would block.
    pub(crate) fn block<V>(
        &self,
        operation: &'static str,
        interest: Interest,
        timeout: Option<Duration>,
        mut call: impl FnMut(&mut Session<'_>) -> Result<Option<V>>,
    ) -> Result<V> {
        let wait = Wait { operation, interest, timeout, attempt: None };
        let outcome = self.0.block_until(wait, &mut |state| check(state, interest, &mut call))?;
        outcome.map_err(|error| self.explain(operation, error))
    }

    /// [`Self::block`], for a task.
    #[cfg(feature = "tokio")]
    pub(crate) async fn wait<V>(
        &self,
        operation: &'static str,
        interest: Interest,
        timeout: Option<Duration>,
        mut call: impl FnMut(&mut Session<'_>) -> Result<Option<V>>,
    ) -> Result<V> {
        let wait = Wait { operation, interest, timeout, attempt: None };
        let outcome = self.0.until(wait, |state| check(state, interest, &mut call)).await?;
        outcome.map_err(|error| self.explain(operation, error))
    }

    pub(crate) async fn finish(&self) -> Result<()> {
        self.shutdown(Shutdown::Both)?;
        self.0.close().await.map_err(as_breakage)
    }

    pub(crate) fn abort(&self) {
        self.0.abort();
    }

    /// Follows the drop of one of several handles, which may be the one that `writes`.
    pub(crate) fn leave(&self, writes: bool) {
        if std::thread::panicking() {
            self.0.abandon(!writes);
        } else if writes {
            let _ = self.shutdown(Shutdown::Write);
        }
    }

    pub(crate) fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.poll_fd()
    }

    #[cold]
    fn explain(&self, operation: &'static str, error: Error) -> Error {
        self.0.report(error.during(operation))
    }

    pub(crate) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe(name, f)
    }
}

/// A call that can go on needs no completions.
#[inline]
fn check<V>(
    state: &mut State<Rsocket>,
    interest: Interest,
    call: &mut impl FnMut(&mut Session<'_>) -> Result<Option<V>>,
) -> Option<Result<V>> {
    if interest == Interest::WRITE && Rsocket::is_congested(state) {
        state.drive();
    }
    Rsocket::run(state, |session| call(session)).transpose()
}

/// Whether a shutdown of writing, and all before it, has reached the peer's device or never will.
fn is_flushed(state: &mut State<Rsocket>) -> bool {
    let (is_flushed, is_closed) =
        Rsocket::run(state, |session| (session.machine.is_flushed(), session.machine.is_closed()));
    let delivery = |state: &mut State<Rsocket>| state.verify(state.traffic.progress().sent, is_closed);
    is_flushed && !matches!(delivery(state).map_err(|error| state.fail(error)), Ok(Delivery::InFlight))
}

impl Socket {
    /// Reads what has arrived. `Some(0)` is the end of the stream, and `None` would block.
    pub fn try_read(&self, into: &mut [IoSliceMut<'_>]) -> Result<Option<usize>> {
        let mut len = self.attempt("read", |session| session.read_vectored(into))?;
        if let Some(len @ MOST_COPIED..) = &mut len {
            let mut rest: Vec<_> = into.iter_mut().map(|slice| IoSliceMut::new(slice)).collect();
            let (mut rest, mut step) = (&mut rest[..], *len);
            while step >= MOST_COPIED {
                IoSliceMut::advance_slices(&mut rest, step);
                step =
                    self.attempt("read", |session| session.read_vectored(rest)).ok().flatten().unwrap_or(0);
                *len += step;
            }
        }
        Ok(len)
    }

    /// Like [`Self::try_read`], leaving the bytes where they are.
    pub fn try_peek(&self, into: &mut [u8]) -> Result<Option<usize>> {
        self.attempt("peek", |session| session.peek(into))
    }

    /// Sends as much as there is room for. `None` would block.
    pub fn try_write(&self, slices: &[IoSlice<'_>]) -> Result<Option<usize>> {
        let mut len = self.attempt("write", |session| session.write(Unsent::new(slices)))?;
        // C programs take a short count to mean that nothing more is to be had, so the machine's pauses stay hidden.
        if let Some(len @ MOST_COPIED..) = &mut len {
            let mut rest = slices.to_vec();
            let (mut rest, mut step) = (&mut rest[..], *len);
            while step >= MOST_COPIED {
                IoSlice::advance_slices(&mut rest, step);
                step = self
                    .attempt("write", |session| session.write(Unsent::new(rest)))
                    .ok()
                    .flatten()
                    .unwrap_or(0);
                *len += step;
            }
        }
        Ok(len)
    }

    /// Like [`Self::try_write`], into what the peer has mapped at `offset`. It may stop short, as it does where the
    /// mappings end, and fails with `EINVAL` if none holds `offset`.
    pub fn try_write_mapped(&self, bytes: &[u8], offset: u64) -> Result<Option<usize>> {
        self.attempt("write", |session| session.write_mapped(bytes, offset))
    }

    /// What `poll` would say now.
    pub fn readiness(&self) -> Result<Readiness> {
        self.attempt("poll", |session| Ok(session.readiness()))
    }

    /// Watches for a readiness that `is_wanted`.
    pub fn watch(&self, waker: &Waker, is_wanted: impl Fn(Readiness) -> bool) -> Result<Watch> {
        // Asking it spares a reader the wake-ups of a writer, and the other way round.
        let nothing = Readiness::default();
        let writable = Readiness { writable: true, mapped_writable: true, ..nothing };
        let mut interest = Interest::FLUSH;
        if is_wanted(writable) {
            interest |= Interest::WRITE;
        }
        if is_wanted(Readiness { readable: true, read_closed: true, ..nothing }) {
            interest |= Interest::READ;
        }
        let check = |state: &mut State<Rsocket>| {
            is_wanted(Rsocket::run(state, |session| session.readiness())).then_some(())
        };
        self.0.watch("poll", interest, waker, check)
    }

    /// Watches for a shutdown of writing, and all before it, to have reached the peer's device or failed.
    pub fn watch_flush(&self, waker: &Waker) -> Result<Watch> {
        self.0.watch("flush", Interest::FLUSH, waker, |state| is_flushed(state).then_some(()))
    }

    /// Whether the stream broke by a disconnect that may have been a normal exit. rdma-core's rsockets say no
    /// goodbye unless they are closed.
    pub fn is_disconnected(&self) -> bool {
        let state = self.0.enter("use the stream");
        state.is_ok_and(|state| {
            matches!(state.end(), Some(End::Disconnected)) && state.traffic.peer_byte.is_none()
        })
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
        self.attempt("poll", |session| Ok(session.available()))
    }

    /// Ends one direction or both, without waiting. It does nothing to a stream that has broken.
    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        let mut state = self.0.enter("shut down the stream")?;
        state.drive();
        Rsocket::run(&mut state, |session| session.shutdown(how));
        state.notify(Interest::ALL);
        Ok(())
    }

    /// Closes it, also while others hold it, and tells whether the stream broke first.
    pub fn close(&self) -> Result<()> {
        block_on(self.finish())
    }

    /// Probes the peer at this interval, or no longer while the stream is idle.
    pub fn set_keep_alive(&self, interval: Option<Duration>) -> Result<()> {
        self.0
            .enter("set the keep-alive")?
            .set_keep_alive(interval.map(|interval| interval.max(SHORTEST_KEEP_ALIVE)));
        Ok(())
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
            state.notify(Interest::WRITE);
        }
    }

    /// This end's address.
    pub fn local_addr(&self) -> Address {
        self.0.info.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Address {
        self.0.info.peer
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
    use std::task::{Context, Poll};

    use super::*;
    use crate::net::conn::Polling;

    /// [`Socket::wait`], for the traits that poll.
    impl Socket {
        pub(crate) fn poll<V>(
            &self,
            cx: &mut Context<'_>,
            polling: &mut Polling,
            (operation, interest): (&'static str, Interest),
            mut call: impl FnMut(&mut Session<'_>) -> Result<Option<V>>,
        ) -> Poll<Result<V>> {
            let wait = self.0.wait(operation, interest);
            let outcome =
                self.0.poll_until(cx, polling, wait, &mut |state| check(state, interest, &mut call))?;
            outcome.map_err(|error| self.explain(operation, error))
        }

        pub(crate) fn poll_flushed(&self, cx: &mut Context<'_>, polling: &mut Polling) -> Poll<Result<()>> {
            let wait = self.0.wait("shut down the stream", Interest::FLUSH);
            let mut check = |state: &mut State<Rsocket>| {
                is_flushed(state).then(|| Rsocket::run(state, |session| session.outcome()))
            };
            self.0
                .poll_until(cx, polling, wait, &mut check)?
                .map_err(|error| self.explain(wait.operation, error))
        }
    }
}
