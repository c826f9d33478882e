//! Looking up and downloading packages, without installing them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt;
use crate::paths::{self, Scratch};
use crate::process::Run;

/// Where packages come from. The foreign ones have lists of their own, and leave the system's apt as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Archive {
    System,
    /// The backports to Debian's current stable release, whichever release this machine has.
    Backports,
    /// This machine's sources, for arm64.
    Arm64,
}

impl Archive {
    /// Debian's name for the architecture.
    pub fn architecture(self) -> &'static str {
        if self == Self::Arm64 { "arm64" } else { "amd64" }
    }

    /// The name of this archive's own `entry` in the cache.
    pub fn cache_name(self, entry: &str) -> String {
        match self {
            Self::System => entry.into(),
            Self::Backports => format!("{entry}-backports"),
            Self::Arm64 => format!("{entry}-arm64"),
        }
    }

    /// Refreshes the lists.
    pub fn update(self) -> Result<()> {
        if self == Self::System {
            apt::update();
            return Ok(());
        }
        let _lock = paths::lock(&self.cache_name("apt"))?;
        let state = self.state()?;
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::write(state.join("status"), "")?;
        if self == Self::Backports {
            let key = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
            fs::write(
                state.join("sources.list"),
                format!("deb [{key}] {} stable-backports main\n", mirror()?),
            )?;
        }
        self.apt("apt-get")?.arg("update").read().map(drop)
    }

    /// The packages whose names match the regular expression `pattern`.
    pub fn search(self, pattern: &str) -> Result<Vec<String>> {
        let found = self.apt("apt-cache")?.args(["search", "--names-only", pattern]).read()?;
        Ok(found.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect())
    }

    /// The direct dependencies of `package`.
    pub fn dependencies(self, package: &str) -> Result<Vec<String>> {
        let listing = self.apt("apt-cache")?.args(["depends", package]).read()?;
        let names =
            listing.lines().filter_map(|line| line.trim_start_matches([' ', '|']).strip_prefix("Depends: "));
        Ok(names.map(String::from).collect())
    }

    /// What apt would install for `packages`. For a foreign archive, that is all that they need.
    pub fn closure(self, packages: &[&str]) -> Result<Vec<String>> {
        let mut install = self.apt("apt-get")?;
        let steps =
            install.args(["--simulate", "install", "--no-install-recommends"]).args(packages).read()?;
        let names = steps.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(names.map(String::from).collect())
    }

    /// Downloads `packages` and unpacks them into `root`, through any links to folders that it has.
    pub fn unpack(self, packages: &[String], root: &Path) -> Result<()> {
        let downloads = Scratch::new()?;
        let download =
            || self.apt("apt-get")?.arg("download").args(packages).current_dir(downloads.path()).read();
        // Mirrors drop superseded versions, which stale lists still name.
        download().or_else(|_| self.update().and_then(|()| download()))?;
        fs::create_dir_all(root)?;
        let extract = r#"dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink"#;
        for package in fs::read_dir(downloads.path())? {
            Command::new("bash")
                .args(["-o", "pipefail", "-c", extract])
                .arg(package?.path())
                .current_dir(root)
                .run()?;
        }
        Ok(())
    }

    fn state(self) -> Result<PathBuf> {
        Ok(paths::cache()?.join(self.cache_name("apt")))
    }

    fn apt(self, program: &str) -> Result<Command> {
        let mut apt = Command::new(program);
        apt.env("LC_ALL", "C");
        let state = self.state()?.display().to_string();
        let sources = match self {
            Self::System => return Ok(apt),
            Self::Backports => {
                [format!("Dir::Etc::SourceList={state}/sources.list"), "Dir::Etc::SourceParts=-".into()]
            }
            Self::Arm64 => ["APT::Architecture=arm64".into(), "APT::Architectures=arm64".into()],
        };
        let files = [
            format!("Dir::State::Lists={state}/lists"),
            format!("Dir::State::Status={state}/status"),
            format!("Dir::Cache={state}"),
        ];
        for setting in sources.iter().chain(&files) {
            apt.args(["-o", setting]);
        }
        Ok(apt)
    }
}

/// The Debian mirror that this machine uses.
fn mirror() -> Result<String> {
    apt::update();
    let mut query = Command::new("apt-get");
    let mirrors = query.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).read()?;
    Ok(mirrors.lines().next().context("the backports kernel needs a machine that runs Debian")?.into())
}
