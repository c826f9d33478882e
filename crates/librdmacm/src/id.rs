//! Ids, and what the C contract has each remember.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::{mem, ptr};

use ucma::Address;
use ucma::cm::{Destination, Ece, Identifier, Membership, PeerParams, ReadDepths};
use ucma::internal::{Epoch, FastLock, Guard};

use crate::abi::{ibv_sa_path_rec, rdma_cm_id};
use crate::acknowledgements::{HeldEvent, Unacknowledged};
use crate::addrinfo::AddrInfoList;
use crate::channel::{CLOSED, Channel, KernelChannel, Member};
use crate::device::{Device, Lease};
use crate::entry::{Errno, INVALID, Result};
use crate::ibv::{self, Zeroed, ibv_qp_init_attr};

/// What a `struct rdma_cm_id *` points to. The program's pointer is one reference, and each event
/// holds another.
#[repr(C)]
pub struct Id {
    public: rdma_cm_id,
    /// What `route.path_rec` points to.
    pub paths: [Cell<ibv_sa_path_rec>; 2],
    epoch: Epoch,
    this: Weak<Self>,
    /// The channel that a synchronous id owns, or null. A forked child can read it without the lock.
    pub own_channel: Cell<*const Channel>,
    locked: FastLock<Locked>,
    pub unacknowledged: Unacknowledged,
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
    pub state: IdState,
}

pub struct IdState {
    pub channel: Arc<Channel>,
    /// The number under which `channel` knows the id.
    pub registration: Option<usize>,
    pub device: Option<Lease>,
    pub handshake: Handshake,
    pub joins: Vec<Join>,
    pub next_join: u32,
    /// The ids that carry this one's [synthetic events](crate::synthetic).
    pub triggers: Vec<Identifier>,
    pub lookup: Lookup,
    /// For the requests of a passive endpoint.
    pub qp_template: Option<Box<ibv_qp_init_attr>>,
    pub is_destroyed: bool,
}

impl IdState {
    /// Registers a new id with its channel.
    pub fn register(&mut self, id: &Arc<Id>) -> Result<Arc<KernelChannel>> {
        let (number, descriptor) = self.channel.register(Arc::clone(id) as _)?;
        self.registration = Some(number);
        Ok(descriptor)
    }

    pub fn device(&self) -> Result<&Device> {
        self.device.as_deref().ok_or(INVALID)
    }
}

/// What the C contract has an id remember of its handshake.
#[derive(Default)]
pub struct Handshake {
    pub stage: HandshakeStage,
    /// Bytes from `ai_connect`, which go in front of the request's private data.
    pub header: Vec<u8>,
    /// The read depths of a request.
    pub offer: ReadDepths,
    pub local_ece: Ece,
    pub remote_ece: Ece,
}

/// What the program has been told.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum HandshakeStage {
    #[default]
    Idle,
    /// An unanswered request, for which the kernel raises no events.
    Requested,
    Started,
    Connected,
    Ended,
    /// The server accepted, but this end could not finish.
    Failed,
}

impl Handshake {
    pub fn requested(offer: PeerParams) -> Self {
        let remote_ece = offer.ece.unwrap_or_default();
        let unlimited = ReadDepths::new(u8::MAX, u8::MAX);
        let offer = if offer.has_read_depths { offer.read_depths } else { unlimited };
        Self { stage: HandshakeStage::Requested, offer, remote_ece, ..Self::default() }
    }
}

/// A group that an id has asked to join.
pub struct Join {
    /// Unlike those of its id's other joins.
    pub number: u32,
    pub group: Address,
    pub membership: Membership,
    pub context: *mut c_void,
    pub is_reported: bool,
    pub attached: Option<Destination>,
}

/// How far `rdma_resolve_addrinfo` has come on an id.
pub enum Lookup {
    Idle,
    Pending,
    Done(AddrInfoList),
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
        let state = IdState {
            channel: Arc::clone(&channel),
            registration: None,
            device: None,
            handshake: Handshake::default(),
            joins: Vec::new(),
            next_join: 0,
            triggers: Vec::new(),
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
            paths: Default::default(),
            epoch: Epoch::current(),
            this: this.clone(),
            own_channel: Cell::default(),
            locked: FastLock::new(Locked { kernel: None, state }),
            unacknowledged: Unacknowledged::default(),
        });
        id.show_channel(&channel, is_synchronous);
        mem::forget(Arc::clone(&id));
        Ok(id)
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
    pub fn lock(&self) -> Result<Guard<'_, Locked>> {
        if self.is_inherited() { Err(Errno(libc::EACCES)) } else { Ok(self.locked.lock()) }
    }

    /// Runs `action` on a live id, under its lock.
    pub fn with<T>(&self, action: impl FnOnce(&Identifier, &mut IdState) -> Result<T>) -> Result<T> {
        let Locked { kernel, state } = &mut *self.lock()?;
        action(kernel.as_ref().ok_or(CLOSED)?, state)
    }

    /// Waits for the program to acknowledge the events that `concerns` picks.
    pub fn wait_for_acknowledgements(&self, call: &str, concerns: impl Fn(&HeldEvent) -> bool) {
        if !self.is_inherited() {
            self.unacknowledged.wait(call, ptr::from_ref(self).cast(), concerns);
        }
    }
}

impl Member for Id {
    fn lose_channel(&self, channel: &Arc<Channel>) {
        let Ok(mut locked) = self.lock() else { return };
        if Arc::ptr_eq(&locked.state.channel, channel) {
            let ended = (locked.kernel.take(), mem::take(&mut locked.state.triggers));
            drop(locked);
            drop(ended);
        }
    }
}
