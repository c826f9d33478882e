//! `cargo xtask guest`: a virtual machine with Soft-RoCE and Soft-iWARP, and no network card.

mod emulator;
mod failure;
mod image;
mod job;
mod kernel;
mod qemu;
mod variant;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::emulator::Emulator;
pub use self::failure::Failure;
use self::image::Image;
pub use self::job::OUT;
use self::job::{Job, Limit};
pub use self::kernel::Kernel;
use self::qemu::{Engine, Hardware, Snapshot};
pub use self::variant::{Variant, arm64_root};
use crate::process::quote;
use crate::{packages, paths};

/// The IPv4 address of `rxe0`.
pub const ROCE_ADDRESS: &str = "192.0.2.1";

const PACKAGES: &[&str] = &["kmod", "iproute2", "xz-utils"];

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// A program and its arguments, or one word that holds a bash script
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// How to set up a guest.
#[derive(Clone, Debug, Parser)]
pub struct Options {
    /// The kernel series, such as 6.1 [default: the newest]
    #[arg(long, value_name = "SERIES")]
    pub kernel: Option<String>,
    /// Differ from this machine
    #[arg(long, conflicts_with_all = ["kernel", "count"])]
    pub variant: Option<Variant>,
    /// Use one CPU whose clock counts instructions, so that timings repeat
    #[arg(long, conflicts_with = "cpus")]
    pub count: bool,
    /// Stop the guest after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    pub limit: u64,
    /// The guest's memory
    #[arg(long, value_name = "MIB", default_value_t = 2048, value_parser = clap::value_parser!(u32).range(256..))]
    pub memory: u32,
    /// The number of CPUs
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=64))]
    pub cpus: u32,
    /// Print the kernel's warnings and errors afterwards
    #[arg(long)]
    pub dmesg: bool,
    /// The folder that the guest can write to as $OUT [default: target/debug/guest]
    #[arg(long, value_name = "FOLDER")]
    pub out: Option<PathBuf>,
    /// Leaves out `siw0`, whose module may have to be compiled.
    #[arg(skip)]
    pub without_iwarp: bool,
    /// Counts `limit` from the command's latest output, not from its start.
    #[arg(skip)]
    pub limit_is_on_silence: bool,
}

impl Options {
    pub fn has_iwarp(&self) -> bool {
        !self.without_iwarp && !matches!(self.variant, Some(Variant::Backports | Variant::Arm64))
    }

    /// Such as `Linux 6.12 on arm64`.
    pub fn title(&self) -> Result<String> {
        let linux = format!("Linux {}", self.find_kernel()?.series());
        Ok(match self.variant {
            None | Some(Variant::Backports) => linux,
            Some(Variant::RdmaCore) => format!("{linux} and rdma-core {}", variant::RDMA_CORE),
            Some(Variant::Arm64) => format!("{linux} on arm64"),
        })
    }

    fn find_kernel(&self) -> Result<Kernel> {
        match self.variant {
            Some(variant) => Kernel::newest(variant.archive()),
            None => Kernel::find(self.kernel.as_deref()),
        }
    }

    /// The command by which `init.sh` changes `/usr`. The machine's files are under `/host` there.
    fn usr_mount(&self) -> Result<String> {
        Ok(match self.variant {
            None | Some(Variant::Backports) => String::new(),
            Some(Variant::RdmaCore) => {
                let layer = quote(variant::rdma_core_layer()?);
                format!("mount -t overlay -o lowerdir=/host{layer}:/host/usr usr /host/usr")
            }
            Some(Variant::Arm64) => format!("mount --bind /host{}/usr /host/usr", quote(arm64_root()?)),
        })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::parse_from(["guest"])
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut command = Command::new("bash");
    match args.command.as_slice() {
        // As cargo's runner, it gets the path of a program, which may have spaces.
        [script] if !Path::new(script).is_file() => command.args(["-c", script]),
        words => command.args(["-c", r#""$@""#, "bash"]).args(words),
    };
    Guest::prepare(args.options.clone())?.run(&command).map(ExitCode::from)
}

/// A guest that is ready to run commands, each from the same fresh state.
#[derive(Debug)]
pub struct Guest {
    options: Options,
    image: Image,
    snapshot: Snapshot,
}

impl Guest {
    /// Installs, downloads, builds and boots whatever the cache lacks.
    pub fn prepare(options: Options) -> Result<Self> {
        ensure!(env::consts::ARCH == "x86_64", "the guest runs this machine's programs, and only on x86-64");
        packages::install(&[PACKAGES, packages::VERBS].concat())?;
        let emulator = Emulator::prepare(options.variant == Some(Variant::Arm64))?;
        let image = Image::prepare(&options.find_kernel()?, options.has_iwarp(), &options.usr_mount()?)?;
        let mut hardware = Hardware { engine: Engine::Kvm, cpus: options.cpus, memory_mib: options.memory };
        if options.count {
            hardware = Hardware { engine: Engine::Counting, cpus: 1, ..hardware };
        } else if emulator.is_arm64 || !qemu::kvm_works(&emulator, &image, hardware)? {
            hardware.engine = Engine::Emulation;
        }
        let snapshot = Snapshot::prepare(&emulator, &image, hardware)?;
        Ok(Self { options, image, snapshot })
    }

    /// Runs `command` with its arguments, variables and folder, prints its output as it comes, and
    /// returns its exit status. The error is a [`Failure`] if the guest is to blame.
    pub fn run(&self, command: &Command) -> Result<u8> {
        let out = self.options.out.clone().unwrap_or(paths::build()?.join("guest"));
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
        let job = Job::new(command, &self.image, self.options.dmesg)?;
        let qemu = self.snapshot.resume(&self.image, job.path(), &out)?;
        let limit = if self.options.limit_is_on_silence { Limit::Silence } else { Limit::Total };
        job.follow(qemu, limit(Duration::from_secs(self.options.limit)))
    }
}
