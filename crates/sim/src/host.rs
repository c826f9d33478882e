//! Hosts, their processes, and what can befall them.

use std::fmt;
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ucma::internal::simulation::outside;

use crate::adapter::Adapter;
use crate::device::Device;
use crate::threads::{self, Core, Verdict, Wait, message_of};
use crate::world::{Stage, TEST, World};

/// A machine, which starts with one RDMA device. Other hosts reach it by its name or its [address](Self::ip).
#[derive(Clone)]
pub struct Host {
    pub(crate) core: Arc<Core>,
    pub(crate) index: usize,
}

impl Host {
    /// The IPv4 address of its first device, which its name stands for.
    pub fn ip(&self) -> IpAddr {
        self.device(0).ip()
    }

    /// One of its devices, which count from 0 in the order that they were added.
    ///
    /// # Panics
    /// If it has never had that many.
    #[track_caller]
    pub fn device(&self, number: usize) -> Device {
        let found = self.core.with_world(|world| world.hosts[self.index].devices.get(number).copied());
        let Some(index) = found else { panic!("{self:?} has no device {number}") };
        Device { core: Arc::clone(&self.core), index }
    }

    /// Adds a device like its first, which reaches only the devices on the same network.
    ///
    /// Each host's first device is on network 0, which is 198.18.0.0/15. Any other is 10.`network`.0.0/16.
    pub fn add_device(&self, network: u8) -> Device {
        let adapter = self.core.with_world(|world| world.adapters[world.hosts[self.index].devices[0]]);
        self.add_device_with(network, adapter)
    }

    /// [Adds a device](Self::add_device) of another kind. RoCE and iWARP do not hear each other.
    pub fn add_device_with(&self, network: u8, adapter: Adapter) -> Device {
        let index = self.core.with_world(|world| world.add_device(self.index, network, adapter));
        Device { core: Arc::clone(&self.core), index }
    }

    /// Starts a process. The threads and runtimes that `main` starts belong to it too.
    ///
    /// This returns once the process waits for something, so a server is listening by then. A panic in it
    /// fails the run, unless that is [expected](crate::Fabric::expect_panic).
    #[track_caller]
    pub fn spawn<T: Send + 'static>(&self, main: impl FnOnce() -> T + Send + 'static) -> Process<T> {
        let process = self.start(Location::caller(), main);
        threads::current(|seat| seat.wait(Wait::Quiet, None));
        process
    }

    pub(crate) fn start<T: Send + 'static>(
        &self,
        spawned_at: &'static Location<'static>,
        main: impl FnOnce() -> T + Send + 'static,
    ) -> Process<T> {
        let (index, name) = self.core.with_world(|world| {
            (world.add_process(self.index, spawned_at), world.hosts[self.index].name.clone())
        });
        let (core, seat) = (Arc::clone(&self.core), self.core.add_thread(index));
        let (sender, output) = mpsc::channel();
        let run = move || {
            seat.occupy();
            match catch_unwind(AssertUnwindSafe(main)) {
                Ok(value) => {
                    core.with_world(|world| world.processes[index].stage = Stage::Returned);
                    drop(sender.send(value));
                }
                Err(panic)
                    if index != TEST
                        && core.with(|_, scheduler| scheduler.panics.excuse(message_of(&*panic))) =>
                {
                    drop(sender);
                    kill(&core, |_, process| process == index);
                }
                Err(panic) => core.end(Verdict::Panicked(panic)),
            }
        };
        if let Err(error) = outside(|| std::thread::Builder::new().name(name).spawn(run).map(drop)) {
            self.core.end(Verdict::Failed(format!("no thread could be started for a process: {error}")));
        }
        Process { core: Arc::clone(&self.core), index, output }
    }

    /// Cuts its power. Its processes die, no peer is told, and it is silent until the next [`spawn`](Self::spawn).
    pub fn crash(&self) {
        self.core.with_world(|world| world.cut_power(self.index));
        kill(&self.core, |world, process| world.processes[process].host == self.index);
    }

    /// [Removes](Device::remove) all its devices.
    pub fn remove_device(&self) {
        self.core.with_world(|world| {
            world.hosts[self.index]
                .devices
                .clone()
                .into_iter()
                .for_each(|device| world.remove_device(device));
        });
    }

    /// Limits the memory that each of its processes may register, as `ulimit -l` does.
    pub fn limit_locked_memory(&self, bytes: u64) {
        self.core.with_world(|world| world.hosts[self.index].locked_memory_limit = Some(bytes));
    }

    /// Makes one call on this host fail with `ENOMEM`, after `skipped` others have succeeded.
    ///
    /// The calls that count are the connection manager's commands, and the verbs that make, move or query a
    /// queue or register memory. Fetching, posting, polling and destroying do not.
    pub fn fail_call(&self, skipped: u32) {
        self.core.with_world(|world| world.hosts[self.index].calls_until_failure = Some(skipped));
    }

    /// Whether the failure from [`fail_call`](Self::fail_call) has yet to come.
    pub fn is_failure_pending(&self) -> bool {
        self.core.with_world(|world| world.hosts[self.index].calls_until_failure.is_some())
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.core.with_world(|world| world.hosts[self.index].name.clone());
        f.debug_tuple("Host").field(&name).finish()
    }
}

/// A simulated process. Dropping this leaves it running, until the run ends.
pub struct Process<T> {
    core: Arc<Core>,
    index: usize,
    output: mpsc::Receiver<T>,
}

impl<T> Process<T> {
    /// Waits for its function to return, and gives the value.
    ///
    /// # Panics
    /// If its host has crashed before that.
    #[track_caller]
    pub fn join(self) -> T {
        let value = match self.core.with_world(|world| world.processes[self.index].stage) {
            Stage::Killed => self.output.try_recv().ok(),
            _ => self.output.recv().ok(),
        };
        value.expect("the process has died before it returned")
    }

    /// Whether its function has returned, or it has died.
    pub fn is_finished(&self) -> bool {
        self.core.with_world(|world| world.processes[self.index].stage != Stage::Running)
    }

    /// Stops all its threads as `SIGSTOP` does. Its kernel and its devices still answer its peers.
    pub fn freeze(&self) {
        self.core.with(|_, scheduler| scheduler.freeze(self.index));
        // The caller may be among them.
        threads::current(|seat| {
            (seat.process == self.index).then(|| seat.give_way(Wait::Nothing, Duration::ZERO))
        });
    }

    /// Lets it run on after a [`freeze`](Self::freeze). Its clock has not stood still.
    pub fn thaw(&self) {
        self.core.with(|_, scheduler| scheduler.thaw(self.index));
    }

    /// Kills it as `SIGKILL` does. No destructor runs, and its kernel closes its connections.
    pub fn kill(self) {
        kill(&self.core, |_, process| process == self.index);
    }
}

impl<T> fmt::Debug for Process<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Process").field(&self.core.with_world(|world| world.describe(self.index))).finish()
    }
}

fn kill(core: &Core, is_wanted: impl Fn(&World, usize) -> bool) {
    let victims: Vec<_> = core.with(|world, scheduler| {
        scheduler.kill(|process| is_wanted(world, process));
        (0..world.processes.len()).filter(|&process| is_wanted(world, process)).collect()
    });
    core.with_world(|world| victims.iter().for_each(|&process| world.kill(process)));
    // The caller may be among them.
    threads::current(|seat| victims.contains(&seat.process).then(|| seat.wait(Wait::Nothing, None)));
}
