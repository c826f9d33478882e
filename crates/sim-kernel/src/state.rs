//! The kernel's objects: their lives, and the queues of their events.

use std::collections::VecDeque;
use std::mem;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;

use ucma::internal::abi::{ConnParam, Errno, EventReply};
use zerocopy::FromZeros;

use crate::name::{Name, Serial};
use crate::packet::{Effect, Request};
use crate::slots::Slots;
use crate::stage::Stage;

/// What RoCE gets unless it is set: half a second.
const ACK_TIMEOUT: u8 = 17;

/// An event that has left the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    /// The event itself.
    pub event: Serial,
    /// The id that it is for.
    pub id: Serial,
    /// The multicast join that it is about.
    pub join: Option<Serial>,
    /// Whether it carries a child.
    pub is_request: bool,
}

/// The kernel's numbers for events.
pub mod kind {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const TIMEWAIT_EXIT: u32 = 15;
}

pub fn event(event: u32, status: i32) -> EventReply {
    EventReply { event, status, ..FromZeros::new_zeroed() }
}

#[derive(Debug, Default)]
pub struct State {
    pub files: Slots<File>,
    pub ids: Slots<Id>,
    pub joins: Slots<Join>,
    pub devices: Vec<Device>,
    /// What its owner has yet to do.
    pub effects: Vec<Effect>,
    /// How many commands to let through, and the errno of the next.
    pub fault: Option<(u32, Errno)>,
    pub fetched: Vec<Fetched>,
    /// What the real kernel would tolerate, or crash on, and the library must never do.
    pub misuses: Vec<String>,
    /// The files whose sleepers wake when this step ends.
    pub woken: Vec<usize>,
    last_serial: u32,
}

/// Its place in [`State::devices`] is its index.
#[derive(Debug)]
pub struct Device {
    pub host: usize,
    pub ip: Ipv4Addr,
    /// The size of its network, beyond which it has no route.
    pub prefix_len: u32,
    pub guid: u64,
    pub is_iwarp: bool,
    /// Whether it reports the read depths of a response the other way round, as most iWARP drivers do.
    pub swaps_depths: bool,
    pub is_unplugged: bool,
    /// Its port is down, and so it has no route.
    pub is_down: bool,
}

impl Device {
    /// One for RoCE.
    pub fn new(host: usize, ip: Ipv4Addr, prefix_len: u32) -> Self {
        Self {
            host,
            ip,
            prefix_len,
            guid: 0,
            is_iwarp: false,
            swaps_depths: false,
            is_unplugged: false,
            is_down: false,
        }
    }

    pub fn gid(&self) -> [u8; 16] {
        self.ip.to_ipv6_mapped().octets()
    }
}

/// What one end has offered in a handshake.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    pub qp: u32,
    pub initiator: u8,
    pub responder: u8,
    pub retries: u8,
    pub rnr_retries: u8,
}

impl Terms {
    pub fn of(param: &ConnParam) -> Self {
        Self {
            qp: param.qp_num,
            initiator: param.initiator_depth,
            responder: param.responder_resources,
            retries: param.retry_count.min(7),
            rnr_retries: param.rnr_retry_count.min(7),
        }
    }
}

#[derive(Debug)]
pub struct File {
    pub host: usize,
    pub number: RawFd,
    pub queue: VecDeque<Queued>,
    pub is_woken: bool,
}

impl File {
    pub fn new(host: usize, number: RawFd) -> Self {
        Self { host, number, queue: VecDeque::new(), is_woken: false }
    }

    pub fn is_readable(&self) -> bool {
        self.is_woken || !self.queue.is_empty()
    }
}

#[derive(Debug)]
pub struct Queued {
    pub owner: u32,
    pub child: Option<u32>,
    pub join: Option<u32>,
    pub reply: EventReply,
}

#[derive(Clone, Debug)]
pub struct Id {
    pub serial: Serial,
    pub host: usize,
    pub file: usize,
    /// An id gets no events while this is 0, as a child's is until it is accepted.
    pub uid: u64,
    pub space: u16,
    pub is_datagram: bool,
    pub stage: Stage,
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    pub owns_port: bool,
    pub device: Option<usize>,
    pub is_child: bool,
    pub peer_device: Option<usize>,
    pub peer: Option<Name>,
    pub ours: Terms,
    pub theirs: Terms,
    pub ack_timeout: u8,
    /// How often its alarm has rung.
    pub tries: u32,
    /// How many more requests a listener may have queued.
    pub backlog: u32,
    /// A request that no listener is known to have taken.
    pub(crate) unheard: Option<Box<Request>>,
}

impl Id {
    /// The first sequence number of its connection, both ways. The kernel draws them at random.
    pub(crate) fn psn(&self) -> u32 {
        let client = self.peer.filter(|_| self.is_child).map_or(self.serial, |peer| peer.serial);
        client.0 & 0xff_ffff
    }
}

#[derive(Debug)]
pub struct Join {
    pub serial: Serial,
    pub owner: u32,
    /// A LEAVE_MCAST for it has failed, so it stays until its id goes.
    pub is_abandoned: bool,
}

impl State {
    pub fn file(&mut self, file: usize) -> &mut File {
        &mut self.files[file as u32]
    }

    pub fn next_serial(&mut self) -> Serial {
        self.last_serial += 1;
        Serial(self.last_serial)
    }

    pub fn create(&mut self, file: usize, uid: u64, space: u16, is_datagram: bool) -> u32 {
        let serial = self.next_serial();
        self.ids.insert(Id {
            serial,
            host: self.files[file as u32].host,
            file,
            uid,
            space,
            is_datagram,
            stage: Stage::Idle,
            local: None,
            remote: None,
            owns_port: false,
            device: None,
            is_child: false,
            peer_device: None,
            peer: None,
            ours: Terms::default(),
            theirs: Terms::default(),
            ack_timeout: ACK_TIMEOUT,
            tries: 0,
            backlog: 0,
            unheard: None,
        })
    }

    pub(crate) fn name(&self, handle: u32) -> Name {
        Name { handle, serial: self.ids[handle].serial }
    }

    /// `None` once the id is destroyed.
    pub(crate) fn stage_of(&self, name: Name) -> Option<Stage> {
        self.ids.get(name.handle).filter(|id| id.serial == name.serial).map(|id| id.stage)
    }

    pub(crate) fn is_iwarp(&self, handle: u32) -> bool {
        self.ids[handle].device.is_some_and(|device| self.devices[device].is_iwarp)
    }

    pub fn raise(&mut self, owner: u32, reply: EventReply) {
        let Id { uid, stage, .. } = self.ids[owner];
        if uid != 0 && stage != Stage::Removed {
            self.queue(Queued {
                owner,
                child: None,
                join: None,
                reply: EventReply { uid, id: owner, ..reply },
            });
        }
    }

    pub fn queue(&mut self, mut queued: Queued) {
        queued.reply.reserved = self.next_serial().0;
        let file = self.ids[queued.owner].file;
        self.file(file).queue.push_back(queued);
        self.woken.push(file);
    }

    pub fn fetch(&mut self, file: usize) -> Result<EventReply, Errno> {
        let Queued { owner, child, join, reply } = self.file(file).queue.pop_front().ok_or(libc::EAGAIN)?;
        self.ids[owner].backlog += u32::from(child.is_some());
        self.fetched.push(Fetched {
            event: Serial(reply.reserved),
            id: self.ids[owner].serial,
            join: join.map(|join| self.joins[join].serial),
            is_request: child.is_some(),
        });
        Ok(reply)
    }

    fn unqueue(&mut self, file: usize, is_taken: impl Fn(&Queued) -> bool) -> VecDeque<Queued> {
        let queue = &mut self.file(file).queue;
        let taken;
        (taken, *queue) = mem::take(queue).into_iter().partition(is_taken);
        taken
    }

    /// A listener takes its unfetched children along. Fetched ones live on.
    pub fn destroy(&mut self, handle: u32) {
        self.hang_up(handle);
        let discarded = self.unqueue(self.ids[handle].file, |queued| queued.owner == handle);
        for child in discarded.into_iter().filter_map(|queued| queued.child) {
            // It is gone if its descriptor is being released, and it had the lower handle.
            if self.ids.get(child).is_some() {
                self.destroy(child);
            }
        }
        for join in self.joins.select(|join| join.owner == handle) {
            self.joins.remove(join);
        }
        self.ids.remove(handle);
    }

    /// Queued requests move with their listener, but their children stay. No sleeper wakes.
    pub fn migrate(&mut self, handle: u32, file: usize) {
        let old = mem::replace(&mut self.ids[handle].file, file);
        let moved = self.unqueue(old, |queued| queued.owner == handle);
        self.file(file).queue.extend(moved);
    }

    pub fn leave(&mut self, join: u32) {
        self.unqueue(self.ids[self.joins[join].owner].file, |queued| queued.join == Some(join));
        self.joins.remove(join);
    }

    /// The real kernel would clean up, which would hide a leak until the descriptor closed.
    pub fn close(&mut self, file: usize) {
        match self.ids.select(|id| id.file == file).len() {
            0 => self.files.remove(file as u32),
            left => self.misuses.push(format!("a descriptor was closed with {left} ids on it")),
        }
    }

    /// Closes a descriptor as the real kernel does, with all its ids.
    pub fn release(&mut self, file: usize) {
        for handle in self.ids.select(|id| id.file == file) {
            // A listener may have taken it along.
            if self.ids.get(handle).is_some() {
                self.destroy(handle);
            }
        }
        self.files.remove(file as u32);
    }

    pub fn remove_device(&mut self, device: usize) {
        self.devices[device].is_unplugged = true;
        let ids = self.ids.select(|id| id.device == Some(device));
        for &handle in &ids {
            self.raise(handle, event(kind::DEVICE_REMOVAL, 0));
            // Nothing leaves the device any more, so no peer is told.
            let id = &mut self.ids[handle];
            (id.stage, id.peer, id.owns_port, id.unheard) = (Stage::Removed, None, false, None);
        }
    }
}
