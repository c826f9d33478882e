//! The connection manager's plain attributes, to and from libibverbs' structs.

use super::sys::{self, Zeroed};
use crate::cm::{AddressVector, Ece, GlobalRoute, QpAttributes, QpState};

pub fn address_to_raw(address: &AddressVector) -> sys::ibv_ah_attr {
    let GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class } = address.grh;
    let dgid = sys::ibv_gid { raw: dgid };
    sys::ibv_ah_attr {
        grh: sys::ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class },
        dlid: address.dlid,
        sl: address.sl,
        src_path_bits: address.src_path_bits,
        static_rate: address.static_rate,
        is_global: address.is_global.into(),
        port_num: address.port_num,
    }
}

pub fn address_from_raw(raw: &sys::ibv_ah_attr) -> AddressVector {
    let sys::ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = raw.grh;
    // SAFETY: both arms of the union are 16 plain bytes.
    let dgid = unsafe { dgid.raw };
    AddressVector {
        grh: GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class },
        is_global: raw.is_global != 0,
        dlid: raw.dlid,
        sl: raw.sl,
        src_path_bits: raw.src_path_bits,
        static_rate: raw.static_rate,
        port_num: raw.port_num,
    }
}

/// Copies the fields that have the same name and type on both sides.
macro_rules! copy_common_fields {
    ($to:ident, $from:ident) => {
        copy_common_fields!($to, $from: path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num pkey_index
            alt_pkey_index max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt
            rnr_retry alt_port_num alt_timeout)
    };
    ($to:ident, $from:ident: $($field:ident)*) => {{ $($to.$field = $from.$field;)* }};
}

pub fn to_raw(attributes: &QpAttributes) -> sys::ibv_qp_attr {
    let mut raw = sys::ibv_qp_attr {
        qp_state: attributes.state.as_raw(),
        qp_access_flags: attributes.access_flags,
        ah_attr: address_to_raw(&attributes.address),
        alt_ah_attr: address_to_raw(&attributes.alt_address),
        ..Zeroed::zeroed()
    };
    copy_common_fields!(raw, attributes);
    raw
}

pub fn from_raw(raw: &sys::ibv_qp_attr, mask: u32) -> QpAttributes {
    let mut attributes = QpAttributes {
        mask,
        state: QpState::from_raw(raw.qp_state).unwrap_or(QpState::Error),
        access_flags: raw.qp_access_flags,
        address: address_from_raw(&raw.ah_attr),
        alt_address: address_from_raw(&raw.alt_ah_attr),
        ..QpAttributes::default()
    };
    copy_common_fields!(attributes, raw);
    attributes
}

pub fn ece_to_raw(ece: Ece) -> sys::ibv_ece {
    sys::ibv_ece { vendor_id: ece.vendor_id, options: ece.options, comp_mask: 0 }
}

/// The options that `query`, a call of `ibv_query_ece`, finds. Most devices have none.
pub fn query_ece(query: impl FnOnce(&mut sys::ibv_ece) -> std::ffi::c_int) -> Option<Ece> {
    let mut raw = sys::ibv_ece::zeroed();
    (query(&mut raw) == 0 && raw.vendor_id != 0).then(|| Ece::new(raw.vendor_id, raw.options))
}
