//! Queue pair attributes, from the kernel's layout.

use super::attributes::mask;
use super::{AddressVector, GlobalRoute, QpAttributes, QpState};
use crate::ucma_abi::{AhAttr, QpAttr};

pub(super) fn attributes(raw: &QpAttr) -> QpAttributes {
    QpAttributes {
        mask: raw.qp_attr_mask & mask::PUBLIC,
        state: QpState::from_raw(raw.qp_state).unwrap_or(QpState::Error),
        path_mtu: raw.path_mtu,
        path_mig_state: raw.path_mig_state,
        qkey: raw.qkey,
        rq_psn: raw.rq_psn,
        sq_psn: raw.sq_psn,
        dest_qp_num: raw.dest_qp_num,
        access_flags: raw.qp_access_flags,
        address: address_vector(&raw.ah_attr),
        alt_address: address_vector(&raw.alt_ah_attr),
        pkey_index: raw.pkey_index,
        alt_pkey_index: raw.alt_pkey_index,
        max_rd_atomic: raw.max_rd_atomic,
        max_dest_rd_atomic: raw.max_dest_rd_atomic,
        min_rnr_timer: raw.min_rnr_timer,
        port_num: raw.port_num,
        timeout: raw.timeout,
        retry_cnt: raw.retry_cnt,
        rnr_retry: raw.rnr_retry,
        alt_port_num: raw.alt_port_num,
        alt_timeout: raw.alt_timeout,
    }
}

pub(super) fn address_vector(raw: &AhAttr) -> AddressVector {
    AddressVector {
        grh: GlobalRoute {
            dgid: raw.grh.dgid,
            flow_label: raw.grh.flow_label,
            sgid_index: raw.grh.sgid_index,
            hop_limit: raw.grh.hop_limit,
            traffic_class: raw.grh.traffic_class,
        },
        is_global: raw.is_global != 0,
        dlid: raw.dlid,
        sl: raw.sl,
        src_path_bits: raw.src_path_bits,
        static_rate: raw.static_rate,
        port_num: raw.port_num,
    }
}
