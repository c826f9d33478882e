//! All that the library knows of each kernel driver and its provider, and cannot ask a device.
//!
//! Each fact names the function that shows it, in rdma-core or in the kernel. The tests keep a table of their own.

mod netlink;

/// One row of the table.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "most is of the data path"))]
pub struct Driver {
    /// A value of `enum rdma_driver_id`, by which libibverbs picks a provider.
    id: u32,
    /// The name of that provider.
    pub name: Option<&'static str>,
    /// What the read depths mean in an iWARP request, and in a response.
    pub depths_in_request: DepthReport,
    pub depths_in_response: DepthReport,
    /// Whether it carries as many inline bytes as it grants.
    pub inline: Support,
    /// Whether a queue pair that was reset serves another connection, other than on iWARP.
    pub reset: Support,
    pub arms_for_solicited: bool,
    /// Whether taking the access rights from a connected queue pair keeps the peer out.
    pub revokes_access: bool,
    /// Whether a completion queue can be polled while it has completions of a queue pair that was destroyed or reset.
    pub polls_leftovers: bool,
    /// Whether it is Soft-RoCE, and whether it is Soft-iWARP. `verbs::provider` has their faults.
    pub soft_roce: Support,
    pub soft_iwarp: Support,
}

/// Whether something holds, as far as the driver's source shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Yes,
    /// A caller who asks for it gets it, but nothing relies on it unasked.
    Unknown,
    /// It does not, even if the device says so.
    No,
}

/// Whose inbound and outbound read depths an iWARP driver puts in an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DepthReport {
    Peers,
    Ours,
    Either,
    Absent,
}

/// Any other driver, or the kernel would not say. It is relied on for nothing.
const UNKNOWN: Driver = Driver {
    id: 0,
    name: None,
    depths_in_request: DepthReport::Peers,
    depths_in_response: DepthReport::Either,
    inline: Support::Unknown,
    reset: Support::Unknown,
    arms_for_solicited: false,
    revokes_access: false,
    polls_leftovers: false,
    soft_roce: Support::Unknown,
    soft_iwarp: Support::Unknown,
};

/// What holds for a driver whose source we have read, unless its row says otherwise. Most leave a reset to firmware.
const fn usual(id: u32, name: &'static str) -> Driver {
    Driver {
        id,
        name: Some(name),
        inline: Support::Yes,
        arms_for_solicited: true,
        polls_leftovers: true,
        soft_roce: Support::No,
        soft_iwarp: Support::No,
        ..UNKNOWN
    }
}

const KNOWN: [Driver; 12] = {
    use DepthReport::{Absent, Ours, Peers};
    use Support::{No, Yes};
    [
        Driver { reset: Yes, revokes_access: true, ..usual(1, "mlx5") },
        Driver { reset: Yes, revokes_access: true, ..usual(2, "mlx4") },
        // `connect_reply_upcall`.
        Driver { depths_in_response: Peers, ..usual(4, "cxgb4") },
        // `bnxt_re_modify_qp` only ever grants rights, and in a reset rewinds its rings but not their epochs.
        usual(6, "bnxt_re"),
        // `irdma_send_cm_event` gives the device's own limits; `irdma_get_cmevent_info`. `irdma_modify_qp_roce` only
        // ever grants rights. It refuses a reset, or in older kernels takes it for a move to the error state.
        Driver { depths_in_request: Absent, depths_in_response: Ours, reset: No, ..usual(9, "irdma") },
        // `qed_iwarp_parse_private_data`. `qelr_update_qp_state` takes a reset only from the error state.
        // `qelr_poll_cq` follows a pointer in each completion, which `qelr_destroy_qp` frees. It finds the work's id
        // in a ring, which `qelr_reset_qp_hwq_info` rewinds.
        Driver { depths_in_response: Ours, polls_leftovers: false, ..usual(11, "qedr") },
        Driver { reset: Yes, revokes_access: true, ..usual(12, "hns") },
        Driver { reset: Yes, revokes_access: true, soft_roce: Yes, ..usual(14, "rxe") },
        // `siw_cm_upcall`. It checks no rights of a queue pair, and would never notify of a solicited message.
        Driver { depths_in_response: Ours, arms_for_solicited: false, soft_iwarp: Yes, ..usual(18, "siw") },
        // `erdma_cm_upcall` negotiates no depths. `erdma_modify_qp` leaves the provider's rings where they were.
        Driver { depths_in_request: Absent, depths_in_response: Absent, reset: No, ..usual(19, "erdma") },
        // It grants any inline size, and `mana_ib_post_send_request` ignores the flag. `mana_arm_cq` refuses.
        Driver { inline: No, arms_for_solicited: false, ..usual(20, "mana") },
        usual(21, "ionic"),
    ]
};

/// The inline sizes at which drivers stop, largest first. None publishes its own.
///
/// qedr takes 256 on RoCE and 128 on iWARP, irdma 101 on an E810 and 48 on an X722, bnxt_re and erdma 96,
/// and siw 80.
#[cfg(feature = "verbs")]
pub const INLINE_LIMITS: [u32; 9] = [512, 256, 128, 101, 96, 80, 48, 16, 0];

impl Driver {
    /// Asks the kernel about the device with that index.
    pub fn of(index: Option<u32>) -> &'static Self {
        Self::with_id(index.and_then(netlink::driver_id))
    }

    pub fn with_id(id: Option<u32>) -> &'static Self {
        KNOWN.iter().find(|known| Some(known.id) == id).unwrap_or(&UNKNOWN)
    }

    /// The one whose provider is in that file, such as `/usr/lib/libibverbs/librxe-rdmav34.so` or `libmlx5.so.1`.
    #[cfg(feature = "verbs")]
    pub fn with_provider(path: &str) -> &'static Self {
        let file = path.rsplit('/').next().and_then(|file| file.strip_prefix("lib"));
        let name = file.and_then(|file| file.split(['-', '.']).next());
        KNOWN.iter().find(|known| known.name == name).unwrap_or(&UNKNOWN)
    }
}

#[cfg(all(test, feature = "verbs"))]
mod tests {
    use super::*;

    #[test]
    fn a_provider_is_known_by_its_file() {
        let files =
            ["/usr/lib/x86_64-linux-gnu/libmlx5.so.1", "libbnxt_re-rdmav34.so", "libefa.so.1", "/lib/rxe"];
        assert_eq!(
            files.map(|file| Driver::with_provider(file).name),
            [Some("mlx5"), Some("bnxt_re"), None, None]
        );
    }
}
