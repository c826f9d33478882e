//! The kernel's objects: their lives, and the queues of their events.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use ucma::internal::abi::{ConnParam, Errno, EventReply};
use zerocopy::FromZeros;

use super::slots::Slots;
use super::{Fetched, Model, Serial};

/// The kernel's numbers for events.
pub(super) mod kind {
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

pub(super) fn event(event: u32, status: i32) -> EventReply {
    EventReply { event, status, ..FromZeros::new_zeroed() }
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub files: Slots<File>,
    pub ids: Slots<Id>,
    pub joins: Slots<Join>,
    pub is_unplugged: [bool; Model::DEVICES],
    /// How many commands to let through, and the errno of the next.
    pub fault: Option<(u32, Errno)>,
    pub fetched: Vec<Fetched>,
    /// What the real kernel would tolerate, or crash on, and the library must never do.
    pub misuses: Vec<String>,
    /// The files whose sleepers wake when this step ends.
    pub woken: Vec<usize>,
    last_serial: u32,
}

#[derive(Debug)]
pub(super) struct File {
    pub number: RawFd,
    pub queue: VecDeque<Queued>,
    pub is_woken: bool,
}

impl File {
    pub fn new(number: RawFd) -> Self {
        Self { number, queue: VecDeque::new(), is_woken: false }
    }

    pub fn is_readable(&self) -> bool {
        self.is_woken || !self.queue.is_empty()
    }
}

#[derive(Debug)]
pub(super) struct Queued {
    pub owner: u32,
    pub child: Option<u32>,
    pub join: Option<u32>,
    pub reply: EventReply,
}

#[derive(Clone, Debug)]
pub(super) struct Id {
    pub serial: Serial,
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
    /// The other end, while both exist and still talk.
    pub peer: Option<u32>,
    /// How many more requests a listener may have queued.
    pub backlog: u32,
    /// A request that found the backlog full.
    pub unheard: Option<Box<ConnParam>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    RequestSent,
    RequestReceived,
    ResponseSent,
    ResponseReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    Ended,
    /// The device is gone, and only DESTROY_ID works.
    Removed,
}

#[derive(Debug)]
pub(super) struct Join {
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
            file,
            uid,
            space,
            is_datagram,
            stage: Stage::Idle,
            local: None,
            remote: None,
            owns_port: false,
            device: None,
            peer: None,
            backlog: 0,
            unheard: None,
        })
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
        discarded.into_iter().filter_map(|queued| queued.child).for_each(|child| self.destroy(child));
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

    pub fn remove_device(&mut self, device: usize) {
        self.is_unplugged[device] = true;
        let ids = self.ids.select(|id| id.device == Some(device));
        for &handle in &ids {
            self.raise(handle, event(kind::DEVICE_REMOVAL, 0));
            // A connection has both its ends on one device, so there is nobody to tell.
            let id = &mut self.ids[handle];
            (id.stage, id.peer, id.owns_port, id.unheard) = (Stage::Removed, None, false, None);
        }
    }
}
