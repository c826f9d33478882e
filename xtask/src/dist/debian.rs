//! The Debian package of the C library.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::paths;
use crate::process::Run;

pub const SONAME: &str = "librdmacm.so.1";
pub const PACKAGE: &str = "ucma-librdmacm";

/// The package puts the library in a folder of its own, so installing it changes no program.
pub fn package(dist: &Path, packaging: &Path) -> Result<()> {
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
        .replace("@MAINTAINER@", &maintainer()?)
        .replace("@GLIBC@", &glibc_version()?);
    fs::write(root.join("DEBIAN/control"), control)?;
    fs::set_permissions(root, fs::Permissions::from_mode(0o755))?;
    let package = dist.join(format!("{PACKAGE}_{version}_{architecture}.deb"));
    // People and tests install `*.deb`, which must not take in an earlier version's.
    for entry in fs::read_dir(dist)? {
        let path = entry?.path();
        if path != package && path.extension().is_some_and(|extension| extension == "deb") {
            fs::remove_file(path)?;
        }
    }
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(root)
        .arg(package)
        .read()?;
    Ok(())
}

/// Whoever builds the package: as Debian's tools or git know them, or else by their account on this machine.
fn maintainer() -> Result<String> {
    let first_line =
        |text: String| Some(text.lines().next()?.trim().to_owned()).filter(|line| !line.is_empty());
    let variable = |name| first_line(env::var(name).ok()?);
    let git = |key| {
        first_line(Command::new("git").args(["config", key]).current_dir(paths::workspace()).read().ok()?)
    };
    // A container may run as a user who has no name.
    let login =
        Command::new("id").arg("-un").read().ok().and_then(first_line).unwrap_or_else(|| "nobody".into());
    let host = Command::new("uname").arg("-n").read()?;
    let email = variable("DEBEMAIL").or_else(|| variable("EMAIL")).or_else(|| git("user.email"));
    let email = email.unwrap_or_else(|| format!("{login}@{}", host.trim()));
    // DEBEMAIL may be a whole `Name <address>`.
    let (given, address) = email.split_once('<').unwrap_or(("", &email));
    let name = variable("DEBFULLNAME").or_else(|| first_line(given.into())).or_else(|| git("user.name"));
    Ok(format!("{} <{}>", name.unwrap_or(login), address.trim_end_matches('>')))
}

/// The library needs a C library no older than the one that it was linked with.
fn glibc_version() -> Result<String> {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
    Ok(answer.split_whitespace().nth(1).context("getconf names no version of glibc")?.into())
}
