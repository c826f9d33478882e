//! Limits on processes, as a container has them.

use std::path::PathBuf;
use std::{fs, process};

use crate::{require_guest, shell};

const ROOT: &str = "/run/cgroup";

/// A control group in the guest.
///
/// It is never removed. Linux would leave the record of its `rdma.max` linked to freed memory (`rdmacg_css_offline`),
/// and crash when a later test removes that device.
#[derive(Debug)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Writes each value to the file of that name, such as `rdma.max` or `memory.max`.
    #[track_caller]
    pub fn new(limits: &[(&str, &str)]) -> Self {
        require_guest();
        shell(&format!(
            "[ -d {ROOT} ] || {{ mkdir {ROOT}; mount -t cgroup2 none {ROOT}; }}
             echo +rdma +memory >{ROOT}/cgroup.subtree_control"
        ));
        let cgroup = Self(format!("{ROOT}/{}", process::id()).into());
        fs::create_dir_all(&cgroup.0).unwrap();
        limits.iter().for_each(|(name, value)| fs::write(cgroup.0.join(name), value).unwrap());
        cgroup
    }

    /// Moves a process into it.
    #[track_caller]
    pub fn add(&self, pid: u32) {
        fs::write(self.0.join("cgroup.procs"), pid.to_string()).unwrap();
    }
}
