//! What a device can do but cannot be asked about. The data path tests these, and never a vendor.
//!
//! Each fact names the function that shows it, in rdma-core's provider or in the kernel's driver.

use crate::cm::Transport;
use crate::driver::Driver;
use crate::verbs::RemoteRegion;

/// The target of a read or a write of no bytes, for which no device checks the key.
///
/// The peer's device is unknown, so one key must suit them all. Key 0 is privileged on iWARP, and cxgb4 takes
/// key 1 for the handshake's own read (`poll_cq`). Its own empty reads use 2 (`build_rdma_read`).
pub const NOWHERE: RemoteRegion = RemoteRegion::new(1, 0, 2);

/// The inline sizes at which drivers stop, largest first. None publishes its own.
///
/// qedr takes 256 on RoCE and 128 on iWARP, irdma 101 on an E810 and 48 on an X722, bnxt_re and erdma 96,
/// and siw 80.
pub const INLINE_LIMITS: [u32; 9] = [512, 256, 128, 101, 96, 80, 48, 16, 0];

/// Whether a feature works, as far as the driver's source shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Yes,
    /// A caller who asks for it gets it, but nothing relies on it unasked.
    Unknown,
    /// It does not, even if the device says so.
    No,
}

/// What one device can do, and which faults it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether it carries as many inline bytes as it grants.
    pub inline: Support,
    /// Whether a queue pair that was reset serves another connection.
    pub reset: Support,
    /// Whether it can notify of solicited messages alone.
    pub arms_for_solicited: bool,
    /// It refuses work with no scatter element. Elsewhere an empty element can mean 2 GiB, or needs a key.
    pub needs_empty_element: bool,
    /// Data that follows the handshake too closely, either way, is overlooked or fails the connection.
    pub has_handshake_races: bool,
    /// An empty read that arrives while it is sending ends the connection (`siw_activate_tx`).
    pub fails_empty_read_while_sending: bool,
    /// It can garble 32 bytes or fewer that are not inline and cross a page boundary (`siw_try_1seg`).
    pub garbles_short_send_across_pages: bool,
    /// It gives TCP the very pages of unsignalled work of a page or more, and TCP reads them after later work has
    /// completed (`use_sendpage` in `siw_qp_prepare_tx`).
    pub lends_unsignalled_pages: bool,
    /// When answers are lost or reordered, it can complete a read of several packets as a success with bytes missing.
    /// It then fails the queue pair, and so all later work (`COMPST_ERROR` in `rxe_completer`).
    pub feigns_long_reads: bool,
    /// Whether taking the access rights from a connected queue pair keeps the peer out.
    pub revokes_access: bool,
    /// Work completes once the local TCP has the bytes, which a disconnect can then still destroy.
    pub loses_unsent_data_at_close: bool,
    /// It starts work with a `write`, which is refused after a change of credentials (`ib_uverbs_write`).
    pub is_tied_to_credentials: bool,
    /// Its provider cannot map a queue at one particular offset. See [`super::soft_iwarp`].
    pub has_bad_queue_offset: bool,
}

impl Capabilities {
    pub fn of(driver: Driver, transport: Transport) -> Self {
        let is_iwarp = transport == Transport::Iwarp;
        // The precautions against Soft-iWARP's faults harm no other device.
        let may_be_soft_iwarp = is_iwarp && matches!(driver, Driver::Siw | Driver::Unknown);
        Self {
            inline: inline(driver),
            // An iWARP queue pair serves one connection. Soft-iWARP even reports success, and carries on.
            reset: if is_iwarp { Support::No } else { reset(driver) },
            // Soft-iWARP would never notify, and `mana_arm_cq` refuses.
            arms_for_solicited: !matches!(driver, Driver::Siw | Driver::Mana | Driver::Unknown),
            needs_empty_element: may_be_soft_iwarp,
            has_handshake_races: may_be_soft_iwarp,
            fails_empty_read_while_sending: may_be_soft_iwarp,
            garbles_short_send_across_pages: may_be_soft_iwarp,
            lends_unsignalled_pages: may_be_soft_iwarp,
            feigns_long_reads: !is_iwarp && matches!(driver, Driver::Rxe | Driver::Unknown),
            // `bnxt_re_modify_qp` and `irdma_modify_qp_roce` only ever grant rights, and Soft-iWARP checks none.
            revokes_access: matches!(driver, Driver::Mlx4 | Driver::Mlx5 | Driver::Hns | Driver::Rxe),
            // iWARP lets any device complete that early, and firmware does not show whether it does.
            loses_unsent_data_at_close: is_iwarp,
            is_tied_to_credentials: matches!(driver, Driver::Rxe | Driver::Siw),
            has_bad_queue_offset: may_be_soft_iwarp,
        }
    }

    /// Whether to keep a queue pair for another connection.
    pub fn reuses_queue_pairs(&self) -> bool {
        self.reset == Support::Yes
    }
}

fn inline(driver: Driver) -> Support {
    match driver {
        // It grants any size, and `mana_ib_post_send_request` ignores the flag.
        Driver::Mana => Support::No,
        Driver::Unknown => Support::Unknown,
        _ => Support::Yes,
    }
}

fn reset(driver: Driver) -> Support {
    match driver {
        Driver::Mlx4 | Driver::Mlx5 | Driver::Hns | Driver::Rxe => Support::Yes,
        // `irdma_modify_qp_roce` refuses a reset, or in older kernels takes it for a move to the error state.
        Driver::Irdma => Support::No,
        // `erdma_modify_qp` leaves the provider's rings where they were.
        Driver::Erdma => Support::No,
        // `qelr_update_qp_state` takes a reset only from the error state. `bnxt_re_modify_qp` rewinds its
        // rings, but not their epochs. The others leave it to firmware.
        _ => Support::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_iwarp_is_spared_the_precautions_against_soft_iwarp() {
        for driver in [Driver::Cxgb4, Driver::Irdma, Driver::Qedr, Driver::Erdma] {
            let device = Capabilities::of(driver, Transport::Iwarp);
            assert!(!device.has_handshake_races && !device.needs_empty_element, "{driver:?}");
            assert!(!device.reuses_queue_pairs(), "{driver:?}");
        }
    }

    #[test]
    fn an_unknown_driver_is_relied_on_for_nothing() {
        let roce = Capabilities::of(Driver::Unknown, Transport::InfiniBand);
        assert_eq!((roce.inline, roce.reuses_queue_pairs()), (Support::Unknown, false));

        let soft_iwarp = Capabilities::of(Driver::Siw, Transport::Iwarp);
        let iwarp = Capabilities::of(Driver::Unknown, Transport::Iwarp);
        assert_eq!(
            iwarp,
            Capabilities { inline: Support::Unknown, is_tied_to_credentials: false, ..soft_iwarp }
        );
    }
}
