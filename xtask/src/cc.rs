//! Compiling the C programs that stand at the other end of tests.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::process::Run;

/// The C compiler, with the project's warnings.
pub fn compiler() -> Command {
    with_warnings(env::var_os("CC").unwrap_or_else(|| "cc".into()))
}

/// Another C compiler, with the same.
pub fn with_warnings(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.args(["-O2", "-g", "-Wall", "-Wextra"]);
    command
}

/// Makes a program `NAME` in `output` of each `NAME.c` in `sources`, and a library `NAME.so` of each
/// `preload/NAME.c`. A folder that does not exist has none.
pub fn build_folder(sources: &Path, output: &Path) -> Result<()> {
    build_folder_with(&compiler, sources, output)
}

pub fn build_folder_with(compiler: &dyn Fn() -> Command, sources: &Path, output: &Path) -> Result<()> {
    build_each(compiler, sources, output, "", &[])?;
    build_each(compiler, &sources.join("preload"), output, "so", &["-shared", "-fPIC"])
}

/// Skips what is newer than its source and the headers beside that.
fn build_each(
    compiler: &dyn Fn() -> Command,
    sources: &Path,
    output: &Path,
    extension: &str,
    flags: &[&str],
) -> Result<()> {
    if !sources.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(output)?;
    let modified = |path: &PathBuf| path.metadata().and_then(|metadata| metadata.modified()).ok();
    let newest_header = files(sources, "h")?.iter().filter_map(modified).max();
    for source in files(sources, "c")? {
        let program =
            output.join(source.file_stem().context("a source without a name")?).with_extension(extension);
        if modified(&program) > modified(&source).max(newest_header) {
            continue;
        }
        eprintln!("   Compiling {}", source.display());
        let libraries = ["-Wl,--as-needed", "-lrdmacm", "-libverbs", "-lpthread", "-ldl"];
        compiler().args(flags).arg(&source).arg("-o").arg(&program).args(libraries).run()?;
    }
    Ok(())
}

fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    Ok(paths)
}
