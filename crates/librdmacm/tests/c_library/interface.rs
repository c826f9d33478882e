//! What the linker and the compiler see: symbols, versions and layouts.
//!
//! These need no device, but they do need what `cargo xtask test` builds.

#[allow(dead_code)]
#[path = "../../src/abi.rs"]
mod abi;
#[allow(dead_code)]
#[path = "../../src/ibv/extended.rs"]
mod extended;

use std::collections::BTreeSet;
use std::mem::offset_of;
use std::process::Command;

use testkit::{Fabric, c_program, on_roce, run};

use crate::library::Library;

on_roce!(
    symbols_and_versions_are_the_stock_ones,
    it_needs_libibverbs_and_no_librdmacm,
    layouts_are_the_headers
);

/// What rdma-core 65 has and older releases do not.
const RECENT: [&str; 6] = [
    "rdma_query_addrinfo@@RDMACM_1.4",
    "rdma_resolve_addrinfo@@RDMACM_1.4",
    "rdma_write_cm_event@@RDMACM_1.4",
    "repoll_create@@RDMACM_1.5",
    "repoll_ctl@@RDMACM_1.5",
    "repoll_wait@@RDMACM_1.5",
];

fn exports(library: Library) -> BTreeSet<String> {
    let listing =
        run(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(library.path())).success().stdout;
    let symbols = listing.lines().filter_map(|line| line.split(' ').next_back());
    symbols.filter(|symbol| !symbol.starts_with("RDMACM_")).map(String::from).collect()
}

fn symbols_and_versions_are_the_stock_ones(_: Fabric) {
    let mut expected = exports(Library::Stock);
    expected.extend(RECENT.map(String::from));
    assert_eq!(exports(Library::Ours), expected);
}

fn it_needs_libibverbs_and_no_librdmacm(_: Fabric) {
    let headers = run(Command::new("readelf").arg("--dynamic").arg(Library::Ours.path())).success().stdout;
    assert!(headers.contains("soname: [librdmacm.so.1]"), "{headers}");
    assert!(headers.contains("Shared library: [libibverbs.so.1]"), "{headers}");
    assert!(!headers.contains("Shared library: [librdmacm"), "{headers}");
}

fn layouts_are_the_headers(_: Fabric) {
    use abi::*;
    use extended::*;

    let mut ours = Vec::new();
    macro_rules! sizes {
        ($($name:ident)*) => {$(
            ours.push(format!("{} {} {}", stringify!($name), size_of::<$name>(), align_of::<$name>()));
        )*};
    }
    macro_rules! offsets {
        ($($name:ident { $($field:ident)* })*) => {$($(
            ours.push(format!("{}.{} {}", stringify!($name), stringify!($field), offset_of!($name, $field)));
        )*)*};
    }
    sizes! {
        rdma_event_channel rdma_cm_id rdma_route rdma_addr rdma_ib_addr ibv_sa_path_rec rdma_conn_param
        rdma_ud_param rdma_cm_event rdma_addrinfo rdma_cm_join_mc_attr_ex ibv_xrcd_init_attr
    }
    offsets! {
        rdma_cm_id {
            verbs channel context qp route ps port_num event send_cq_channel send_cq recv_cq_channel recv_cq
            srq pd qp_type
        }
        rdma_route { addr path_rec num_paths }
        rdma_addr { src_storage dst_storage addr }
        rdma_ib_addr { sgid dgid pkey }
        ibv_sa_path_rec {
            dgid sgid dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path pkey sl
            mtu_selector mtu rate_selector rate packet_life_time_selector packet_life_time preference
        }
        rdma_conn_param {
            private_data private_data_len responder_resources initiator_depth flow_control retry_count
            rnr_retry_count srq qp_num
        }
        rdma_ud_param { private_data private_data_len ah_attr qp_num qkey }
        rdma_cm_event { id listen_id event status param }
        rdma_addrinfo {
            ai_flags ai_family ai_qp_type ai_port_space ai_src_len ai_dst_len ai_src_addr ai_dst_addr
            ai_src_canonname ai_dst_canonname ai_route_len ai_route ai_connect_len ai_connect ai_next
        }
        rdma_cm_join_mc_attr_ex { comp_mask join_flags addr }
        ibv_qp_init_attr_ex { qp_context send_cq recv_cq srq cap qp_type sq_sig_all comp_mask pd xrcd }
        ibv_srq_init_attr_ex { srq_context attr comp_mask srq_type pd xrcd cq }
        ibv_xrcd_init_attr { comp_mask fd oflags }
        verbs_context { create_qp_ex create_srq_ex open_xrcd sz }
    }
    ours.push(format!("verbs_context.context {}", size_of::<verbs_context>()));

    let theirs = run(&mut c_program("rdmacm_layout")).success().stdout;
    assert_eq!(ours, theirs.lines().collect::<Vec<_>>());
}
