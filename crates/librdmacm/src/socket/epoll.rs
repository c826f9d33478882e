//! `repoll_*`. Ordinary descriptors go to a set of the kernel's, and rsockets to a list beside it.
//!
//! Newer versions of `librspreload.so` turn `epoll_create1`, `epoll_ctl` and `epoll_wait` into these calls,
//! so the kernel is reached in other ways.

use std::collections::VecDeque;
use std::ffi::{c_int, c_long, c_short};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use ucma::internal::stream::{Waiters, Watch};

use super::state::Rsocket;
use super::table::{self, Object, Vacancy};
use super::wait::{self, Limit, Sleep};
use super::{BAD_DESCRIPTOR, BAD_POINTER};
use crate::entry::{self, Errno, INVALID, Result, keeping, lock};

pub struct Epoll {
    kernel: OwnedFd,
    /// `None` once it is closed.
    members: Mutex<Option<Members>>,
    /// Woken when `members` changes.
    waiters: Arc<Waiters>,
}

/// Each goes to the back when it has been looked at, so that a short array of events starves none.
type Members = VecDeque<Member>;

enum Member {
    Kernel,
    /// With no interest after its one shot.
    Socket(Arc<Rsocket>, Option<epoll_event>),
}

/// `poll` and `epoll` number their events alike.
fn poll_events(interest: epoll_event) -> c_short {
    interest.events as c_short
}

impl Epoll {
    fn find(fd: c_int) -> Result<Arc<Self>> {
        match table::find(fd)? {
            Some(Object::Epoll(epoll)) => Ok(epoll),
            _ => Err(if fd < 0 { BAD_DESCRIPTOR } else { INVALID }),
        }
    }

    pub fn close(&self) {
        *lock(&self.members) = None;
        self.waiters.wake_all();
    }

    fn control(&self, operation: c_int, socket: Arc<Rsocket>, interest: Option<epoll_event>) -> Result<()> {
        let mut guard = lock(&self.members);
        let members = guard.as_mut().ok_or(BAD_DESCRIPTOR)?;
        let is_it =
            |member: &Member| matches!(member, Member::Socket(known, _) if Arc::ptr_eq(known, &socket));
        match (operation, members.iter().position(is_it)) {
            (EPOLL_CTL_ADD, None) => members.push_back(Member::Socket(socket, interest)),
            (EPOLL_CTL_ADD, Some(_)) => return Err(Errno(libc::EEXIST)),
            (_, None) => return Err(Errno(libc::ENOENT)),
            (EPOLL_CTL_MOD, Some(place)) => members[place] = Member::Socket(socket, interest),
            (_, Some(place)) => drop(members.remove(place)),
        }
        drop(guard);
        self.waiters.wake_all();
        Ok(())
    }

    /// Stores the events that are due, and counts them.
    fn collect(&self, events: &mut [MaybeUninit<epoll_event>]) -> Result<usize> {
        let mut guard = lock(&self.members);
        let members = guard.as_mut().ok_or(BAD_DESCRIPTOR)?;
        let mut count = 0;
        for _ in 0..members.len() {
            let room = &mut events[count..];
            let Some(mut member) = (!room.is_empty()).then(|| members.pop_front()).flatten() else { break };
            match &mut member {
                Member::Kernel => count += self.collect_ordinary(room),
                Member::Socket(socket, interest) => {
                    match (socket.poll(interest.map_or(0, poll_events)), *interest) {
                        // Closing a socket takes it out of every set.
                        (libc::POLLNVAL, _) => continue,
                        (0, _) | (_, None) => {}
                        (due, Some(asked)) => {
                            room[0].write(epoll_event { events: due.cast_unsigned().into(), ..asked });
                            count += 1;
                            interest.take_if(|_| asked.events & libc::EPOLLONESHOT as u32 != 0);
                        }
                    }
                }
            }
            members.push_back(member);
        }
        Ok(count)
    }

    fn collect_ordinary(&self, room: &mut [MaybeUninit<epoll_event>]) -> usize {
        let (set, length) = (self.kernel.as_raw_fd(), room.len() as c_int);
        // SAFETY: the call gets that much room. Without a wait, it has no reason to fail.
        let count = unsafe { libc::epoll_pwait(set, room.as_mut_ptr().cast(), length, 0, ptr::null()) };
        count.max(0) as usize
    }

    fn watch(&self, sleep: &mut Sleep) -> Result<()> {
        let members = lock(&self.members);
        sleep.add(Watch::unless(members.is_none(), &self.waiters, &sleep.waker()));
        for member in members.iter().flatten() {
            match member {
                Member::Kernel => drop(sleep.add_descriptor(self.kernel.as_raw_fd(), libc::POLLIN)),
                Member::Socket(socket, Some(interest)) => {
                    socket.watch_events(sleep, poll_events(*interest))?
                }
                Member::Socket(_, None) => {}
            }
        }
        Ok(())
    }
}

/// Programs pass flags or a size here, and neither matters.
#[unsafe(no_mangle)]
extern "C" fn repoll_create(_flags: c_int) -> c_int {
    entry::returning(-1, |_| {
        let vacancy = Vacancy::new()?;
        let flags = c_long::from(libc::EPOLL_CLOEXEC);
        // SAFETY: the call takes no pointer, and its result is new.
        let kernel = unsafe { table::opened(libc::syscall(libc::SYS_epoll_create1, flags) as c_int) }?;
        let members = Mutex::new(Some([Member::Kernel].into()));
        Ok(vacancy.fill(Object::Epoll(Arc::new(Epoll { kernel, members, waiters: Arc::default() }))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn repoll_ctl(set: c_int, operation: c_int, fd: c_int, interest: Option<&epoll_event>) -> c_int {
    entry::status(|_| {
        let epoll = Epoll::find(set)?;
        let mut interest = match operation {
            EPOLL_CTL_ADD | EPOLL_CTL_MOD => Some(*interest.ok_or(BAD_POINTER)?),
            EPOLL_CTL_DEL => None,
            _ => return Err(INVALID),
        };
        match table::find(fd)? {
            Some(Object::Socket(socket)) => epoll.control(operation, socket, interest),
            Some(Object::Epoll(_)) => Err(INVALID),
            None => {
                let interest = interest.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
                let [set, operation, fd] = [epoll.kernel.as_raw_fd(), operation, fd].map(c_long::from);
                // SAFETY: the event outlives the call, and a removal needs none.
                let status = unsafe { libc::syscall(libc::SYS_epoll_ctl, set, operation, fd, interest) };
                if status == 0 { Ok(()) } else { Err(Errno::last()) }
            }
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn repoll_wait(
    set: c_int,
    events: *mut MaybeUninit<epoll_event>,
    room: c_int,
    timeout: c_int,
) -> c_int {
    const MAX_EVENTS: c_int = c_int::MAX / size_of::<epoll_event>() as c_int;
    entry::returning(-1, |caller| {
        keeping(Epoll::find(set)?, |epoll| {
            let events = match room {
                1..=MAX_EVENTS if events.is_null() => return Err(BAD_POINTER),
                // SAFETY: the program gives that much room.
                1..=MAX_EVENTS => unsafe { std::slice::from_raw_parts_mut(events, room as usize) },
                _ => return Err(INVALID),
            };
            let look = || Ok(Some(epoll.collect(events)?).filter(|&count| count > 0));
            let count = wait::until(caller, Limit::milliseconds(timeout), look, |sleep| epoll.watch(sleep))?;
            Ok(count.unwrap_or(0) as c_int)
        })
    })
}
