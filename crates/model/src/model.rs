//! The model, as its users and the library see it.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, mem};

use ucma::cm::{EventChannel, Identifier};
use ucma::internal::abi::{Call, Errno, Kernel};
use ucma::internal::{Table, channel_on};
use ucma_sim_kernel::{Device, Effect, Fetched, File, Serial, Stage, State};

use crate::Threads;

/// What the kernel holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Open descriptors.
    pub files: usize,
    /// Ids, less the children of requests that are not fetched yet.
    pub ids: usize,
    /// Multicast joins that nobody has tried to leave.
    pub joins: usize,
}

fn ip_of(device: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 1, device as u8, 1)
}

/// One machine with two RoCE devices, and one process's table.
#[derive(Debug)]
pub struct Model {
    state: Mutex<State>,
    threads: Box<dyn Threads>,
    table: Arc<Table>,
}

impl Model {
    /// How many devices there are.
    pub const DEVICES: usize = 2;

    /// A machine on which nothing has happened yet.
    pub fn new(threads: impl Threads + 'static) -> Arc<Self> {
        let mut state = State::default();
        state.devices.extend((0..Self::DEVICES).map(|device| Device::new(0, ip_of(device), 24)));
        Arc::new(Self { state: Mutex::new(state), threads: Box::new(threads), table: Arc::default() })
    }

    /// A device's address. No other host on its /24 answers, and other networks have no route.
    ///
    /// It is a loopback address because the library explains some errors by asking the real host
    /// for its route.
    pub fn address(device: usize, port: u16) -> SocketAddr {
        (ip_of(device), port).into()
    }

    /// Opens a descriptor.
    pub fn channel(self: &Arc<Self>) -> EventChannel {
        // MIGRATE_ID names a descriptor by its number, so each needs a real one.
        let stand_in = fs::File::open("/dev/null").expect("/dev/null opens");
        let file = self.with(|state| state.files.insert(File::new(0, stand_in.as_raw_fd()))) as usize;
        channel_on(Arc::new(Descriptor { model: Arc::clone(self), file, stand_in }), Arc::clone(&self.table))
    }

    /// The library's table.
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Removes a device, unless it is gone already.
    pub fn remove_device(&self, device: usize) {
        self.threads.switch();
        self.with(|state| state.remove_device(device));
    }

    /// Brings a device back.
    pub fn add_device(&self, device: usize) {
        self.with(|state| state.devices[device].is_unplugged = false);
    }

    /// Fires the timers: clients resend the requests that a full backlog dropped, and time-waits end.
    pub fn pass_time(&self) {
        self.with(State::pass_time);
    }

    /// Makes one command fail, after `skipped` others. Those that the real kernel never fails for
    /// lack of resources, DESTROY_ID and MIGRATE_ID, are spared.
    pub fn fail_command(&self, skipped: u32, errno: Errno) {
        self.with(|state| state.fault = Some((skipped, errno)));
    }

    /// Raises an event that nothing asked for, if the id is a client or a child.
    pub fn raise(&self, id: Serial, event: u32, status: i32) {
        self.with(|state| {
            let is_target = |stage| !matches!(stage, Stage::Idle | Stage::Bound | Stage::Listening);
            if let Some(handle) = state.ids.find(|found| found.serial == id && is_target(found.stage)) {
                state.raise(handle, ucma_sim_kernel::event(event, status));
            }
        });
    }

    /// The kernel's id behind `id`, which must have just been created or accepted.
    pub fn serial(&self, id: &Identifier) -> Serial {
        let newest = self.with(|state| {
            let named = state.ids.values().filter(|found| found.uid == id.key().as_u64());
            named.map(|found| found.serial.0).max()
        });
        Serial(newest.expect("the kernel knows the id's key"))
    }

    /// Whether the id is not destroyed, or the join not left.
    pub fn is_alive(&self, serial: Serial) -> bool {
        self.with(|state| {
            state.ids.values().any(|id| id.serial == serial)
                || state.joins.values().any(|join| join.serial == serial && !join.is_abandoned)
        })
    }

    /// The events fetched since the last call, in order.
    pub fn take_fetched(&self) -> Vec<Fetched> {
        self.with(|state| mem::take(&mut state.fetched))
    }

    /// How many events wait on the channel's descriptor.
    pub fn queued(&self, channel: &EventChannel) -> usize {
        self.with(|state| {
            let file = state.files.values().find(|file| file.number == channel.as_raw_fd());
            file.expect("the channel is this model's").queue.len()
        })
    }

    /// Counts what the kernel holds. Fails if the library has broken a rule of the kernel's.
    #[track_caller]
    pub fn census(&self) -> Census {
        let (census, misuses) = self.with(|state| {
            let queued = state.files.values().flat_map(|file| &file.queue);
            let census = Census {
                files: state.files.values().count(),
                ids: state.ids.values().count() - queued.filter(|queued| queued.child.is_some()).count(),
                joins: state.joins.values().filter(|join| !join.is_abandoned).count(),
            };
            (census, state.misuses.clone())
        });
        assert!(misuses.is_empty(), "the library misused the kernel: {misuses:?}");
        census
    }

    /// Fails unless both the kernel and the table are empty.
    #[track_caller]
    pub fn assert_empty(&self) {
        assert_eq!(self.census(), Census::default(), "left in the kernel");
        assert_eq!(self.table.listed(), 0, "left in the table");
    }

    /// One atomic step of the kernel. Its packets arrive at once, and no alarm rings.
    fn with<T>(&self, step: impl FnOnce(&mut State) -> T) -> T {
        let mut state = ucma::internal::lock(&self.state);
        let outcome = step(&mut state);
        while !state.effects.is_empty() {
            for effect in mem::take(&mut state.effects) {
                if let Effect::Send(packet) = effect {
                    state.receive(&packet);
                }
            }
        }
        let woken = mem::take(&mut state.woken);
        drop(state);
        woken.into_iter().for_each(|file| self.threads.wake(file));
        outcome
    }
}

#[derive(Debug)]
struct Descriptor {
    model: Arc<Model>,
    file: usize,
    stand_in: fs::File,
}

impl Kernel for Descriptor {
    fn execute(&self, call: &mut Call<'_>) -> Result<(), Errno> {
        self.model.threads.switch();
        self.model.with(|state| state.execute(self.file, call))
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<(), Errno> {
        self.model.threads.switch();
        if !self.model.with(|state| state.file(self.file).is_readable()) {
            self.model.threads.sleep(self.file, timeout);
        }
        Ok(())
    }

    fn wake(&self) {
        self.model.threads.switch();
        self.model.with(|state| {
            state.file(self.file).is_woken = true;
            state.woken.push(self.file);
        });
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stand_in.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.model.with(|state| state.close(self.file));
    }
}
