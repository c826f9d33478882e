//! Queue pair attributes, from ucma's form to sideway's.

use rdma_mummy_sys::{ibv_ah_attr, ibv_gid, ibv_global_route, ibv_qp_attr, ibv_qp_cap};
use ucma::cm::{AddressVector, QpAttributes};

use crate::ibverbs::queue_pair::QueuePairAttribute;

/// Goes through the C struct, because sideway has no setters for the Q_Key, path bits or static rate.
pub(crate) fn convert(from: &QpAttributes) -> QueuePairAttribute {
    let raw = ibv_qp_attr {
        qp_state: from.state.as_raw(),
        cur_qp_state: 0,
        path_mtu: from.path_mtu,
        path_mig_state: from.path_mig_state,
        qkey: from.qkey,
        rq_psn: from.rq_psn,
        sq_psn: from.sq_psn,
        dest_qp_num: from.dest_qp_num,
        qp_access_flags: from.access_flags,
        cap: ibv_qp_cap {
            max_send_wr: 0,
            max_recv_wr: 0,
            max_send_sge: 0,
            max_recv_sge: 0,
            max_inline_data: 0,
        },
        ah_attr: address_vector(&from.address),
        alt_ah_attr: address_vector(&from.alt_address),
        pkey_index: from.pkey_index,
        alt_pkey_index: from.alt_pkey_index,
        en_sqd_async_notify: 0,
        sq_draining: 0,
        max_rd_atomic: from.max_rd_atomic,
        max_dest_rd_atomic: from.max_dest_rd_atomic,
        min_rnr_timer: from.min_rnr_timer,
        port_num: from.port_num,
        timeout: from.timeout,
        retry_cnt: from.retry_cnt,
        rnr_retry: from.rnr_retry,
        alt_port_num: from.alt_port_num,
        alt_timeout: from.alt_timeout,
        rate_limit: 0,
    };
    QueuePairAttribute::from(&raw, from.mask.cast_signed())
}

fn address_vector(from: &AddressVector) -> ibv_ah_attr {
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid { raw: from.grh.dgid },
            flow_label: from.grh.flow_label,
            sgid_index: from.grh.sgid_index,
            hop_limit: from.grh.hop_limit,
            traffic_class: from.grh.traffic_class,
        },
        dlid: from.dlid,
        sl: from.sl,
        src_path_bits: from.src_path_bits,
        static_rate: from.static_rate,
        is_global: from.is_global.into(),
        port_num: from.port_num,
    }
}
