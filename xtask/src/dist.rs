//! Builds `librdmacm.so.1`, and what installs it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::process::{Run, step};
use crate::{cargo, cc, packages, paths};

/// The library's crate, within the workspace.
pub const CRATE: &str = "crates/librdmacm";

pub const SONAME: &str = "librdmacm.so.1";
const PACKAGE: &str = "ucma-librdmacm";

pub fn run() -> Result<ExitCode> {
    packages::install(&["gcc", "libc6-dev", "libibverbs1"])?;
    let dist = step("Building the C library", build)?;
    println!("{}", dist.join("lib").join(SONAME).display());
    Ok(ExitCode::SUCCESS)
}

/// Fills `target/dist` and returns it. Tests run on these very files.
pub fn build() -> Result<PathBuf> {
    let dist = paths::build()?.with_file_name("dist");
    let (lib, sources) = (dist.join("lib"), paths::workspace().join(CRATE));
    let mut rustc = cargo::command("rustc");
    rustc.args(["--package", PACKAGE, "--lib", "--crate-type=staticlib", "--profile=c-library"]);
    let artifacts = cargo::build(&mut rustc)?;
    let (archive, exports) = (cargo::find(&artifacts, "rdmacm")?, sources.join("exports.map"));

    fs::create_dir_all(lib.join("pkgconfig"))?;
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if modified(&lib.join(SONAME)) <= modified(archive).max(modified(&exports)) {
        link(archive, &exports, &lib)?;
    }
    let _ = fs::remove_file(lib.join("librdmacm.so"));
    symlink(SONAME, lib.join("librdmacm.so"))?;
    fs::copy(sources.join("packaging/librdmacm.pc"), lib.join("pkgconfig/librdmacm.pc"))?;
    if Command::new("dpkg-deb").arg("--version").read().is_ok() {
        debian_package(&dist, &sources.join("packaging"))?;
    } else {
        eprintln!("There is no dpkg-deb here, so no Debian package is made.");
    }
    Ok(dist)
}

/// rustc cannot version the symbols of a `cdylib`, so the C compiler links a static library.
fn link(archive: &Path, exports: &Path, lib: &Path) -> Result<()> {
    // Under another name first: running programs have the old file mapped.
    let partial = lib.join("partial");
    cc::compiler()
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

/// The package puts the library in a folder of its own, so installing it changes no program.
fn debian_package(dist: &Path, packaging: &Path) -> Result<()> {
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    let (architecture, version) = (architecture.trim(), env!("CARGO_PKG_VERSION"));
    let scratch = paths::Scratch::new()?;
    let root = scratch.path();
    let install = |from: &Path, to: &str, mode: &str| {
        Command::new("install").args(["-D", "-m", mode]).arg(from).arg(root.join(to)).run()
    };
    install(&dist.join("lib").join(SONAME), &format!("usr/lib/ucma/{SONAME}"), "644")?;
    symlink(SONAME, root.join("usr/lib/ucma/librdmacm.so"))?;
    install(&packaging.join("librdmacm.pc"), "usr/lib/ucma/pkgconfig/librdmacm.pc", "644")?;
    install(&packaging.join("ucma-librdmacm"), "usr/sbin/ucma-librdmacm", "755")?;
    for script in ["postinst", "prerm"] {
        install(&packaging.join(script), &format!("DEBIAN/{script}"), "755")?;
    }
    let docs = format!("usr/share/doc/{PACKAGE}");
    install(&paths::workspace().join("docs/c-library.md"), &format!("{docs}/README.md"), "644")?;
    install(&paths::workspace().join("LICENSE-MIT"), &format!("{docs}/copyright"), "644")?;

    let control = fs::read_to_string(packaging.join("control"))?
        .replace("@VERSION@", version)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@GLIBC@", &glibc_version()?);
    fs::write(root.join("DEBIAN/control"), control)?;
    fs::set_permissions(root, fs::Permissions::from_mode(0o755))?;
    let package = dist.join(format!("{PACKAGE}_{version}_{architecture}.deb"));
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(root)
        .arg(package)
        .read()?;
    Ok(())
}

/// The library needs a C library no older than the one that it was linked with.
fn glibc_version() -> Result<String> {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
    Ok(answer.split_whitespace().nth(1).context("getconf names no version of glibc")?.into())
}
