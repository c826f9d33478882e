//! Everything but the threads: hosts, processes, their kernels and devices, and the network between them.

use std::collections::BTreeMap;
use std::mem;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::panic::Location;

use fastrand::Rng;
use ucma::internal::abi::Errno;
use ucma::internal::simulation::Static;
use ucma::internal::sys::IBV_ACCESS_LOCAL_WRITE;
use ucma_sim_kernel::{Alarm, Device, Effect, Packet, State as Kernel};

use crate::adapter::Adapter;
use crate::leftovers;
use crate::network::{Lane, Links, Network};
use crate::nic::memory::Registration;
use crate::nic::{self, Nic, Object};
use crate::signal::Signal;

/// The test itself is the first process.
pub const TEST: usize = 0;

/// A network's address, and the length of its prefix. 198.18.0.0/15 is set aside for tests of networks.
fn prefix_of(network: u8) -> (Ipv4Addr, u32) {
    if network == 0 { (Ipv4Addr::new(198, 18, 0, 0), 15) } else { (Ipv4Addr::new(10, network, 0, 0), 16) }
}

pub struct World {
    pub network: Network<Event>,
    pub kernel: Kernel,
    pub nic: Nic,
    /// The kind of each of the kernel's devices.
    pub adapters: Vec<Adapter>,
    /// How many devices each network has.
    addresses_given: BTreeMap<u8, u32>,
    pub hosts: Vec<Host>,
    pub processes: Vec<Process>,
    /// The open files of the connection manager, each with its process.
    pub files: BTreeMap<usize, (usize, Signal)>,
    /// The memory that devices may write, by registration. A kill leaves it listed, since that frees none.
    writable: BTreeMap<u32, Range<usize>>,
}

pub enum Event {
    Packet(Packet),
    Alarm(Alarm),
    Nic(nic::Event),
}

pub struct Host {
    pub name: String,
    pub devices: Vec<usize>,
    pub is_down: bool,
    pub locked_memory_limit: Option<u64>,
    /// How many more calls succeed before one fails.
    pub calls_until_failure: Option<u32>,
}

pub struct Process {
    pub host: usize,
    pub stage: Stage,
    pub spawned_at: &'static Location<'static>,
    pub locked_memory: u64,
    /// Its values of the library's statics, by their addresses.
    pub statics: BTreeMap<usize, Static>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Running,
    /// Its function has returned. Its other threads go on.
    Returned,
    Killed,
}

impl World {
    pub fn new(rng: Rng) -> Self {
        Self {
            network: Network::new(rng),
            kernel: Kernel::default(),
            nic: Nic::default(),
            adapters: Vec::new(),
            addresses_given: BTreeMap::new(),
            hosts: Vec::new(),
            processes: Vec::new(),
            files: BTreeMap::new(),
            writable: BTreeMap::new(),
        }
    }

    pub fn find_host(&self, name: &str) -> Option<usize> {
        self.hosts.iter().position(|host| host.name.eq_ignore_ascii_case(name))
    }

    pub fn add_host(&mut self, name: &str, adapter: Adapter) -> usize {
        let host = self.hosts.len();
        self.hosts.push(Host {
            name: name.to_owned(),
            devices: Vec::new(),
            is_down: false,
            locked_memory_limit: None,
            calls_until_failure: None,
        });
        self.add_device(host, 0, adapter);
        host
    }

    pub fn add_device(&mut self, host: usize, network: u8, adapter: Adapter) -> usize {
        let (index, (prefix, prefix_len)) = (self.adapters.len(), prefix_of(network));
        let count = self.addresses_given.entry(network).or_default();
        *count += 1;
        let ip = Ipv4Addr::from_bits(prefix.to_bits() + *count);
        self.kernel.devices.push(Device {
            guid: 0x0200 << 48 | u64::from(ip.to_bits()),
            is_iwarp: adapter.is_iwarp,
            swaps_depths: adapter.swaps_depths,
            ..Device::new(host, ip, prefix_len)
        });
        self.adapters.push(adapter);
        self.hosts[host].devices.push(index);
        index
    }

    /// The address that a host's name stands for.
    pub fn look_up(&self, name: &str) -> Option<Ipv4Addr> {
        self.find_host(name).map(|host| self.kernel.devices[self.hosts[host].devices[0]].ip)
    }

    pub fn add_process(&mut self, host: usize, spawned_at: &'static Location<'static>) -> usize {
        self.hosts[host].is_down = false;
        let (stage, statics) = (Stage::Running, BTreeMap::new());
        self.processes.push(Process { host, stage, spawned_at, locked_memory: 0, statics });
        self.processes.len() - 1
    }

    pub fn host_of(&self, process: usize) -> &Host {
        &self.hosts[self.processes[process].host]
    }

    pub fn describe(&self, process: usize) -> String {
        format!("the process on {:?} from {}", self.host_of(process).name, self.processes[process].spawned_at)
    }

    pub fn describe_thread(&self, process: usize, name: Option<&str>) -> String {
        let thread = name.map_or_else(|| "a thread".to_owned(), |name| format!("thread {name:?}"));
        format!("{thread} of {}", self.describe(process))
    }

    pub fn has_device(&self, process: usize, device: usize) -> bool {
        self.processes[process].stage != Stage::Killed && !self.kernel.devices[device].is_unplugged
    }

    fn has_power(&self, device: usize) -> bool {
        !self.hosts[self.kernel.devices[device].host].is_down
    }

    /// Counts a call that can fail for lack of memory, and tells whether this one must.
    pub fn is_call_failing(&mut self, process: usize) -> bool {
        let left = &mut self.hosts[self.processes[process].host].calls_until_failure;
        let is_failing = *left == Some(0);
        *left = left.and_then(|left| left.checked_sub(1));
        is_failing
    }

    /// Fails as a call into the kernel would: for a removed device, or on demand.
    pub fn enter_kernel(&mut self, process: usize, device: usize) -> Result<(), Errno> {
        if !self.has_device(process, device) {
            return Err(libc::EIO);
        }
        if self.is_call_failing(process) { Err(libc::ENOMEM) } else { Ok(()) }
    }

    /// Lists a new object of a device. `fill` makes it, given its handle.
    pub fn create(
        &mut self,
        object: Object,
        fill: impl FnOnce(&mut Self, u32) -> Result<(), Errno>,
    ) -> Result<u32, Errno> {
        self.enter_kernel(object.process, object.device)?;
        let handle = self.nic.new_handle()?;
        fill(self, handle)?;
        self.nic.objects.insert(handle, object);
        Ok(handle)
    }

    pub fn pin(&mut self, process: usize, handle: u32, registration: Registration) -> Result<(), Errno> {
        let total = self.processes[process].locked_memory + registration.pinned();
        match self.host_of(process).locked_memory_limit {
            Some(0) => return Err(libc::EPERM),
            Some(limit) if total > limit => return Err(libc::ENOMEM),
            _ => self.processes[process].locked_memory = total,
        }
        if registration.access & IBV_ACCESS_LOCAL_WRITE != 0 {
            let start = registration.address as usize;
            self.writable.insert(handle, start..start + registration.len as usize);
        }
        self.nic.memory.register(handle, registration);
        Ok(())
    }

    pub fn destroy(&mut self, process: usize, handle: u32) {
        self.writable.remove(&handle);
        self.processes[process].locked_memory -= self.nic.destroy(handle);
    }

    pub fn remove_device(&mut self, device: usize) {
        if !self.kernel.devices[device].is_unplugged {
            self.kernel.remove_device(device);
            self.nic.remove_device(device);
        }
    }

    pub fn set_port(&mut self, device: usize, is_up: bool) {
        let was_down = self.kernel.devices[device].is_down;
        if was_down == is_up && !self.kernel.devices[device].is_unplugged {
            self.change_links(|links| {
                _ = if is_up { links.down.remove(&device) } else { links.down.insert(device) }
            });
            self.kernel.devices[device].is_down = !is_up;
            self.nic.announce_port(device, is_up);
        }
    }

    pub fn cut_power(&mut self, host: usize) {
        self.hosts[host].is_down = true;
        for &device in &self.hosts[host].devices {
            self.nic.abort_sockets(device, self.network.links());
        }
    }

    pub fn change_links(&mut self, change: impl FnOnce(&mut Links)) {
        self.run_due();
        self.network.change_links(change);
    }

    /// Delivers the packets and fires the timers whose time has come.
    pub fn run_due(&mut self) {
        while let Some((route, event)) = self.network.take_due() {
            match event {
                _ if route.is_some_and(|(_, to)| !self.has_power(to)) => {}
                Event::Packet(packet) => self.kernel.receive(&packet),
                Event::Alarm(alarm) if self.network.links().is_held(alarm.link) => {
                    self.network.set_timer(alarm.delay, Event::Alarm(alarm));
                }
                Event::Alarm(alarm) => self.kernel.ring(alarm),
                Event::Nic(event) => self.nic.handle(event, self.network.links()),
            }
            self.settle();
        }
    }

    /// Does what the kernel and the devices have asked for.
    pub fn settle(&mut self) {
        while !self.kernel.effects.is_empty() || !self.nic.effects.is_empty() {
            // What a device has given to TCP goes before the close that follows.
            for effect in mem::take(&mut self.nic.effects) {
                match effect {
                    nic::Effect::Send(route, lane, packet) => {
                        self.network.send(route, lane, Event::Nic(packet))
                    }
                    nic::Effect::Set(delay, timer) => self.network.set_timer(delay, Event::Nic(timer)),
                    nic::Effect::Break(id) => self.kernel.break_connection(id),
                }
            }
            for effect in mem::take(&mut self.kernel.effects) {
                self.apply(effect);
            }
        }
        for file in mem::take(&mut self.kernel.woken) {
            self.files.get(&file).into_iter().for_each(|(_, signal)| signal.set());
        }
        self.kernel.fetched.clear();
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Send(packet) if !self.has_power(packet.from) => {}
            Effect::Send(packet) => {
                let lane = if self.adapters[packet.from].is_iwarp { Lane::Tcp } else { Lane::Management };
                self.network.send((packet.from, packet.to), lane, Event::Packet(packet));
            }
            Effect::Set(alarm) => self.network.set_timer(alarm.delay, Event::Alarm(alarm)),
            Effect::Start(stream) => self.nic.start_stream(stream),
            Effect::Stop { qp } => self.nic.fail_queue_pair(qp),
        }
    }

    /// Takes back all that the process holds, as the kernel does when one dies.
    pub fn kill(&mut self, process: usize) {
        self.processes[process].stage = Stage::Killed;
        for file in self.files_of(process) {
            self.kernel.release(file);
            self.files.remove(&file);
        }
        for handle in self.nic.select(|object| object.process == process) {
            self.nic.destroy(handle);
        }
        self.settle();
    }

    /// Frees all that it can. The threads that were killed keep the rest alive for good.
    pub fn shut_down(&mut self) {
        self.processes.iter_mut().for_each(|process| process.stage = Stage::Killed);
        let devices = mem::take(&mut self.kernel.devices);
        (self.kernel, self.nic, self.files) = Default::default();
        self.kernel.devices = devices;
        self.network.clear();
        for addresses in mem::take(&mut self.writable).into_values() {
            // SAFETY: the run is over, and nobody has deregistered the memory.
            unsafe { leftovers::discard(addresses) };
        }
    }

    fn files_of(&self, process: usize) -> Vec<usize> {
        self.files.iter().filter(|(_, (owner, _))| *owner == process).map(|(&file, _)| file).collect()
    }

    /// What the processes that have returned still hold, a line for each kind.
    pub fn leaks(&self) -> Vec<String> {
        let ids = self.kernel.ids.values().filter_map(|id| Some((self.files.get(&id.file)?.0, "id")));
        let files = self.files.values().map(|&(process, _)| (process, "event channel"));
        let objects = self.nic.objects.values().map(|object| (object.process, object.kind));
        let mut counts = BTreeMap::new();
        for (process, kind) in ids.chain(files).chain(objects) {
            if self.processes[process].stage == Stage::Returned {
                *counts.entry((process, kind)).or_insert(0) += 1;
            }
        }
        let line = |((process, kind), count): ((usize, &str), u32)| {
            format!("{} left {count} {kind}{}", self.describe(process), if count == 1 { "" } else { "s" })
        };
        counts.into_iter().map(line).collect()
    }
}
