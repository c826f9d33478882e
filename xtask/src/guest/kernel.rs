//! The distribution's kernels, unpacked into the cache.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use crate::archive::Archive;
use crate::packages;
use crate::paths::{self, Scratch};
use crate::process::{Run, step};

/// The cache's list of kernels: a line for each, with its release and then its packages.
const CATALOGUE: &str = "kernels";

/// A kernel that the guest can boot.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// What `uname -r` prints.
    pub release: String,
    /// Empty for the kernel that this machine runs.
    packages: Vec<String>,
    pub(super) archive: Archive,
}

impl Kernel {
    /// The distribution's kernels, oldest first. Without apt, the one that this machine runs.
    pub fn all() -> Result<Vec<Self>> {
        Self::of(Archive::System)
    }

    /// The newest kernel in `archive`.
    pub(super) fn newest(archive: Archive) -> Result<Self> {
        ensure!(
            archive == Archive::System || packages::have_apt(),
            "this guest needs a machine that runs Debian"
        );
        Self::of(archive)?.pop().context("the list of kernels is empty")
    }

    fn of(archive: Archive) -> Result<Vec<Self>> {
        let catalogue = match packages::have_apt() {
            true => paths::cached(&archive.cache_name(CATALOGUE), |file| {
                Ok(fs::write(file, catalogue(archive)?)?)
            })?,
            false => "/proc/sys/kernel/osrelease".into(),
        };
        let parse = |line: &str| {
            let mut words = line.split(' ').map(String::from);
            Some(Self { release: words.next()?, packages: words.collect(), archive })
        };
        let mut kernels: Vec<_> = fs::read_to_string(catalogue)?.lines().filter_map(parse).collect();
        kernels.sort_by_key(Self::version);
        kernels.dedup_by_key(|kernel| kernel.version());
        Ok(kernels)
    }

    /// The kernel of a series such as `6.1`, or the newest.
    pub fn find(series: Option<&str>) -> Result<Self> {
        let kernels = Self::all()?;
        let found = kernels.iter().rfind(|kernel| series.is_none_or(|series| kernel.series() == series));
        found.cloned().with_context(|| {
            let known: Vec<_> = kernels.iter().map(Self::series).collect();
            format!("there is no kernel {}; choose from {}", series.unwrap_or_default(), known.join(", "))
        })
    }

    /// The first two numbers of the release, such as `6.12`.
    pub fn series(&self) -> String {
        let (major, minor) = self.version();
        format!("{major}.{minor}")
    }

    fn version(&self) -> (u32, u32) {
        let mut numbers = self.release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }

    /// The folder that holds the kernel's `boot` and `lib/modules`.
    pub(super) fn root(&self) -> Result<PathBuf> {
        if self.packages.is_empty() {
            return Ok("/".into());
        }
        paths::cached(&format!("linux-{}", self.release), |root| {
            step(&format!("Downloading Linux {}", self.release), || {
                download(self.archive, &self.packages, root)?;
                if !root.join("lib").exists() {
                    symlink("usr/lib", root.join("lib"))?;
                }
                // Recent packages leave it to their install scripts to fill /boot.
                let image = root.join(format!("boot/vmlinuz-{}", self.release));
                if !image.exists() {
                    fs::create_dir_all(root.join("boot"))?;
                    symlink(format!("../lib/modules/{}/vmlinuz", self.release), image)?;
                }
                let mut depmod = Command::new("depmod");
                depmod.env("PATH", paths::search_path()).arg("-b").arg(root).arg(&self.release).run()
            })
        })
    }

    /// The Soft-iWARP module, built from the distribution's source for kernels that lack it.
    pub(super) fn build_siw(&self) -> Result<PathBuf> {
        ensure!(!self.packages.is_empty(), "Linux {} has no siw module", self.release);
        paths::cached(&format!("siw-mended-{}.ko", self.release), |module| {
            let headers = format!("linux-headers-{}", self.release);
            let source = format!("linux-source-{}", self.series());
            let needed = self.archive.dependencies(&headers)?;
            let named = |prefixes: &'static [&str]| {
                needed.iter().filter(move |name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
            };
            // Installing `linux-compiler-gcc-12-x86` itself would upgrade its sibling packages.
            let compilers = named(&["gcc-", "linux-compiler-gcc-"])
                .map(|name| name.trim_start_matches("linux-compiler-").trim_end_matches("-x86"));
            packages::install(&compilers.chain(["make", "gcc"]).collect::<Vec<_>>())?;
            let mut wanted = vec![headers.clone(), source.clone()];
            wanted.extend(named(&["linux-headers-", "linux-kbuild-"]).cloned());

            let root = Scratch::new()?;
            step(&format!("Building Soft-iWARP for Linux {}", self.release), || {
                download(self.archive, &wanted, root.path())?;
                fs::copy(compile_siw(&root.path().join("usr/src"), &headers, &source)?, module)?;
                Ok(())
            })
        })
    }
}

fn download(archive: Archive, wanted: &[String], root: &Path) -> Result<()> {
    archive.unpack(wanted, root).or_else(|error| {
        // The release may have been withdrawn since it was listed.
        let _ = fs::remove_file(paths::cache()?.join(archive.cache_name(CATALOGUE)));
        Err(error.context("cannot download the kernel's packages; the next run will look for newer ones"))
    })
}

fn compile_siw(tree: &Path, headers: &str, source: &str) -> Result<PathBuf> {
    Command::new("tar")
        .args(["--extract", "--use-compress-program=xz -T0", "--strip-components=4"])
        .arg(format!("--file={source}.tar.xz"))
        .arg(format!("{source}/drivers/infiniband/sw/siw"))
        .current_dir(tree)
        .read()?;
    mend_accept(&tree.join("siw/siw_cm.c"))?;
    // The headers expect to have been installed.
    let makefile = tree.join(headers).join("Makefile");
    fs::write(
        &makefile,
        fs::read_to_string(&makefile)?.replace(" /usr/src/", &format!(" {}/", tree.display())),
    )?;
    Command::new("make")
        .arg(format!("--jobs={}", thread::available_parallelism()?))
        .arg(format!("M={}", tree.join("siw").display()))
        .args(["CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
        .current_dir(tree.join(headers))
        .read()?;
    Ok(tree.join("siw/siw.ko"))
}

/// The driver's accept replies before it takes over the socket, and overlooks data that arrives in between.
/// That hangs stock programs now and then, and would make any test that runs one flaky. So it takes over first.
fn mend_accept(file: &Path) -> Result<()> {
    const REPLY: &str = "\tsiw_dbg_cep(cep, \"[QP %u]: send mpa reply";
    let mended = format!("\tif (!wait_for_peer_rts)\n\t\tsiw_qp_socket_assoc(cep, qp);\n{REPLY}");
    Ok(fs::write(file, fs::read_to_string(file)?.replace(REPLY, &mended))?)
}

/// Follows the metapackages that stand for the current release of each series.
fn catalogue(archive: Archive) -> Result<String> {
    // Debian's default and its later series, then Ubuntu's default.
    let metapackages = format!(r"^linux-image-(([0-9]+\.[0-9]+-)?{}|generic)$", archive.architecture());
    archive.update()?;
    let mut lines = String::new();
    for metapackage in archive.search(&metapackages)? {
        // The search also matches what a package provides.
        if metapackage.matches('-').count() > 3 {
            continue;
        }
        let direct = archive.dependencies(&metapackage)?;
        let Some(release) = direct.iter().find_map(|name| name.strip_prefix("linux-image-")) else {
            continue;
        };
        if !release.starts_with(|first: char| first.is_ascii_digit()) {
            continue;
        }
        // Ubuntu and recent Debian split a kernel into several packages.
        let mut parts = archive.dependencies(&format!("linux-image-{release}"))?;
        parts.extend(direct.iter().cloned());
        parts.retain(|name| name.starts_with("linux-") && name.ends_with(release));
        lines += &format!("{release} {}\n", parts.join(" "));
    }
    ensure!(!lines.is_empty(), "apt knows no kernel package that matches {metapackages}");
    Ok(lines)
}
