//! What goes wrong while the others work.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use testkit::{Child, Fabric, Impairment, Netem, Rng, ScratchDevice, Transport};

use crate::tally::Tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Fault {
    /// Lose and delay packets between the two RoCE devices
    Packets,
    /// Kill the peer process, and start another
    Kill,
    /// Remove a RoCE device that is in use, and add it again
    RemoveRoce,
    /// The same, with an iWARP device
    RemoveIwarp,
    /// Run out of file descriptors
    Descriptors,
    /// Interrupt every thread's system calls
    Signals,
}

const HEALTHY: &str = "loss 0%";

/// What the faults act on.
#[derive(Debug)]
pub struct Rig {
    /// A RoCE and an iWARP device.
    pub removable: [ScratchDevice; 2],
    /// In place throughout. Adding or removing a queueing discipline drops packets with an error, on
    /// which Soft-RoCE in Linux 6.12 stops sending connection messages for good.
    netem: Netem,
}

impl Rig {
    pub fn new() -> Self {
        Self {
            removable: [Transport::Roce, Transport::Iwarp].map(ScratchDevice::new),
            netem: Netem::new(HEALTHY),
        }
    }

    /// Runs `work` with these settings on the link of that transport.
    pub fn impaired(&self, fabric: Fabric, settings: &str, work: impl FnOnce()) {
        let _loopback = fabric.is_iwarp().then(|| Impairment::new(fabric, settings));
        self.netem.change(settings);
        work();
        self.netem.change(HEALTHY);
    }
}

#[derive(Debug)]
pub struct Faults<'a> {
    kinds: Vec<Fault>,
    rig: &'a Rig,
    peer_command: Command,
    peer: Option<Child>,
    rng: Rng,
}

impl<'a> Faults<'a> {
    /// Starts the peer.
    pub fn new(kinds: &[Fault], rig: &'a Rig, peer_command: Command, rng: Rng) -> Self {
        let mut faults = Self { kinds: kinds.to_vec(), rig, peer_command, peer: None, rng };
        faults.replace_peer();
        faults
    }

    /// Strikes in rounds, each with every fault once. An impaired link lasts through the fault that
    /// follows it in its round.
    pub fn strike_until(&mut self, tally: &Tally, is_done: impl Fn() -> bool) {
        loop {
            self.rng.shuffle(&mut self.kinds);
            let (start, mut previous) = (Instant::now(), None);
            for fault in self.kinds.clone() {
                tally.step(|| self.strike(fault));
                tally.add(format!("faults: {fault:?}"));
                self.pause(1000);
                if previous.replace(fault) == Some(Fault::Packets) {
                    self.rig.netem.change(HEALTHY);
                }
            }
            self.rig.netem.change(HEALTHY);
            // Faults take much of an emulated CPU, so the others get as long again without any.
            let next_round = Instant::now() + start.elapsed();
            while !is_done() && Instant::now() < next_round {
                self.pause(200);
            }
            if is_done() {
                return;
            }
        }
    }

    fn strike(&mut self, fault: Fault) {
        match fault {
            Fault::Packets => {
                let settings = ["loss 3%", "delay 5ms 5ms", "loss 1% delay 2ms duplicate 2%", "loss 100%"];
                self.rig.netem.change(settings[self.rng.usize(..settings.len())]);
            }
            Fault::Kill => self.replace_peer(),
            Fault::RemoveRoce | Fault::RemoveIwarp => {
                let device = &self.rig.removable[usize::from(fault == Fault::RemoveIwarp)];
                device.delete();
                self.pause(100);
                device.add();
            }
            Fault::Descriptors => {
                let lowest_free = File::open("/dev/null").unwrap().as_raw_fd();
                let usual = limit_descriptors(lowest_free as u64 + self.rng.u64(..3));
                self.pause(300);
                limit_descriptors(usual);
            }
            Fault::Signals => interrupt_all_threads(Duration::from_millis(300)),
        }
    }

    fn replace_peer(&mut self) {
        if let Some(mut peer) = self.peer.take() {
            let was_running = peer.is_running();
            let output = peer.kill();
            assert!(was_running, "the peer ended by itself:\n{}", output.stderr);
        }
        let seed = self.rng.u64(..).to_string();
        self.peer.insert(Child::spawn(self.peer_command.env("UCMA_SEED", seed))).wait_for_line("serving");
    }

    fn pause(&mut self, longest_ms: u64) {
        thread::sleep(Duration::from_millis(self.rng.u64(longest_ms / 4..longest_ms)));
    }
}

/// Sets the soft limit, and returns the previous one.
fn limit_descriptors(limit: u64) -> u64 {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid struct.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits), 0);
        let previous = mem::replace(&mut limits.rlim_cur, limit);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limits), 0);
        previous
    }
}

fn interrupt_all_threads(duration: Duration) {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: a zeroed action is valid, and the handler does nothing. Without SA_RESTART, calls fail.
    unsafe {
        let action = libc::sigaction { sa_sigaction: ignore as *const () as usize, ..mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut()), 0);
    }
    let start = Instant::now();
    while start.elapsed() < duration {
        for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
            let thread: i32 = task.file_name().to_string_lossy().parse().unwrap();
            // SAFETY: it touches no memory, and reaches only threads of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, process::id(), thread, libc::SIGUSR1) };
        }
        thread::sleep(Duration::from_millis(2));
    }
}
