//! The virtual machine: its hardware, and saving it once booted so that later runs start at once.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::mem;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::emulator::Emulator;
use super::failure::{Failure, console};
use super::image::Image;
use super::job::{Job, Limit};
use crate::paths::{self, Scratch};
use crate::process::{Run, Running, quote, step};

/// ERMS and FSRM invite bytewise copies, which QEMU is slow at and counts as an instruction a byte. It
/// is slow at five-level paging too.
const EMULATED_CPU: &str = "max,erms=off,fsrm=off,la57=off";
const KERNEL_OPTIONS: &str = "quiet panic=-1 mitigations=off maxcpus=1 no_timer_check";
const TICK: Duration = Duration::from_millis(20);

/// What runs the guest's instructions.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Engine {
    Kvm,
    Emulation,
    /// Emulation with a clock that advances by a nanosecond for each instruction.
    Counting,
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Hardware {
    pub engine: Engine,
    pub cpus: u32,
    pub memory_mib: u32,
}

impl Hardware {
    /// How long a boot may take. Nested KVM can be present and hang, and is of no use if it is slow.
    fn boot_limit(self) -> Duration {
        Duration::from_secs(if self.engine == Engine::Kvm { 15 } else { 600 })
    }

    fn command(self, emulator: &Emulator, image: &Image, job: &Path, out: &Path) -> Command {
        let mut qemu = emulator.command();
        qemu.args(match self.engine {
            _ if emulator.is_arm64 => &["-accel", "tcg", "-machine", "virt", "-cpu", "neoverse-n1"][..],
            Engine::Kvm => &["-accel", "kvm", "-cpu", "host"],
            Engine::Emulation => &["-accel", "tcg", "-cpu", EMULATED_CPU],
            // With `sleep=off` the clock would leap by minutes whenever the guest waits for a file.
            Engine::Counting => &["-accel", "tcg", "-cpu", EMULATED_CPU, "-icount", "shift=0,sleep=on"],
        });
        qemu.args(["-smp", &self.cpus.to_string(), "-m", &self.memory_mib.to_string()]);
        qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio"]);
        qemu.arg("-kernel").arg(&image.kernel).arg("-initrd").arg(&image.initrd);
        // QEMU translates a library anew for each address that it is loaded at, which doubles a short test's time.
        let addresses = if self.engine == Engine::Emulation { " norandmaps" } else { "" };
        let console = if emulator.is_arm64 { "ttyAMA0" } else { "ttyS0" };
        qemu.args(["-append", &format!("console={console} {KERNEL_OPTIONS}{addresses}")]);
        for (tag, folder, access) in
            [("host", Path::new("/"), ",readonly=on"), ("job", job, ""), ("out", out, "")]
        {
            let folder = folder.to_string_lossy().replace(',', ",,");
            let share =
                format!("local,path={folder},mount_tag={tag},security_model=none,multidevs=remap{access}");
            qemu.args(["-virtfs", &share]);
        }
        qemu
    }
}

/// Starts QEMU with its console in the folder `job`.
fn start(qemu: &mut Command, job: &Path) -> Result<Running> {
    // QEMU's I/O thread would preempt the guest CPU that wakes it, which holds a spinlock just then.
    // On a busy machine the other CPU then spins for whole time slices. Batch threads never preempt.
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe {
        qemu.pre_exec(|| {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &mem::zeroed());
            Ok(())
        });
    }
    let console = File::options().create(true).append(true).open(job.join("console"))?;
    qemu.stdin(Stdio::piped()).stdout(console.try_clone()?).stderr(console).start()
}

/// A guest that has booted and was saved while it waited for a job.
#[derive(Debug)]
pub struct Snapshot {
    emulator: Emulator,
    hardware: Hardware,
    state: PathBuf,
}

impl Snapshot {
    pub fn prepare(emulator: &Emulator, image: &Image, hardware: Hardware) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        let description = hardware.command(emulator, image, Path::new("job"), Path::new("out")).quoted();
        (description, emulator.command().arg("--version").read()?).hash(&mut hasher);
        if hardware.engine == Engine::Kvm {
            // The saved CPU is this machine's, and the cache may be in a shared home folder.
            let cpus = fs::read_to_string("/proc/cpuinfo")?;
            cpus.lines().find(|line| line.starts_with("flags")).hash(&mut hasher);
        }
        let state = paths::cached(&format!("snapshot-{}-{:016x}", image.name, hasher.finish()), |state| {
            let title = if hardware.engine == Engine::Kvm {
                "Trying KVM"
            } else {
                "Booting the guest for the first time"
            };
            step(title, || save(emulator, image, hardware, state))
        })?;
        Ok(Self { emulator: emulator.clone(), hardware, state })
    }

    /// Resumes the guest, and returns once it has started the command in `job`.
    pub fn resume(&self, image: &Image, job: &Path, out: &Path) -> Result<Running> {
        let source = format!("exec:cat {}", quote(&self.state));
        let mut qemu =
            start(self.hardware.command(&self.emulator, image, job, out).args(["-incoming", &source]), job)?;
        let mut keyboard = qemu.0.stdin.take().context("QEMU has no input")?;
        await_boot(&mut qemu, self.hardware, job, || {
            // A key that arrives before the serial port's state is loaded is lost, so keep pressing.
            let _ = keyboard.write_all(b"\n");
            job.join("started").exists()
        })?;
        Ok(qemu)
    }
}

fn save(emulator: &Emulator, image: &Image, hardware: Hardware, state: &Path) -> Result<()> {
    let scratch = Scratch::new()?;
    let job = scratch.path();
    let mut command = hardware.command(emulator, image, job, job);
    let mut qemu =
        start(command.args(["-monitor", "unix:monitor,server=on,wait=off"]).current_dir(job), job)?;
    await_boot(&mut qemu, hardware, job, || console(job).contains("waiting for a job"))?;
    let mut monitor = UnixStream::connect(job.join("monitor"))?;
    monitor.write_all(
        b"migrate_set_parameter max-bandwidth 100G\nmigrate \"exec:cat >state && mv state saved\"\n",
    )?;
    await_boot(&mut qemu, Hardware { engine: Engine::Emulation, ..hardware }, job, || {
        job.join("saved").exists()
    })?;
    fs::copy(job.join("saved"), state)?;
    Ok(())
}

fn await_boot(
    qemu: &mut Running,
    hardware: Hardware,
    job: &Path,
    mut done: impl FnMut() -> bool,
) -> Result<()> {
    let start = Instant::now();
    loop {
        let ended = qemu.wait_for(TICK)?.is_some();
        if done() {
            return Ok(());
        }
        if ended || start.elapsed() > hardware.boot_limit() {
            return Err(Failure::NeverBooted { console: console(job) }.into());
        }
    }
}

/// Whether a guest boots under KVM. The verdict stands until this machine restarts.
pub fn kvm_works(emulator: &Emulator, image: &Image, hardware: Hardware) -> Result<bool> {
    if File::options().read(true).write(true).open("/dev/kvm").is_err() {
        return Ok(false);
    }
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let verdict = paths::cached(&format!("kvm-{}", boot.trim()), |verdict| {
        let works = Snapshot::prepare(emulator, image, hardware).and_then(|snapshot| {
            let job = Job::new(&Command::new("true"), image, false)?;
            job.follow(snapshot.resume(image, job.path(), job.path())?, Limit::Total(hardware.boot_limit()))
        });
        if works.is_err() {
            eprintln!("    KVM does not work here, so the guest will be emulated");
        }
        Ok(fs::write(verdict, works.is_ok().to_string())?)
    })?;
    Ok(fs::read_to_string(verdict)? == "true")
}
