//! Ids: what they own, and how a command runs on one.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::link::{Link, command_error};
use super::record::{Context, Phase, Record, State};
use super::{Ece, EventChannel, Key, QpType};
use crate::sync::Mutex;
use crate::ucma_abi::{Call, Command, DestroyId, Errno, Exchange};
use crate::{Error, ErrorKind, Result};

/// One end of a connection, a listener, or a member of multicast groups: RDMA's socket.
///
/// Dropping it frees the kernel's id and its port at once, whatever events are held and whoever is
/// fetching, and tells the peer. No event for it is fetched afterwards. The drop never waits for the
/// application. It does wait for the kernel: briefly on InfiniBand and RoCE, and on iWARP until a
/// connect that is still unanswered has an outcome.
///
/// The kernel reuses a freed handle at once, so the drop cannot overlap a call:
///
/// ```compile_fail,E0505
/// fn misuse(id: ucma::cm::Identifier) {
///     let listen = || id.listen(1);
///     drop(id);
///     let _ = listen();
/// }
/// ```
#[doc(alias = "rdma_cm_id", alias = "rdma_destroy_id")]
pub struct Identifier {
    pub(super) handle: Handle,
    pub(super) record: Arc<Record>,
}

/// The sole owner of a kernel id. The kernel reuses a freed handle at once, so a command must not
/// start after the destroy has: commands borrow this, and only its drop destroys.
pub(super) struct Handle {
    pub link: Arc<Link>,
    pub number: u32,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.link.is_inherited() {
            // It fails only after a change of credentials. The id then dies with the descriptor.
            let _ = self.link.execute(DestroyId { response: 0, id: self.number, reserved: 0 });
        }
    }
}

impl Drop for Identifier {
    fn drop(&mut self) {
        self.unlist();
    }
}

/// A command's name in errors, and what it requires of the id.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub name: &'static str,
    pub needs: &'static str,
}

impl Record {
    pub(super) fn listed(link: &Link, qp_type: QpType, is_child: bool, state: State) -> Arc<Self> {
        let record =
            Arc::new(Self { key: link.table.next_key(), qp_type, is_child, state: Mutex::new(state) });
        link.table.list(record.key, &record);
        record
    }
}

impl Identifier {
    pub(super) fn own_child(link: &Arc<Link>, number: u32) -> Handle {
        Handle { link: link.adopt(number), number }
    }

    pub(super) fn of_request(handle: Handle, qp_type: QpType, peer_ece: Option<Ece>) -> Self {
        let state = State { phase: Phase::Requested, peer_ece, ..State::default() };
        Self { record: Record::listed(&handle.link, qp_type, true, state), handle }
    }

    /// The name of this id in its events.
    pub fn key(&self) -> Key {
        self.record.key
    }

    /// The type of queue pair that it is for.
    pub fn qp_type(&self) -> QpType {
        self.record.qp_type
    }

    /// Attaches a value, which events fetched from now on hand back. It replaces any earlier one.
    ///
    /// A context that owns this id would keep both alive for good; give it a `Weak`.
    pub fn set_context(&self, context: Arc<dyn Any + Send + Sync>) {
        let previous = self.update(|state| state.context.replace(context));
        drop(previous);
    }

    /// The attached value, if it is a `T`.
    pub fn context<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let context: Context = self.update(|state| state.context.clone())?;
        context.downcast().ok()
    }

    /// Moves the id to another channel, with the events queued for it, in order.
    ///
    /// The kernel wakes no one for those events, so fetch from `channel` afterwards. A listener cannot
    /// move, because its queued requests would be stranded: migrate before listening.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&mut self, channel: &EventChannel) -> Result<()> {
        if self.phase() == Phase::Listening {
            return Err(self.wrong_state(MIGRATE));
        }
        self.move_to(channel)
    }

    pub(super) fn move_to(&mut self, channel: &EventChannel) -> Result<()> {
        let (old, new) = (&self.handle.link, &channel.link);
        old.check(MIGRATE.name)?;
        new.check(MIGRATE.name)?;
        if Arc::ptr_eq(old, new) {
            return Ok(());
        }
        if self.phase() == Phase::Listening {
            new.expect_children_of(old);
        }
        new.take_from(&*old.kernel, self.handle.number).map_err(|errno| self.error(MIGRATE, errno))?;
        self.handle.link = Arc::clone(new);
        Ok(())
    }

    /// Stops events from reaching this id.
    pub(super) fn unlist(&self) {
        if !self.handle.link.is_inherited() {
            self.handle.link.table.unlist(self.key());
            for group in self.update(|state| std::mem::take(&mut state.groups)).iter() {
                self.handle.link.table.unlist(group.key);
            }
        }
    }

    /// Runs `change` under the record's lock. In a forked child, where that lock may never be
    /// released, it sees a blank state instead, and every command fails.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        if self.handle.link.is_inherited() {
            return on_blank_state(change);
        }
        change(&mut self.record.state.lock())
    }

    pub(super) fn phase(&self) -> Phase {
        self.update(|state| state.phase)
    }

    pub(super) fn advance(&self, phase: Phase) {
        self.update(|state| state.advance(phase));
    }

    pub(super) fn link(&self, operation: Operation) -> Result<&Link> {
        self.handle.link.check(operation.name)?;
        Ok(&self.handle.link)
    }

    #[inline]
    pub(super) fn execute<C: Command>(&self, operation: Operation, command: C) -> Result<C::Reply> {
        let mut exchange = Exchange::new(command);
        self.call(operation, exchange.call()).map(|()| exchange.reply)
    }

    #[inline]
    pub(super) fn call(&self, operation: Operation, call: Call<'_>) -> Result<()> {
        self.link(operation)?.call(call).map_err(|errno| self.error(operation, errno))
    }

    #[cold]
    pub(super) fn error(&self, operation: Operation, errno: Errno) -> Error {
        match errno {
            libc::EINVAL => self.wrong_state(operation),
            _ => self.addressed(command_error(operation.name, errno)),
        }
    }

    #[cold]
    pub(super) fn wrong_state(&self, operation: Operation) -> Error {
        if self.handle.link.is_inherited() {
            return Error::inherited(operation.name);
        }
        if self.phase() == Phase::Removed {
            return self.addressed(Error::os(operation.name, libc::ENXIO));
        }
        let cause = format!("this needs {}, and the id {}", operation.needs, self.phase().describe());
        self.addressed(Error::new(ErrorKind::InvalidState, operation.name, cause).with_errno(libc::EINVAL))
    }

    pub(super) fn addressed(&self, error: Error) -> Error {
        let names = self.update(|state| state.names);
        error.with_local(names.local).with_peer(names.peer)
    }
}

#[cold]
fn on_blank_state<T>(change: impl FnOnce(&mut State) -> T) -> T {
    change(&mut State::default())
}

const MIGRATE: Operation = Operation { name: "migrate the id", needs: "an id that is not a listener" };

impl fmt::Debug for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (phase, names) = self.update(|state| (state.phase, state.names));
        f.debug_struct("Identifier")
            .field("key", &self.key().0)
            .field("phase", &phase)
            .field("local", &names.local)
            .field("peer", &names.peer)
            .finish()
    }
}
