//! Which thread runs next, and when the clock jumps.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use fastrand::Rng;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::panics::{Panics, Stray, message_of};
use super::turn::Turn;
use super::whereabouts;
use crate::world::World;

/// Before the clock jumps further, futexes are looked at: a real thread's wake-up does not reach the scheduler.
const LONG_JUMP: Duration = Duration::from_millis(10);
/// The real time that such a thread is given before a run is taken for stuck.
const GRACE: Duration = Duration::from_millis(200);
const LONGEST_STALL_NANOS: u64 = 50_000;

/// What a thread waits for, apart from its deadline.
pub enum Wait {
    Nothing,
    /// It was preempted, and would run if it could.
    Stall,
    /// No other thread has anything to do at this moment.
    Quiet,
    Futex {
        address: usize,
        value: u32,
    },
    Descriptors(Vec<(RawFd, EpollFlags)>),
    Exit(usize),
}

/// Why a run has ended.
pub enum Verdict {
    Finished,
    Panicked(Box<dyn Any + Send>),
    Failed(String),
    /// Its threads would go on for ever, or wait for ever.
    Stuck(String),
}

struct Thread {
    process: usize,
    turn: Arc<Turn>,
    /// `None` while it can run.
    waiting: Option<(Wait, Option<Duration>)>,
    joiner: Option<usize>,
}

pub struct Scheduler {
    pub rng: Rng,
    pub verdict: Option<Verdict>,
    pub panics: Panics,
    /// No thread has the turn, and none will.
    pub is_over: bool,
    pub time_limit: Duration,
    /// One step in this many is preempted. Some faults need few switches, and some many.
    preemption_odds: usize,
    threads: BTreeMap<usize, Thread>,
    threads_made: usize,
    /// The threads that have not ended, by libc's names. A killed one never ends.
    pub pthreads: BTreeMap<libc::pthread_t, usize>,
    /// Futexes in statics that have turned out to be held by threads of this run.
    pub own_statics: BTreeSet<usize>,
    runnable: Vec<usize>,
    frozen: BTreeSet<usize>,
    /// The threads that could run, but for their frozen processes.
    withheld: Vec<usize>,
    stalled: usize,
    awaiting_quiet: Vec<usize>,
    deadlines: BTreeSet<(Duration, usize)>,
    futexes: BTreeMap<usize, Vec<usize>>,
    /// Descriptors are real, and so the kernel tells which are ready. `None` once the run is over.
    epoll: Option<Epoll>,
    watchers: BTreeMap<RawFd, Vec<(usize, EpollFlags)>>,
}

impl Scheduler {
    pub fn new(mut rng: Rng, time_limit: Duration) -> nix::Result<Self> {
        Ok(Self {
            preemption_odds: 4 << rng.u32(0..7),
            rng,
            verdict: None,
            panics: Panics::default(),
            is_over: false,
            time_limit,
            threads: BTreeMap::new(),
            threads_made: 0,
            pthreads: BTreeMap::new(),
            own_statics: BTreeSet::new(),
            runnable: Vec::new(),
            frozen: BTreeSet::new(),
            withheld: Vec::new(),
            stalled: 0,
            awaiting_quiet: Vec::new(),
            deadlines: BTreeSet::new(),
            futexes: BTreeMap::new(),
            epoll: Some(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?),
            watchers: BTreeMap::new(),
        })
    }

    /// Lists a thread that can run, and gives its number.
    pub fn add(&mut self, process: usize, turn: Arc<Turn>) -> usize {
        let id = self.threads_made;
        self.threads_made += 1;
        self.threads.insert(id, Thread { process, turn, waiting: None, joiner: None });
        self.runnable.push(id);
        id
    }

    /// For how long to preempt the running thread at this step, if at all.
    pub fn draw_stall(&mut self) -> Option<Duration> {
        // A large fabric has switches enough, and each costs real time.
        let odds = self.preemption_odds * (1 + self.threads.len() / 32);
        match self.rng.usize(..2 * odds) {
            0 => Some(Duration::from_nanos(self.rng.u64(..LONGEST_STALL_NANOS))),
            1 => Some(Duration::ZERO),
            _ => None,
        }
    }

    fn has(&self, id: usize) -> bool {
        self.threads.contains_key(&id)
    }

    /// The threads of the wanted processes.
    fn threads_of(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        self.threads.iter().filter(|(_, thread)| is_wanted(thread.process)).map(|(&id, _)| id).collect()
    }

    fn remove(&mut self, id: usize) -> Option<Thread> {
        self.wake(id);
        self.runnable.retain(|&other| other != id);
        self.withheld.retain(|&other| other != id);
        self.threads.remove(&id)
    }

    /// Unlists a thread that has ended.
    pub fn finish(&mut self, id: usize) {
        self.heed_panic(id);
        self.remove(id).and_then(|thread| thread.joiner).into_iter().for_each(|joiner| self.wake(joiner));
    }

    pub fn kill(&mut self, is_wanted: impl Fn(usize) -> bool) {
        for id in self.threads_of(is_wanted) {
            self.remove(id).into_iter().for_each(|thread| thread.turn.kill());
        }
    }

    /// Judges a run that is over, and kills its threads.
    pub fn conclude(&mut self, world: &World) -> Verdict {
        let verdict = match (self.verdict.replace(Verdict::Finished), self.panics.stray.take()) {
            (Some(Verdict::Panicked(panic)), Some(stray)) if message_of(&*panic) == stray.message => {
                Verdict::Panicked(panic)
            }
            // Whatever else has gone wrong may follow from the first panic.
            (_, Some(Stray { origin, message, .. })) => Verdict::Failed(format!("{origin}:\n{message}")),
            (Some(Verdict::Stuck(how)), None) => {
                let lines: String =
                    self.threads.values().map(|thread| self.describe(thread, world)).collect();
                Verdict::Stuck(format!("{how}:{lines}"))
            }
            (Some(Verdict::Finished) | None, None) => match self.panics.missing() {
                Some(words) => Verdict::Failed(format!("a panic with {words:?} was expected, and none came")),
                None => Verdict::Finished,
            },
            (Some(verdict), None) => verdict,
        };
        self.kill(|_| true);
        // The killed threads keep the scheduler alive for good.
        self.epoll = None;
        verdict
    }

    /// A line that says where the thread is.
    fn describe(&self, thread: &Thread, world: &World) -> String {
        let state = match thread.waiting {
            _ if self.frozen.contains(&thread.process) => "is frozen",
            None | Some((Wait::Stall | Wait::Quiet, _)) => "runs",
            Some((Wait::Nothing, _)) => "sleeps",
            Some((Wait::Futex { .. }, _)) => "waits for another thread",
            Some((Wait::Descriptors(_), _)) => "waits for I/O",
            Some((Wait::Exit(_), _)) => "waits for a thread's end",
        };
        let stack = thread.turn.stack();
        let who = world
            .describe_thread(thread.process, stack.as_ref().and_then(|stack| stack.thread_name.as_deref()));
        let call = stack.and_then(|stack| whereabouts::last_call(&stack.backtrace));
        format!("\n  {who}\n    {state}{}", call.map(|call| format!(" {call}")).unwrap_or_default())
    }

    /// Ends the run for the running thread's panic, but only once it has unwound: it may hold a static's lock.
    fn heed_panic(&mut self, id: usize) {
        if self.panics.stray.as_ref().is_some_and(|stray| stray.thread == id) && !std::thread::panicking() {
            self.verdict.get_or_insert(Verdict::Finished);
        }
    }

    pub fn freeze(&mut self, process: usize) {
        self.frozen.insert(process);
    }

    pub fn thaw(&mut self, process: usize) {
        self.frozen.remove(&process);
        self.runnable.append(&mut self.withheld);
    }

    /// The running thread begins to wait.
    pub fn suspend(&mut self, id: usize, wait: Wait, deadline: Option<Duration>) {
        self.heed_panic(id);
        if !self.has(id) {
            return;
        }
        match &wait {
            Wait::Nothing => {}
            Wait::Stall => self.stalled += 1,
            Wait::Quiet => self.awaiting_quiet.push(id),
            Wait::Futex { address, .. } => self.futexes.entry(*address).or_default().push(id),
            Wait::Descriptors(descriptors) => {
                for &(fd, flags) in descriptors {
                    self.watch(fd, id, flags);
                }
            }
            Wait::Exit(other) => {
                self.threads.get_mut(other).into_iter().for_each(|other| other.joiner = Some(id))
            }
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        self.threads.entry(id).and_modify(|thread| thread.waiting = Some((wait, deadline)));
    }

    fn wake(&mut self, id: usize) {
        let Some((wait, deadline)) = self.threads.get_mut(&id).and_then(|thread| thread.waiting.take())
        else {
            return;
        };
        match wait {
            Wait::Nothing | Wait::Exit(_) => {}
            Wait::Stall => self.stalled -= 1,
            Wait::Quiet => self.awaiting_quiet.retain(|&other| other != id),
            Wait::Futex { address, .. } => {
                let waiters = self.futexes.entry(address).or_default();
                waiters.retain(|&other| other != id);
                if waiters.is_empty() {
                    self.futexes.remove(&address);
                }
            }
            Wait::Descriptors(descriptors) => {
                for (fd, _) in descriptors {
                    self.unwatch(fd, id);
                }
            }
        }
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, id));
        }
        self.runnable.push(id);
    }

    /// Counts the threads that it wakes.
    pub fn wake_futex(&mut self, address: usize, most: usize) -> usize {
        let waiters: Vec<_> = self.futexes.get(&address).into_iter().flatten().take(most).copied().collect();
        waiters.iter().for_each(|&id| self.wake(id));
        waiters.len()
    }

    /// A descriptor stays with epoll until it is closed, and reports once for each call of this.
    fn watch(&mut self, fd: RawFd, id: usize, flags: EpollFlags) {
        let watchers = self.watchers.entry(fd).or_default();
        watchers.push((id, flags));
        let flags = watchers.iter().fold(EpollFlags::EPOLLONESHOT, |all, &(_, flags)| all | flags);
        let mut event = EpollEvent::new(flags, fd as u64);
        // SAFETY: the thread is polling it, and so keeps it open.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        // A file that cannot be watched is always ready, and is never waited for.
        let _ =
            self.epoll.as_ref().map(|epoll| epoll.modify(fd, &mut event).or_else(|_| epoll.add(fd, event)));
    }

    fn unwatch(&mut self, fd: RawFd, id: usize) {
        let watchers = self.watchers.entry(fd).or_default();
        watchers.retain(|&(other, _)| other != id);
        if watchers.is_empty() {
            self.watchers.remove(&fd);
        }
    }

    fn wake_watchers(&mut self) {
        let mut events = [EpollEvent::empty(); 64];
        while let Some(epoll) = self.epoll.as_ref().filter(|_| !self.watchers.is_empty()) {
            let count = match epoll.wait(&mut events, EpollTimeout::ZERO) {
                Err(nix::errno::Errno::EINTR) => continue,
                outcome => outcome.unwrap_or(0),
            };
            let ready =
                events[..count].iter().filter_map(|event| self.watchers.get(&(event.data() as RawFd)));
            let woken: BTreeSet<_> = ready.flatten().map(|&(id, _)| id).collect();
            woken.into_iter().for_each(|id| self.wake(id));
            if count < events.len() {
                break;
            }
        }
    }

    /// Wakes those whose futex a real thread has changed, and tells whether there were any.
    fn recheck_futexes(&mut self) -> bool {
        let has_changed = |id: &usize| {
            let Some((Wait::Futex { address, value }, _)) = self.threads[id].waiting else { return false };
            // SAFETY: a thread is waiting on the word, and so keeps it alive.
            unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(address)) }.load(Ordering::Relaxed)
                != value
        };
        let woken: BTreeSet<_> = self.futexes.values().flatten().copied().filter(has_changed).collect();
        woken.iter().for_each(|&id| self.wake(id));
        !woken.is_empty()
    }

    /// Lets time pass until a thread can run. `None` once the run has ended.
    pub fn pick(&mut self, world: &mut World) -> Option<(usize, Arc<Turn>)> {
        while self.verdict.is_none() {
            let now = world.network.now;
            if now > self.time_limit {
                self.verdict =
                    Some(Verdict::Stuck(format!("the time limit of {:?} has come", self.time_limit)));
                break;
            }
            world.run_due();
            while let Some(&(_, id)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now) {
                self.wake(id);
            }
            self.wake_watchers();
            if self.runnable.is_empty() && self.stalled == 0 {
                self.awaiting_quiet.last().copied().into_iter().for_each(|id| self.wake(id));
            }

            if self.runnable.is_empty() {
                self.jump(world);
            } else {
                let id = self.runnable.swap_remove(self.rng.usize(..self.runnable.len()));
                let thread = &self.threads[&id];
                if !self.frozen.contains(&thread.process) {
                    return Some((id, Arc::clone(&thread.turn)));
                }
                self.withheld.push(id);
            }
        }
        None
    }

    fn jump(&mut self, world: &mut World) {
        let deadline = self.deadlines.first().map(|&(deadline, _)| deadline);
        match deadline.into_iter().chain(world.network.next_time()).min() {
            Some(next) if next - world.network.now >= LONG_JUMP && self.recheck_futexes() => {}
            Some(next) => world.network.now = next,
            None => {
                std::thread::sleep(GRACE);
                if !self.recheck_futexes() {
                    self.verdict = Some(Verdict::Stuck(format!(
                        "all threads wait for good, after {:?}",
                        world.network.now
                    )));
                }
            }
        }
    }
}
