//! Where things are kept, and how several runs share them.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, io, process};

use anyhow::{Context, Result};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// This program. Unlike `current_exe`, the path stays good when cargo replaces the file.
pub fn xtask() -> Result<PathBuf> {
    Ok(path::absolute(env::args_os().next().context("no program name")?)?)
}

/// The folder of development builds, usually `target/debug`.
pub fn build() -> Result<PathBuf> {
    Ok(xtask()?.parent().context("xtask has no folder")?.to_owned())
}

/// `PATH`, with the folders of administrators' tools, which an ordinary user's lacks.
pub fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_else(|_| "/usr/bin:/bin".into()))
}

/// The user's cache of downloads and boot images, shared by all checkouts.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
    let cache = base.join("ucma");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache)
}

/// Returns the cache's file or folder `name`, calling `make` to create it if it is missing.
///
/// `make` writes to a temporary path, so an entry is either complete or absent.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let entry = cache()?.join(name);
    if !entry.exists() {
        let _lock = lock(name)?;
        if !entry.exists() {
            let partial = cache()?.join(format!("{name}.partial"));
            // Left by a run that was interrupted, if it exists.
            let _ = fs::remove_dir_all(&partial).or_else(|_| fs::remove_file(&partial));
            make(&partial)?;
            fs::rename(&partial, &entry)?;
        }
    }
    Ok(entry)
}

/// Keeps other runs from taking the lock `name` until the returned file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = File::create(cache()?.join(format!(".{name}.lock")))?;
    // SAFETY: the descriptor is open, and the call touches no memory.
    let flock = |operation| unsafe { libc::flock(file.as_raw_fd(), operation) } == 0;
    if !flock(libc::LOCK_EX | libc::LOCK_NB) {
        eprintln!("==> Waiting for another run to finish with {name}");
        if !flock(libc::LOCK_EX) {
            return Err(io::Error::last_os_error()).with_context(|| format!("cannot lock {name}"));
        }
    }
    Ok(file)
}

/// A private folder that is removed when dropped.
#[derive(Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    /// Creates an empty folder.
    pub fn new() -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        loop {
            let name = format!("ucma-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
            let path = path::absolute(env::temp_dir().join(name))?;
            match fs::create_dir(&path) {
                Ok(()) => return Ok(Self(path)),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error).with_context(|| format!("cannot create {}", path.display())),
            }
        }
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
