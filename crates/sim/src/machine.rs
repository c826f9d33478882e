//! A simulated host as the library sees it.

use std::fmt;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use ucma::cm::PortSpace;
use ucma::internal::abi::*;
use ucma::internal::simulation::{Host, Static};
use ucma_sim_kernel::File;
use zerocopy::FromBytes;

use crate::provider::LIBRARY;
use crate::signal::Signal;
use crate::threads::{self, Core, Seat};
use crate::world::{Stage, World};

/// The host of whichever simulated thread calls.
pub struct Machine;

fn with_seat<T>(work: impl FnOnce(&Seat) -> T) -> T {
    threads::current(work).expect("the library asks only on simulated threads")
}

fn with_process<T>(work: impl FnOnce(&mut World, usize) -> T) -> T {
    with_seat(|seat| seat.core.with_world(|world| work(world, seat.process)))
}

impl Host for Machine {
    fn open_kernel(&self) -> Result<Arc<dyn Kernel>, Errno> {
        let (core, events, wakeup) =
            (with_seat(|seat| Arc::clone(&seat.core)), Signal::new()?, Signal::new()?);
        with_process(|world, process| {
            if world.is_call_failing(process) {
                return Err(libc::ENOMEM);
            }
            let file = File::new(world.processes[process].host, events.0.as_raw_fd());
            let file = world.kernel.files.insert(file) as usize;
            world.files.insert(file, (process, events.clone()));
            Ok(Arc::new(Descriptor { core, process, file, events, wakeup }) as _)
        })
    }

    fn library(&self) -> Static {
        &LIBRARY
    }

    fn local(&self, address: usize, create: fn() -> Static) -> Static {
        with_process(|world, process| *world.processes[process].statics.entry(address).or_insert_with(create))
    }

    fn source_towards(&self, peer: IpAddr) -> Option<IpAddr> {
        with_process(|world, process| {
            let device = world.kernel.device_towards(world.processes[process].host, None, peer)?;
            Some(world.kernel.devices[device].ip.into())
        })
    }

    fn driver_id(&self, device: u32) -> Option<u32> {
        with_process(|world, process| {
            let adapter = world.adapters.get(device as usize)?;
            world.has_device(process, device as usize).then_some(adapter.driver)
        })
    }

    fn locked_memory_limit(&self) -> Option<u64> {
        with_process(|world, process| world.host_of(process).locked_memory_limit)
    }
}

/// An open file of the connection manager.
struct Descriptor {
    core: Arc<Core>,
    process: usize,
    file: usize,
    events: Signal,
    wakeup: Signal,
}

impl Descriptor {
    /// A killed process's file is closed, even if it had lent the channel to another.
    fn is_open(&self, world: &World) -> bool {
        world.processes[self.process].stage != Stage::Killed
    }

    fn run(&self, world: &mut World, call: &mut Call<'_>) -> Result<(), Errno> {
        let is_modelled = match call.code() {
            CreateId::CODE => CreateId::read_from_bytes(call.request())
                .is_ok_and(|command| PortSpace::from_raw(command.ps) == Some(PortSpace::Tcp)),
            ResolveIbService::CODE | WriteCmEvent::CODE => false,
            _ => true,
        };
        match call.code() {
            _ if !self.is_open(world) => return Err(libc::EBADF),
            _ if !is_modelled => return Err(libc::EOPNOTSUPP),
            GetEvent::CODE | DestroyId::CODE | MigrateId::CODE => {}
            _ => world.kernel.fault = world.is_call_failing(self.process).then_some((0, libc::ENOMEM)),
        }
        let outcome = world.kernel.execute(self.file, call);
        if world.kernel.file(self.file).queue.is_empty() {
            self.events.clear();
        } else if call.code() == MigrateId::CODE {
            self.events.set();
        }
        outcome
    }
}

impl Kernel for Descriptor {
    fn execute(&self, call: &mut Call<'_>) -> Result<(), Errno> {
        threads::step();
        let outcome = self.core.with_world(|world| self.run(world, call));
        threads::note_progress(outcome.is_ok());
        outcome
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<(), Errno> {
        const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);
        let mut fds =
            [&self.events, &self.wakeup].map(|signal| PollFd::new(signal.0.as_fd(), PollFlags::POLLIN));
        let timeout = timeout.map(|timeout| timeout.min(LONGEST).into());
        ppoll(&mut fds, timeout, None).map(drop).map_err(|errno| errno as Errno)
    }

    fn wake(&self) {
        self.wakeup.set();
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.core.with_world(|world| {
            if self.is_open(world) {
                world.kernel.release(self.file);
                world.files.remove(&self.file);
            }
        });
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Descriptor").field("file", &self.file).finish_non_exhaustive()
    }
}
