//! Running a command on a machine that seems to lack something.

use std::process::Command;

use crate::require_guest;

/// Something that a command is not to find.
#[derive(Clone, Copy, Debug)]
pub enum Hidden {
    /// The stock `librdmacm.so`.
    Librdmacm,
    /// `libibverbs.so`.
    Libibverbs,
    /// The drivers that libibverbs loads, and the files that list them.
    Providers,
    /// `/dev/infiniband/rdma_cm`.
    CmNode,
    /// `/dev/infiniband/uverbs*`.
    VerbsNodes,
    /// The entries of `folder` that match the shell pattern `names`.
    Files {
        /// An absolute path.
        folder: &'static str,
        /// Such as `libfoo.so*`.
        names: &'static str,
    },
}

impl Hidden {
    fn places(self) -> Vec<(&'static str, &'static str)> {
        const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";
        match self {
            Self::Librdmacm => vec![(LIBRARIES, "librdmacm.so*")],
            Self::Libibverbs => vec![(LIBRARIES, "libibverbs.so*")],
            Self::Providers => vec![(LIBRARIES, "libibverbs/*"), ("/etc/libibverbs.d", "*")],
            Self::CmNode => vec![("/dev/infiniband", "rdma_cm")],
            Self::VerbsNodes => vec![("/dev/infiniband", "uverbs*")],
            Self::Files { folder, names } => vec![(folder, names)],
        }
    }
}

/// `command`, in a mount namespace where `hidden` does not exist. Only for the guest.
#[track_caller]
pub fn hiding(hidden: &[Hidden], command: &Command) -> Command {
    require_guest();
    let places: Vec<_> = hidden.iter().flat_map(|hidden| hidden.places()).collect();
    let mut script = String::from("layers=$(mktemp -d)\n");
    // The files are deleted from an overlay, so that they are missing and not merely unusable.
    for (index, (folder, names)) in places.iter().enumerate() {
        if !places[..index].iter().any(|(covered, _)| covered == folder) {
            let (upper, work) = (format!("$layers/upper{index}"), format!("$layers/work{index}"));
            script += &format!("mkdir {upper} {work}\n");
            script += &format!(
                "mount -t overlay -o lowerdir={folder},upperdir={upper},workdir={work} none {folder}\n"
            );
        }
        script += &format!("rm -rf {folder}/{names}\n");
    }
    script += r#"exec "$@""#;

    let mut wrapped = Command::new("unshare");
    wrapped.args(["--mount", "sh", "-ec", &script, "sh"]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapped.env(name, value),
            None => wrapped.env_remove(name),
        };
    }
    if let Some(folder) = command.get_current_dir() {
        wrapped.current_dir(folder);
    }
    wrapped
}
