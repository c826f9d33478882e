//! What follows from a device's [`Driver`] and its transport. The data path tests these, and never a vendor.

use crate::cm::Transport;
use crate::driver::{Driver, Support};
use crate::verbs::RemoteRegion;

/// The target of a read or a write of no bytes, for which no device checks the key.
///
/// The peer's device is unknown, so one key must suit them all. Key 0 is privileged on iWARP, and cxgb4 takes
/// key 1 for the handshake's own read (`poll_cq`). Its own empty reads use 2 (`build_rdma_read`).
pub const NOWHERE: RemoteRegion = RemoteRegion::new(1, 0, 2);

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
    /// Whether a completion queue can be polled while it has completions of a queue pair that was destroyed or reset.
    pub polls_leftovers: bool,
    /// Its ports claim 8 MiB as their longest message in older kernels, and carry 2 GiB (`RXE_PORT_MAX_MSG_SZ`).
    pub understates_message_len: bool,
    /// It needs one block of kernel memory for the list of a registration's pages (`alloc_mr_page_info`).
    pub lists_pages_in_one_block: bool,
    /// Work completes once the local TCP has the bytes, which a disconnect can then still destroy.
    pub loses_unsent_data_at_close: bool,
    /// It starts work with a `write`, which is refused after a change of credentials (`ib_uverbs_write`).
    pub is_tied_to_credentials: bool,
    /// Its provider cannot map a queue at one particular offset. See [`super::soft_iwarp`].
    pub has_bad_queue_offset: bool,
}

impl Capabilities {
    pub fn of(driver: &Driver, transport: Transport) -> Self {
        let is_iwarp = transport == Transport::Iwarp;
        // The precautions against a soft device's faults harm no other device.
        let may_be_soft_iwarp = is_iwarp && driver.soft_iwarp != Support::No;
        let is_soft_roce = driver.soft_roce == Support::Yes;
        Self {
            inline: driver.inline,
            // An iWARP queue pair serves one connection. Soft-iWARP even reports success, and carries on.
            reset: if is_iwarp { Support::No } else { driver.reset },
            arms_for_solicited: driver.arms_for_solicited,
            needs_empty_element: may_be_soft_iwarp,
            has_handshake_races: may_be_soft_iwarp,
            fails_empty_read_while_sending: may_be_soft_iwarp,
            garbles_short_send_across_pages: may_be_soft_iwarp,
            lends_unsignalled_pages: may_be_soft_iwarp,
            feigns_long_reads: !is_iwarp && driver.soft_roce != Support::No,
            revokes_access: driver.revokes_access,
            polls_leftovers: driver.polls_leftovers,
            understates_message_len: is_soft_roce,
            lists_pages_in_one_block: is_soft_roce,
            // iWARP lets any device complete that early, and firmware does not show whether it does.
            loses_unsent_data_at_close: is_iwarp,
            is_tied_to_credentials: is_soft_roce || driver.soft_iwarp == Support::Yes,
            has_bad_queue_offset: may_be_soft_iwarp,
        }
    }

    /// Whether to keep a queue pair for another connection.
    pub fn reuses_queue_pairs(&self) -> bool {
        self.reset == Support::Yes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_iwarp_is_spared_the_precautions_against_soft_iwarp() {
        for driver in [4, 9, 11, 19].map(Some).map(Driver::with_id) {
            let device = Capabilities::of(driver, Transport::Iwarp);
            assert!(!device.has_handshake_races && !device.needs_empty_element, "{driver:?}");
            assert!(!device.reuses_queue_pairs(), "{driver:?}");
        }
    }

    #[test]
    fn an_unknown_driver_is_relied_on_for_nothing() {
        let roce = Capabilities::of(Driver::with_id(None), Transport::InfiniBand);
        assert_eq!((roce.inline, roce.reuses_queue_pairs()), (Support::Unknown, false));

        let soft_iwarp = Capabilities::of(Driver::with_id(Some(18)), Transport::Iwarp);
        let iwarp = Capabilities::of(Driver::with_id(None), Transport::Iwarp);
        let (inline, polls_leftovers) = (Support::Unknown, false);
        assert_eq!(
            iwarp,
            Capabilities { inline, polls_leftovers, is_tied_to_credentials: false, ..soft_iwarp }
        );
    }
}
