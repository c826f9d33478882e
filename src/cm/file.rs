//! A channel's open file, as its ids share it, and the kernel's handles on that file.

use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;

use super::table::Table;
use crate::process::Epoch;
use crate::sync::Mutex;
use crate::ucma_abi::{Backend, Call, Command, DestroyId, Errno, Exchange, GetEvent, Kernel, MigrateId};
use crate::{Error, ErrorKind, Result};

/// One open file of the device. It closes when the channel, its ids and its unread batches are all gone.
#[derive(Debug)]
pub(crate) struct ChannelFile {
    pub kernel: Backend,
    pub table: Arc<Table>,
    epoch: Epoch,
    /// Descriptors that listeners have migrated from. Requests that were queued then came along,
    /// but their children stayed behind, and would die if the old descriptor closed.
    predecessors: Mutex<Vec<Backend>>,
}

impl ChannelFile {
    pub fn new(kernel: Backend, table: Arc<Table>) -> Arc<Self> {
        Arc::new(Self { kernel, table, epoch: Epoch::current(), predecessors: Mutex::default() })
    }

    /// After a fork, the ids are the parent's, and a lock may be held by a thread that is not here.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.epoch.is_inherited()
    }

    #[inline]
    pub fn check(&self, operation: &'static str) -> Result<()> {
        if self.is_inherited() { Err(Error::inherited(operation)) } else { Ok(()) }
    }

    #[inline]
    pub fn execute<C: Command>(&self, command: C) -> Result<C::Reply, Errno> {
        let mut exchange = Exchange::new(command);
        self.call(exchange.call())?;
        Ok(exchange.reply)
    }

    #[inline(always)]
    pub fn call(&self, call: Call<'_>) -> Result<(), Errno> {
        #[cfg(feature = "tracing")]
        let command = call.name();
        let outcome = self.kernel.call(call);
        trace!(command, errno = outcome.err(), "command");
        outcome
    }

    /// The count of calls that succeeded, or the errno of the first.
    #[inline(always)]
    pub fn batch<const N: usize>(&self, calls: [Call<'_>; N]) -> Result<usize, Errno> {
        #[cfg(feature = "tracing")]
        let commands = calls.each_ref().map(Call::name);
        let outcome = self.kernel.batch(calls);
        #[cfg(feature = "tracing")]
        for &command in &commands[..outcome.unwrap_or(1)] {
            trace!(command, errno = outcome.err(), batched = true, "command");
        }
        outcome
    }

    /// The count of slots that now hold an event.
    pub fn fetch(&self, slots: &mut [Exchange<GetEvent>]) -> Result<usize, Errno> {
        let outcome = self.kernel.fetch(slots);
        trace!(command = GetEvent::NAME, errno = outcome.err(), events = outcome.ok(), "command");
        match outcome {
            Err(libc::EAGAIN) => Ok(0),
            outcome => outcome,
        }
    }

    /// Moves an id here from `old`.
    pub fn take_from(&self, old: &dyn Kernel, handle: u32) -> Result<(), Errno> {
        self.execute(MigrateId { response: 0, id: handle, fd: old.as_fd().as_raw_fd() as u32 }).map(drop)
    }

    /// Must come before a listener migrates here from `old`.
    pub fn expect_children_of(&self, old: &Self) {
        let mut theirs = old.predecessors.lock().clone();
        theirs.push(old.kernel.clone());
        let mut predecessors = self.predecessors.lock();
        for predecessor in &theirs {
            if !predecessors.iter().chain([&self.kernel]).any(|known| ptr::addr_eq(&**known, &**predecessor))
            {
                predecessors.push(predecessor.clone());
            }
        }
    }

    /// Takes ownership of a request's child.
    pub(super) fn adopt(self: &Arc<Self>, number: u32) -> IdHandle {
        IdHandle { file: self.bring_child(number), number }
    }

    /// Fetches a request's child from wherever its listener left it, and returns where it is now.
    fn bring_child(self: &Arc<Self>, child: u32) -> Arc<Self> {
        let predecessors = self.predecessors.lock().clone();
        for predecessor in predecessors {
            match self.take_from(&*predecessor, child) {
                Ok(()) => break,
                // Its device is gone, so it cannot move, and has to be destroyed where it is.
                Err(libc::ENXIO) => return Self::new(predecessor, Arc::clone(&self.table)),
                Err(_) => {}
            }
        }
        Arc::clone(self)
    }
}

/// The meaning of an errno that any command can give.
pub(super) fn command_error(operation: &'static str, errno: Errno) -> Error {
    let error = Error::os(operation, errno);
    match errno {
        libc::EACCES => error.because(
            ErrorKind::ProcessChanged,
            "the channel was opened before a fork or a change of credentials such as setuid; open a new one",
        ),
        _ => error,
    }
}

/// The sole owner of a kernel id. The kernel reuses a freed handle at once, so a command must not
/// start after the destroy has: commands borrow this, and only its drop destroys.
pub(super) struct IdHandle {
    pub file: Arc<ChannelFile>,
    pub number: u32,
}

impl Drop for IdHandle {
    fn drop(&mut self) {
        if !self.file.is_inherited() {
            // It fails only after a change of credentials. The id then dies with the descriptor.
            let _ = self.file.execute(DestroyId { response: 0, id: self.number, reserved: 0 });
        }
    }
}
