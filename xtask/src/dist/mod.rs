//! Builds `librdmacm.so.1`, and what installs it.

mod debian;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Mutex;

use anyhow::Result;

use self::debian::PACKAGE;
pub use self::debian::SONAME;
use crate::process::{Run, step};
use crate::{cargo, cc, packages, paths};

/// The library's crate, within the workspace.
pub const CRATE: &str = "crates/librdmacm";

pub fn run() -> Result<ExitCode> {
    packages::install(&["gcc", "libc6-dev", "libibverbs1"])?;
    let dist = step("Building the C library", build)?;
    println!("{}", dist.join("lib").join(SONAME).display());
    Ok(ExitCode::SUCCESS)
}

/// Fills `target/dist` and returns it. Tests run on these very files.
pub fn build() -> Result<PathBuf> {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _building = BUILDING.lock().unwrap();
    let dist = paths::build()?.with_file_name("dist");
    let (lib, sources) = (dist.join("lib"), paths::workspace().join(CRATE));
    build_library(cargo::command("rustc"), cc::compiler(), &dist)?;
    fs::create_dir_all(lib.join("pkgconfig"))?;
    fs::copy(sources.join("packaging/librdmacm.pc"), lib.join("pkgconfig/librdmacm.pc"))?;
    if Command::new("dpkg-deb").arg("--version").read().is_ok() {
        debian::package(&dist, &sources.join("packaging"))?;
    } else {
        eprintln!("There is no dpkg-deb here, so no Debian package is made.");
    }
    Ok(dist)
}

/// Makes only the library in `dist`, with a `cargo rustc` and a C compiler for any one target.
pub fn build_library(mut rustc: Command, compiler: Command, dist: &Path) -> Result<()> {
    rustc.args(["--package", PACKAGE, "--lib", "--crate-type=staticlib", "--profile=c-library"]);
    let artifacts = cargo::build(&mut rustc)?;
    let archive = cargo::find(&artifacts, "rdmacm")?;
    let exports = paths::workspace().join(CRATE).join("exports.map");

    let lib = dist.join("lib");
    fs::create_dir_all(&lib)?;
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if modified(&lib.join(SONAME)) <= modified(archive).max(modified(&exports)) {
        link(compiler, archive, &exports, &lib)?;
    }
    let _ = fs::remove_file(lib.join("librdmacm.so"));
    Ok(symlink(SONAME, lib.join("librdmacm.so"))?)
}

/// rustc cannot version the symbols of a `cdylib`, so the C compiler links a static library.
fn link(mut compiler: Command, archive: &Path, exports: &Path, lib: &Path) -> Result<()> {
    // Under another name first: running programs have the old file mapped.
    let partial = lib.join("partial");
    compiler
        .args(["-shared", "-o"])
        .arg(&partial)
        .arg(format!("-Wl,-soname,{SONAME},--version-script={}", exports.display()))
        // It registers fork handlers and thread destructors, so it must never be unloaded.
        .arg("-Wl,--no-undefined-version,--no-undefined,--gc-sections,--strip-debug,-z,nodelete,-z,relro,-z,now")
        .arg("-Wl,--whole-archive")
        .arg(archive)
        .args(["-Wl,--no-whole-archive,--as-needed", "-l:libibverbs.so.1", "-lpthread", "-ldl"])
        .run()?;
    Ok(fs::rename(partial, lib.join(SONAME))?)
}
