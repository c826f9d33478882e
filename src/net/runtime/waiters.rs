//! The tasks and threads that wait for one object to change.

use std::sync::Arc;
use std::task::{Wake, Waker};

use crate::sync::Mutex;

/// As a waker itself, it wakes them all.
#[derive(Debug, Default)]
pub struct Waiters(Mutex<List>);

#[derive(Debug, Default)]
struct List {
    tickets_issued: u64,
    wakers: Vec<(u64, Waker)>,
}

impl Waiters {
    /// Wakes and forgets those who wait now.
    pub fn wake_all(&self) {
        // Not under the lock: a waker is the application's code.
        let mut woken = match &mut self.0.lock().wakers {
            wakers if wakers.is_empty() => return,
            wakers => std::mem::take(wakers),
        };
        woken.drain(..).for_each(|(_, waker)| super::wake(waker));
        // Keeps the allocation.
        let wakers = &mut self.0.lock().wakers;
        if wakers.capacity() == 0 {
            *wakers = woken;
        }
    }

    /// Wakes and forgets one, the latest as a rule, whose caches are still warm.
    pub(crate) fn wake_one(&self) {
        let woken = self.0.lock().wakers.pop();
        woken.into_iter().for_each(|(_, waker)| super::wake(waker));
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

/// One wait's place in the list, given up when it is dropped, so that a cancelled wait leaves nothing.
#[derive(Debug, Default)]
pub struct Ticket(Option<(Arc<Waiters>, u64)>);

impl Ticket {
    pub fn enlist(&mut self, waiters: &Arc<Waiters>, waker: &Waker) {
        self.withdraw();
        let waker = waker.clone();
        let mut list = waiters.0.lock();
        list.tickets_issued += 1;
        let number = list.tickets_issued;
        list.wakers.push((number, waker));
        self.0 = Some((Arc::clone(waiters), number));
    }

    /// A waiter does this before it changes the object, so as not to wake itself.
    pub fn withdraw(&mut self) {
        let Some((waiters, number)) = self.0.take() else { return };
        let mut list = waiters.0.lock();
        let waker =
            list.wakers.iter().position(|entry| entry.0 == number).map(|at| list.wakers.swap_remove(at));
        drop(list);
        drop(waker);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.withdraw();
    }
}
