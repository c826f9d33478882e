//! A repoll set. Ordinary descriptors go to a set of the kernel's, and rsockets to a list beside it.

use std::collections::VecDeque;
use std::ffi::{c_int, c_short};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, epoll_event};
use ucma::internal::stream::{Waiters, Watch};

use super::BAD_DESCRIPTOR;
use super::state::Rsocket;
use super::wait::PollSet;
use crate::entry::{Errno, Result, lock};

pub struct Epoll {
    pub kernel: OwnedFd,
    /// `None` once it is closed.
    members: Mutex<Option<InterestList>>,
    /// Woken when `members` changes.
    waiters: Arc<Waiters>,
}

/// Each goes to the back when it has been looked at, so that a short array of events starves none.
type InterestList = VecDeque<Interest>;

enum Interest {
    Kernel,
    /// With no interest after its one shot.
    Socket(Arc<Rsocket>, Option<epoll_event>),
}

/// `poll` and `epoll` number their events alike.
fn poll_events(interest: epoll_event) -> c_short {
    interest.events as c_short
}

impl Epoll {
    pub fn new(kernel: OwnedFd) -> Self {
        Self { kernel, members: Mutex::new(Some([Interest::Kernel].into())), waiters: Arc::default() }
    }

    pub fn close(&self) {
        *lock(&self.members) = None;
        self.waiters.wake_all();
    }

    pub fn control(
        &self,
        operation: c_int,
        socket: Arc<Rsocket>,
        interest: Option<epoll_event>,
    ) -> Result<()> {
        let mut guard = lock(&self.members);
        let members = guard.as_mut().ok_or(BAD_DESCRIPTOR)?;
        let is_it =
            |member: &Interest| matches!(member, Interest::Socket(known, _) if Arc::ptr_eq(known, &socket));
        match (operation, members.iter().position(is_it)) {
            (EPOLL_CTL_ADD, None) => members.push_back(Interest::Socket(socket, interest)),
            (EPOLL_CTL_ADD, Some(_)) => return Err(Errno(libc::EEXIST)),
            (_, None) => return Err(Errno(libc::ENOENT)),
            (EPOLL_CTL_MOD, Some(place)) => members[place] = Interest::Socket(socket, interest),
            (_, Some(place)) => drop(members.remove(place)),
        }
        drop(guard);
        self.waiters.wake_all();
        Ok(())
    }

    /// Stores the events that are due, and counts them.
    pub fn collect(&self, events: &mut [MaybeUninit<epoll_event>]) -> Result<usize> {
        let mut guard = lock(&self.members);
        let members = guard.as_mut().ok_or(BAD_DESCRIPTOR)?;
        let mut count = 0;
        for _ in 0..members.len() {
            let room = &mut events[count..];
            let Some(mut member) = (!room.is_empty()).then(|| members.pop_front()).flatten() else { break };
            match &mut member {
                Interest::Kernel => count += self.collect_ordinary(room),
                Interest::Socket(socket, interest) => {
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
        // SAFETY: the call gets that much room. Without a wait, it has no reason to fail. `epoll_wait`
        // itself may be the preload library's.
        let count = unsafe { libc::epoll_pwait(set, room.as_mut_ptr().cast(), length, 0, ptr::null()) };
        count.max(0) as usize
    }

    pub fn watch(&self, sleep: &mut PollSet) -> Result<()> {
        let members = lock(&self.members);
        sleep.add(Watch::unless(members.is_none(), &self.waiters, &sleep.waker()));
        for member in members.iter().flatten() {
            match member {
                Interest::Kernel => drop(sleep.add_descriptor(self.kernel.as_raw_fd(), libc::POLLIN)),
                Interest::Socket(socket, Some(interest)) => {
                    socket.watch_events(sleep, poll_events(*interest))?
                }
                Interest::Socket(_, None) => {}
            }
        }
        Ok(())
    }
}
