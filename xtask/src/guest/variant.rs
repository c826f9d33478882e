//! Guests that differ from this machine, and the files that they have in place of its own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::archive::Archive;
use crate::process::{Run, step};
use crate::{packages, paths, tools};

pub const RDMA_CORE: &str = "65";

/// What the guest's scripts and the tests run, and the compiler that judges the layouts.
const ARM64_PACKAGES: &str = "bash dash coreutils grep iproute2 gcc libc6-dev ibverbs-providers libibverbs-dev \
    librdmacm-dev rdmacm-utils";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Variant {
    /// Debian's newest backports kernel, which has no Soft-iWARP
    Backports,
    /// A recent rdma-core from conda-forge: libraries, headers and programs
    RdmaCore,
    /// The distribution's kernel and programs for arm64, without Soft-iWARP
    Arm64,
}

impl Variant {
    pub(super) fn archive(self) -> Archive {
        match self {
            Self::Backports => Archive::Backports,
            Self::RdmaCore => Archive::System,
            Self::Arm64 => Archive::Arm64,
        }
    }
}

/// A root folder of arm64 packages. Its `usr` replaces the guest's.
pub fn arm64_root() -> Result<PathBuf> {
    paths::cached("root-arm64", |root| {
        for folder in ["bin", "sbin", "lib"] {
            fs::create_dir_all(root.join("usr").join(folder))?;
            symlink(format!("usr/{folder}"), root.join(folder))?;
        }
        step("Downloading the programs and libraries for arm64", || {
            Archive::Arm64.update()?;
            let wanted = Archive::Arm64.closure(&ARM64_PACKAGES.split_whitespace().collect::<Vec<_>>())?;
            Archive::Arm64.unpack(&wanted, root)
        })?;
        Ok(symlink("gcc", root.join("usr/bin/cc"))?)
    })
}

/// The files of [`RDMA_CORE`], as a layer over the guest's `/usr`.
pub(super) fn rdma_core_layer() -> Result<PathBuf> {
    paths::cached(&format!("layer-rdma-core-{RDMA_CORE}"), |layer| {
        packages::install(&["patchelf", "perl-base"])?;
        let prefix = tools::from_conda_forge(&[format!("rdma-core={RDMA_CORE}")])?;
        let mut script = Command::new("bash");
        script.args(["-euc", include_str!("rdma-core.sh")]).arg(layer).current_dir(prefix).run()
    })
}
