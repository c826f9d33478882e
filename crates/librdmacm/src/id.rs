//! Ids: their state, their creation and their end.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::{mem, ptr};

use ucma::cm::{Identifier, PortSpace, QpType};
use ucma::internal::Epoch;

use crate::abi::{ibv_sa_path_rec, rdma_cm_id};
use crate::acknowledgements::{self, Unacknowledged};
use crate::channel::{CLOSED, Channel};
use crate::device::{Device, Lease};
use crate::entry::{self, Caller, Errno, INVALID, Out, Result, keeping, lock};
use crate::event::{self, Event, Holder};
use crate::handshake::Handshake;
use crate::ibv::{self, Zeroed, ibv_qp_init_attr};
use crate::lookup::Lookup;
use crate::multicast::Join;

/// What a `struct rdma_cm_id *` points to. The program's pointer is one reference, and each event
/// holds another.
#[repr(C)]
pub struct Id {
    public: rdma_cm_id,
    /// What `route.path_rec` points to.
    pub paths: Cell<[ibv_sa_path_rec; 2]>,
    epoch: Epoch,
    this: Weak<Self>,
    /// The channel that a synchronous id owns, or null. A forked child can read it without the lock.
    own_channel: Cell<*const Channel>,
    locked: Mutex<Locked>,
    pub acknowledged: Condvar,
}

// SAFETY: we touch the cells only under the lock, or in calls that C forbids to overlap with any that
// change them. The raw pointers lead to objects that any thread may use.
unsafe impl Send for Id {}
// SAFETY: as above.
unsafe impl Sync for Id {}

/// The lock is held for a whole command, and for the whole handling of an event, so neither meets an
/// id or a queue pair that another thread is destroying.
pub struct Locked {
    /// `None` once the id or its channel is destroyed.
    pub kernel: Option<Identifier>,
    pub state: State,
}

pub struct State {
    pub channel: Arc<Channel>,
    pub device: Option<Lease>,
    pub unacknowledged: Unacknowledged,
    pub handshake: Handshake,
    pub joins: Vec<Join>,
    /// The ids that carry this one's [notices](crate::notice).
    pub couriers: Vec<Identifier>,
    pub lookup: Lookup,
    /// For the requests of a passive endpoint.
    pub qp_template: Option<Box<ibv_qp_init_attr>>,
    is_destroyed: bool,
}

impl State {
    pub fn device(&self) -> Result<&Device> {
        self.device.as_deref().ok_or(INVALID)
    }
}

impl Deref for Id {
    type Target = rdma_cm_id;

    fn deref(&self) -> &rdma_cm_id {
        &self.public
    }
}

impl Id {
    /// An id without its kernel half yet, which lives until [`destroy`](Self::destroy). Without a
    /// channel it is synchronous.
    pub fn allocate(
        channel: Option<&Channel>,
        context: *mut c_void,
        ps: c_uint,
        qp_type: c_uint,
    ) -> Result<Arc<Self>> {
        let is_synchronous = channel.is_none();
        let channel = channel.map_or_else(Channel::open, Channel::share)?;
        let state = State {
            channel: Arc::clone(&channel),
            device: None,
            unacknowledged: Unacknowledged::default(),
            handshake: Handshake::default(),
            joins: Vec::new(),
            couriers: Vec::new(),
            lookup: Lookup::Idle,
            qp_template: None,
            is_destroyed: false,
        };
        let id = Arc::new_cyclic(|this| Self {
            public: rdma_cm_id {
                context: context.into(),
                ps: ps.into(),
                qp_type: qp_type.into(),
                ..Zeroed::zeroed()
            },
            paths: Cell::default(),
            epoch: Epoch::current(),
            this: this.clone(),
            own_channel: Cell::default(),
            locked: Mutex::new(Locked { kernel: None, state }),
            acknowledged: Condvar::new(),
        });
        id.show_channel(&channel, is_synchronous);
        mem::forget(Arc::clone(&id));
        Ok(id)
    }

    pub fn create(
        channel: Option<&Channel>,
        context: *mut c_void,
        ps: c_uint,
        qp_type: c_uint,
    ) -> Result<Arc<Self>> {
        let space = ps.try_into().ok().and_then(PortSpace::from_raw).ok_or(INVALID)?;
        // In the other port spaces, the kernel pays the type no heed.
        let chosen_type = (space == PortSpace::InfiniBand)
            .then(|| qp_type.try_into().ok().and_then(QpType::from_raw).ok_or(INVALID))
            .transpose()?;
        let id = Self::allocate(channel, context, ps, qp_type)?;
        let created = id.lock().and_then(|mut locked| {
            let descriptor = locked.state.channel.enrol(Arc::clone(&id))?;
            let mut builder = descriptor.kernel.id_builder(space).context(Arc::clone(&id) as _);
            if let Some(qp_type) = chosen_type {
                builder = builder.qp_type(qp_type);
            }
            locked.kernel = Some(builder.create()?);
            Ok(())
        });
        id.unless_failed(created)
    }

    /// Destroys an id that could not be set up.
    pub fn unless_failed(self: Arc<Self>, set_up: Result<()>) -> Result<Arc<Self>> {
        set_up.inspect_err(|_| _ = self.destroy()).map(|()| self)
    }

    pub fn share(&self) -> Result<Arc<Self>> {
        self.this.upgrade().ok_or(INVALID)
    }

    pub fn show_channel(&self, channel: &Channel, is_own: bool) {
        self.channel.set(ptr::from_ref(channel).cast());
        self.own_channel.set(if is_own { channel } else { ptr::null() });
    }

    pub fn is_synchronous(&self) -> bool {
        !self.own_channel.get().is_null()
    }

    pub fn is_datagram(&self) -> bool {
        self.qp_type.get() == ibv::IBV_QPT_UD
    }

    pub fn is_inherited(&self) -> bool {
        self.epoch.is_inherited()
    }

    /// After a fork, it fails as the kernel would.
    pub fn lock(&self) -> Result<MutexGuard<'_, Locked>> {
        if self.is_inherited() { Err(Errno(libc::EACCES)) } else { Ok(lock(&self.locked)) }
    }

    /// Runs `action` on a live id, under its lock.
    pub fn with<T>(&self, action: impl FnOnce(&Identifier, &mut State) -> Result<T>) -> Result<T> {
        let Locked { kernel, state } = &mut *self.lock()?;
        action(kernel.as_ref().ok_or(CLOSED)?, state)
    }

    /// Runs a command that ends in an event. A synchronous id waits for that, and keeps it in `event`.
    pub fn run(
        &self,
        caller: Caller,
        command: impl FnOnce(&Identifier, &mut State) -> Result<()>,
    ) -> Result<()> {
        self.run_maybe(caller, |kernel, state| command(kernel, state).map(|()| true))
    }

    /// [`run`](Self::run), for a command that tells whether an event will come.
    pub fn run_maybe(
        &self,
        caller: Caller,
        command: impl FnOnce(&Identifier, &mut State) -> Result<bool>,
    ) -> Result<()> {
        // Once it is unlocked, another thread may fetch the event and destroy the id.
        let waiter = self.with(|kernel, state| {
            let must_wait = command(kernel, state)? && self.is_synchronous();
            must_wait.then(|| Ok((self.share()?, state.channel.descriptor()?))).transpose()
        })?;
        let Some((id, descriptor)) = waiter else { return Ok(()) };
        keeping(id, |id| {
            id.keep_event(None);
            let event = event::next(descriptor, caller, Holder::Library)?;
            let outcome = event.outcome();
            id.keep_event(Some(event));
            outcome
        })
    }

    /// Replaces the event that a synchronous call left in `event`.
    pub fn keep_event(&self, mut event: Option<Box<Event>>) {
        let Ok(locked) = self.lock() else { return };
        let kept = event.take_if(|_| !locked.state.is_destroyed);
        let previous = self.event.replace(kept.map_or(ptr::null_mut(), Event::into_raw));
        drop(locked);
        // SAFETY: the field owned this event.
        drop(unsafe { Event::from_raw(previous) });
    }

    /// Ends the kernel's half, because `channel` is closing.
    pub fn lose_channel(&self, channel: &Arc<Channel>) {
        let Ok(mut locked) = self.lock() else { return };
        if Arc::ptr_eq(&locked.state.channel, channel) {
            let ended = (locked.kernel.take(), mem::take(&mut locked.state.couriers));
            drop(locked);
            drop(ended);
        }
    }

    /// Gives up the program's reference. Events that it still holds keep the memory.
    pub fn destroy(self: &Arc<Self>) -> Result<()> {
        let Ok(mut locked) = self.lock() else {
            // SAFETY: in a forked child, inherited objects are never dropped.
            let own_channel = unsafe { self.own_channel.take().as_ref() };
            return own_channel.map_or(Ok(()), |channel| channel.share().map(|channel| channel.close()));
        };
        if mem::replace(&mut locked.state.is_destroyed, true) {
            return Err(INVALID);
        }
        let ended = (locked.kernel.take(), mem::take(&mut locked.state.couriers));
        let (channel, device) = (Arc::clone(&locked.state.channel), locked.state.device.take());
        let has_leftover = !self.event.get().is_null();
        drop(locked);
        // Unlocked, because on iWARP this waits for the outcome of a connect.
        drop(ended);
        channel.dismiss(self);
        if has_leftover {
            self.keep_event(None);
        }
        if self.is_synchronous() {
            channel.close();
        }
        acknowledgements::wait(self, "rdma_destroy_id", |_| true);
        drop(device);
        // SAFETY: `allocate` left this reference for the program, and only the first destroy gets here.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(self)) };
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Option<&Channel>,
    id: Out<*const Id>,
    context: *mut c_void,
    ps: c_uint,
) -> c_int {
    entry::status(|_| {
        let id = id.ok_or(INVALID)?;
        let is_datagram =
            [PortSpace::Udp, PortSpace::IpOverIb].iter().any(|space| ps == space.as_raw().into());
        let qp_type = if is_datagram { ibv::IBV_QPT_UD } else { ibv::IBV_QPT_RC };
        id.write(Arc::as_ptr(&Id::create(channel, context, ps, qp_type)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_id(id: *const Id) -> c_int {
    // SAFETY: the id is null or live. A reference as the argument would have to outlive this call.
    entry::status(|_| unsafe { id.as_ref() }.ok_or(INVALID)?.share()?.destroy())
}
