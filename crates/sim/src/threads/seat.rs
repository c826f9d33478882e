//! A thread's part in a run: taking its turn, and handing it on.

use std::cell::{Cell, OnceCell};
use std::sync::{Arc, Condvar, Mutex, Once, PoisonError};
use std::time::Duration;
use std::{panic, thread};

use fastrand::Rng;
use ucma::internal::simulation::{self, Host, outside};
use ucma::internal::{lock, set_lock_hook};

use super::panics::{Stray, message_of};
use super::scheduler::{Scheduler, Verdict, Wait};
use super::turn::Turn;
use crate::leftovers::Mark;
use crate::tokio_counters;
use crate::world::World;

/// The simulated time that a call takes.
const STEP: Duration = Duration::from_nanos(100);
/// A thread that never waits gives way after this many.
const SLICE: u32 = 256;
/// After this many looks that find nothing, a thread is taken to be spinning, and time speeds up for it.
const SPINS: u32 = 1000;

/// All that the threads of one run share.
pub struct Core {
    state: Mutex<(World, Scheduler)>,
    has_ended: Condvar,
    /// What the real clock showed at the start.
    pub monotonic_origin: Duration,
    pub mark: Mark,
    /// What the library is to see on each thread.
    host: &'static (dyn Host + Sync),
}

impl Core {
    pub fn new(world: World, scheduler: Scheduler, host: &'static (dyn Host + Sync)) -> Arc<Self> {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it only fills the struct.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
        Arc::new(Self {
            state: Mutex::new((world, scheduler)),
            has_ended: Condvar::new(),
            monotonic_origin: Duration::new(now.tv_sec as u64, now.tv_nsec as u32),
            mark: Mark::new(),
            host,
        })
    }

    /// One atomic step of the simulator, whose own calls are real.
    pub fn with<T>(&self, step: impl FnOnce(&mut World, &mut Scheduler) -> T) -> T {
        outside(|| {
            let (world, scheduler) = &mut *lock(&self.state);
            step(world, scheduler)
        })
    }

    pub fn with_world<T>(&self, step: impl FnOnce(&mut World) -> T) -> T {
        self.with(|world, _| {
            let outcome = step(world);
            world.settle();
            outcome
        })
    }

    /// A place for a new thread of the process.
    pub fn add_thread(self: &Arc<Self>, process: usize) -> Seat {
        let turn = Arc::<Turn>::default();
        let (id, rng) =
            self.with(|_, scheduler| (scheduler.add(process, Arc::clone(&turn)), scheduler.rng.fork()));
        Seat { core: Arc::clone(self), id, process, rng: Mutex::new(rng), turn }
    }

    /// Ends the run at the next switch, unless it has a verdict already.
    pub fn end(&self, verdict: Verdict) {
        self.with(|_, scheduler| {
            scheduler.verdict.get_or_insert(verdict);
        });
    }

    /// Gives the first turn, and waits for the end. Threads that are left then are killed.
    pub fn supervise(&self) -> Verdict {
        self.switch(None, |_, _| {});
        let waiting = self.has_ended.wait_while(lock(&self.state), |(_, scheduler)| !scheduler.is_over);
        let (world, scheduler) = &mut *waiting.unwrap_or_else(PoisonError::into_inner);
        scheduler.conclude(world)
    }

    /// Takes a step and hands the turn on. Tells whether it stays with the thread `own`.
    fn switch(&self, own: Option<usize>, step: impl FnOnce(&mut World, &mut Scheduler)) -> bool {
        let next = self.with(|world, scheduler| {
            step(world, scheduler);
            let next = scheduler.pick(world);
            scheduler.is_over = next.is_none();
            next
        });
        match next {
            Some((id, _)) if Some(id) == own => return true,
            Some((_, turn)) => turn.give(),
            None => self.has_ended.notify_all(),
        }
        false
    }
}

/// One simulated thread. Its methods are for that thread, while it is [`outside`].
pub struct Seat {
    pub core: Arc<Core>,
    pub id: usize,
    pub process: usize,
    pub rng: Mutex<Rng>,
    turn: Arc<Turn>,
}

/// Hands the turn on as its thread ends. It is made before the thread's other locals, and so dropped after them.
struct Occupant(Seat);

impl Drop for Occupant {
    fn drop(&mut self) {
        simulation::set_host(None);
        // SAFETY: it has no preconditions.
        let pthread = unsafe { libc::pthread_self() };
        self.0.core.switch(None, |_, scheduler| {
            scheduler.pthreads.remove(&pthread);
            scheduler.finish(self.0.id);
        });
    }
}

thread_local! {
    static OCCUPANT: OnceCell<Occupant> = const { OnceCell::new() };
    /// Since the thread last waited.
    static STEPS: Cell<u32> = const { Cell::new(0) };
    static EMPTY_LOOKS: Cell<u32> = const { Cell::new(0) };
}

/// Runs `work` [`outside`] if the calling thread is a simulated one.
#[inline]
pub fn current<T>(work: impl FnOnce(&Seat) -> T) -> Option<T> {
    simulation::host()?;
    outside(|| OCCUPANT.with(|occupant| occupant.get().map(|occupant| work(&occupant.0))))
}

/// A point at which the calling thread may be preempted.
pub fn step() {
    current(|seat| {
        STEPS.set(STEPS.get() + 1);
        let stall = seat.core.with(|world, scheduler| {
            world.network.now += STEP;
            scheduler.draw_stall()
        });
        if let Some(stall) = stall.or(STEPS.get().is_multiple_of(SLICE).then_some(Duration::ZERO)) {
            seat.give_way(Wait::Stall, stall);
        }
    });
}

/// Notes whether a look at a queue or at the clock has led anywhere.
pub fn note_progress(has_progress: bool) {
    current(|seat| if has_progress { EMPTY_LOOKS.set(0) } else { seat.spin() });
}

/// Has each run told of its threads' panics. Only a hook sees one that a runtime catches, or that nobody joins.
pub fn watch_for_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(Hook::install);
}

/// A program that sets a hook of its own drops this one, which then wraps the new one.
struct Hook(Box<dyn Fn(&panic::PanicHookInfo<'_>) + Send + Sync>);

impl Hook {
    fn install() {
        let hook = Self(panic::take_hook());
        panic::set_hook(Box::new(move |panic| hook.call(panic)));
    }

    fn call(&self, panic: &panic::PanicHookInfo<'_>) {
        current(|seat| seat.note_panic(panic));
        self.0(panic);
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        // No hook can be set during a panic.
        if !thread::panicking() {
            Self::install();
        }
    }
}

impl Seat {
    /// Makes the calling thread this one, and returns at its first turn.
    pub fn occupy(self) {
        self.await_turn();
        self.core.mark.adopt();
        let host = self.core.host;
        OCCUPANT.with(|occupant| {
            occupant.get_or_init(|| Occupant(self));
        });
        set_lock_hook(Some(|_| step()));
        simulation::set_host(Some(host));
    }

    fn note_panic(&self, panic: &panic::PanicHookInfo<'_>) {
        let message = message_of(panic.payload()).to_owned();
        let place = panic.location().map(|place| format!(" at {place}")).unwrap_or_default();
        self.core.with(|world, scheduler| {
            if !scheduler.panics.excuse(&message) {
                let origin = format!(
                    "{} panicked{place}",
                    world.describe_thread(self.process, thread::current().name())
                );
                scheduler.panics.stray.get_or_insert(Stray { thread: self.id, message, origin });
            }
        });
    }

    pub fn now(&self) -> Duration {
        self.core.with(|world, _| world.network.now)
    }

    /// Reading the clock takes time, or a loop on it would never end.
    pub fn read_clock(&self) -> Duration {
        self.spin();
        self.core.with(|world, _| {
            world.network.now += STEP / 5;
            world.network.now
        })
    }

    pub fn spin(&self) {
        EMPTY_LOOKS.set(EMPTY_LOOKS.get().saturating_add(1));
        if let Some(excess) = EMPTY_LOOKS.get().checked_sub(SPINS) {
            self.give_way(Wait::Nothing, Duration::from_micros(excess.min(1000).into()));
        }
    }

    pub fn give_way(&self, wait: Wait, time: Duration) {
        self.suspend(wait, Some(self.now().saturating_add(time)));
    }

    /// Waits for that, or until the deadline.
    pub fn wait(&self, wait: Wait, deadline: Option<Duration>) {
        STEPS.set(0);
        EMPTY_LOOKS.set(0);
        self.suspend(wait, deadline);
    }

    fn suspend(&self, wait: Wait, deadline: Option<Duration>) {
        if !self.core.switch(Some(self.id), |_, scheduler| scheduler.suspend(self.id, wait, deadline)) {
            self.await_turn();
        }
    }

    fn await_turn(&self) {
        self.turn.take();
        tokio_counters::level();
    }
}
