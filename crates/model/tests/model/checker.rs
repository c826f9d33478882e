//! Runs the library under shuttle, which may switch tasks before each lock and each system call.
//!
//! The library is the ordinary debug build, whose locks call a hook. Release builds have no such call. Memory is taken
//! to be sequentially consistent. Of the state of channels and ids, threads change only reference counts, the counter
//! of keys and the shutdown flag without a lock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shuttle::scheduler::{DfsScheduler, PctScheduler, RandomScheduler, Scheduler};
use shuttle::sync::mpsc;
use shuttle::{Config, Runner, thread};
use ucma::internal::set_lock_hook;
use ucma_model::{Model, Threads};

use crate::world::World;

/// Shuttle's tasks, and the file that each sleeping one waits on. Time stands still: no timeout ends.
#[derive(Debug, Default)]
struct Tasks(Mutex<Vec<(usize, mpsc::Sender<()>)>>);

/// Unlike `yield_now`, this is no hint to prefer another task.
fn switch() {
    if !std::thread::panicking() {
        thread::sleep(Duration::ZERO);
    }
}

impl Threads for Tasks {
    fn switch(&self) {
        switch();
    }

    fn sleep(&self, file: usize, _: Option<Duration>) {
        // Not `park`, whose spurious returns would make the orders endless.
        let (alarm, rung) = mpsc::channel();
        self.0.lock().unwrap().push((file, alarm));
        rung.recv().unwrap();
    }

    fn wake(&self, file: usize) {
        let woken: Vec<_> = self.0.lock().unwrap().extract_if(.., |(on, _)| *on == file).collect();
        woken.into_iter().for_each(|(_, alarm)| alarm.send(()).unwrap());
    }
}

/// Tasks switch only at locks and system calls, so a lock can be found held only if its holder went
/// on to one of those.
fn before_lock(is_held: &dyn Fn() -> bool) {
    switch();
    assert!(!is_held(), "a lock is held across a system call, another lock or the user's code");
}

fn explore(scheduler: impl Scheduler + 'static, race: fn(&World)) -> usize {
    assert!(set_lock_hook(Some(before_lock)), "model checking needs debug assertions");
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    let runs = Runner::new(scheduler, config).run(move || {
        let model = Model::new(Tasks::default());
        race(&World::Model(Arc::clone(&model)));
        model.assert_empty();
    });
    set_lock_hook(None);
    runs
}

/// Runs `race` in every possible order. None may deadlock, panic or leave anything behind.
pub fn in_every_order(race: fn(&World)) {
    let orders = explore(DfsScheduler::new(None, false), race);
    eprintln!("{orders} orders");
    assert!(orders > 1, "nothing raced");
}

/// For a race with too many orders: a seeded sample, half uniform and half with few preemptions.
pub fn in_many_orders(race: fn(&World)) {
    const RUNS: usize = 2500;
    const PREEMPTIONS: usize = 3;
    let seed = testkit::rng().u64(..);
    explore(RandomScheduler::new_from_seed(seed, RUNS), race);
    explore(PctScheduler::new_from_seed(seed, PREEMPTIONS, RUNS), race);
}
