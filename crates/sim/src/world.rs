//! Everything but the threads: hosts, processes, their kernels and devices, and the network between them.

use std::collections::BTreeMap;
use std::mem;
use std::net::Ipv4Addr;
use std::panic::Location;

use fastrand::Rng;
use ucma::internal::abi::Errno;
use ucma::internal::simulation::Static;

use crate::adapter::Adapter;
use crate::kernel::state::{Device, State as Kernel};
use crate::kernel::{Alarm, Effect, Packet};
use crate::network::{Lane, Links, Network};
use crate::nic::memory::Registration;
use crate::nic::{self, Nic, Object};
use crate::signal::Signal;

/// 198.18.0.0/15 is set aside for tests of networks.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PREFIX_LEN: u32 = 15;

pub struct World {
    pub network: Network<Event>,
    pub kernel: Kernel,
    pub nic: Nic,
    /// A host has one device, whose index is the host's.
    pub hosts: Vec<Host>,
    pub processes: Vec<Process>,
    /// The open files of the connection manager, each with its process.
    pub files: BTreeMap<usize, (usize, Signal)>,
}

pub enum Event {
    Packet(Packet),
    Alarm(Alarm),
    Nic(nic::Event),
}

pub struct Host {
    pub name: String,
    pub adapter: Adapter,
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
            hosts: Vec::new(),
            processes: Vec::new(),
            files: BTreeMap::new(),
        }
    }

    pub fn find_host(&self, name: &str) -> Option<usize> {
        self.hosts.iter().position(|host| host.name.eq_ignore_ascii_case(name))
    }

    pub fn add_host(&mut self, name: &str, adapter: Adapter) -> usize {
        let host = self.hosts.len();
        let ip = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + host as u32);
        self.kernel.devices.push(Device {
            guid: 0x0200 << 48 | u64::from(ip.to_bits()),
            is_iwarp: adapter.is_iwarp,
            swaps_depths: adapter.swaps_depths(),
            ..Device::new(host, ip, PREFIX_LEN)
        });
        self.hosts.push(Host {
            name: name.to_owned(),
            adapter,
            is_down: false,
            locked_memory_limit: None,
            calls_until_failure: None,
        });
        host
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

    pub fn has_device(&self, process: usize) -> bool {
        let Process { host, stage, .. } = self.processes[process];
        stage != Stage::Killed && !self.kernel.devices[host].is_unplugged
    }

    /// Counts a call that can fail for lack of memory, and tells whether this one must.
    pub fn is_call_failing(&mut self, process: usize) -> bool {
        let left = &mut self.hosts[self.processes[process].host].calls_until_failure;
        let is_failing = *left == Some(0);
        *left = left.and_then(|left| left.checked_sub(1));
        is_failing
    }

    /// Fails as a call into the kernel would: for a removed device, or on demand.
    pub fn enter_kernel(&mut self, process: usize) -> Result<(), Errno> {
        if !self.has_device(process) {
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
        self.enter_kernel(object.process)?;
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
        self.nic.memory.register(handle, registration);
        Ok(())
    }

    pub fn destroy(&mut self, process: usize, handle: u32) {
        self.processes[process].locked_memory -= self.nic.destroy(handle);
    }

    pub fn remove_device(&mut self, device: usize) {
        if !self.kernel.devices[device].is_unplugged {
            self.kernel.remove_device(device);
            self.nic.remove_device(device);
        }
    }

    pub fn cut_power(&mut self, host: usize) {
        self.hosts[host].is_down = true;
        self.nic.abort_sockets(host, self.network.links());
    }

    pub fn change_links(&mut self, change: impl FnOnce(&mut Links)) {
        self.run_due();
        self.network.change_links(change);
    }

    /// Delivers the packets and fires the timers whose time has come.
    pub fn run_due(&mut self) {
        while let Some((route, event)) = self.network.take_due() {
            match event {
                _ if route.is_some_and(|(_, to)| self.hosts[to].is_down) => {}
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
            Effect::Send(packet) if self.hosts[packet.from].is_down => {}
            Effect::Send(packet) => {
                let lane =
                    if self.hosts[packet.from].adapter.is_iwarp { Lane::Tcp } else { Lane::Management };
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
            self.destroy(process, handle);
        }
        self.settle();
    }

    /// Frees all that it can. The threads that were killed keep the rest alive for good.
    pub fn shut_down(&mut self) {
        self.processes.iter_mut().for_each(|process| process.stage = Stage::Killed);
        let devices = mem::take(&mut self.kernel.devices);
        (self.kernel, self.nic, self.files) = Default::default();
        self.kernel.devices = devices;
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
