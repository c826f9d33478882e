//! Our structs and numbers against the system's headers.
//!
//! Each fact becomes a `_Static_assert`, so the C compiler is the judge and names what differs.

use std::mem::offset_of;
use std::process::Command;

use testkit::{Child, Fabric, Output, c_program, on_roce, run};
use ucma::cm::{PathRecord, PortSpace, QpState, QpType};
use ucma::internal::abi::{self, *};
use zerocopy::FromZeros;

on_roce!(rdma_cores_headers_agree);

/// A C expression, and the value that Rust has for it.
type Fact = (String, usize);

/// The offset and size of each field. The pattern stops compiling if a field is left out. A field
/// with no C twin of its size is listed after `except`.
macro_rules! fields {
    ($rust:ident = $c:literal { $($field:ident)* } $(except $($other:ident)*)?) => {{
        let value = $rust::new_zeroed();
        let $rust { $($field: _,)* $($($other: _,)*)? } = value;
        let facts: Vec<Vec<Fact>> = vec![$(
            field($c, stringify!($field), offset_of!($rust, $field), size_of_val(&value.$field))
        ),*];
        facts.concat()
    }};
}

/// The same, and the size of the whole.
macro_rules! layout {
    ($rust:ident = $c:literal $($rest:tt)*) => {
        [fields!($rust = $c $($rest)*), size::<$rust>($c)].concat()
    };
}

fn field(c: &str, name: &str, offset: usize, size: usize) -> Vec<Fact> {
    let name = name.trim_start_matches("r#");
    [at(c, name, offset), fact(&format!("sizeof(((struct {c} *)0)->{name})"), size)].concat()
}

fn at(c: &str, name: &str, offset: usize) -> Vec<Fact> {
    fact(&format!("offsetof(struct {c}, {name})"), offset)
}

fn size<T>(c: &str) -> Vec<Fact> {
    fact(&format!("sizeof(struct {c})"), size_of::<T>())
}

fn fact(expression: &str, value: impl TryInto<usize>) -> Vec<Fact> {
    vec![(expression.to_owned(), value.try_into().ok().unwrap())]
}

fn code<C: abi::Command>(name: &str) -> Vec<Fact> {
    fact(&format!("RDMA_USER_CM_CMD_{name}"), C::CODE)
}

/// The kernel writes to, or reads from, whatever address stands at `POINTER`.
fn pointer<C: abi::Command>(c: &str, name: &str) -> Vec<Fact> {
    at(c, name, C::POINTER.unwrap())
}

fn compile(mode: &str, body: &str) -> Output {
    const INCLUDES: &str = "#include <stddef.h>\n#include <netinet/in.h>\n#include <rdma/rdma_user_cm.h>\n";
    let mut compiler = Child::spawn(Command::new("cc").args([mode, "-x", "c", "-"]));
    compiler.send_line(&format!("{INCLUDES}{body}"));
    compiler.wait()
}

fn check(facts: &[Vec<Fact>]) -> Output {
    let assertion =
        |(c, rust): &Fact| format!("_Static_assert(({c}) == {rust}, \"{c} is {rust} in Rust\");\n");
    compile("-fsyntax-only", &facts.iter().flatten().map(assertion).collect::<String>())
}

#[test]
fn a_wrong_offset_is_noticed() {
    let output = check(&[at("rdma_ucm_listen", "backlog", 0)]);
    assert!(!output.status.success() && output.stderr.contains("is 0 in Rust"), "{output:?}");
}

#[test]
fn requests_match_the_kernels_headers() {
    check(&[
        layout!(Header = "rdma_ucm_cmd_hdr" { cmd r#in out }),
        layout!(CreateId = "rdma_ucm_create_id" { uid response ps qp_type reserved }),
        layout!(DestroyId = "rdma_ucm_destroy_id" { response id reserved }),
        layout!(ResolveRoute = "rdma_ucm_resolve_route" { id timeout_ms }),
        layout!(QueryRoute = "rdma_ucm_query" { response id option }),
        layout!(QueryAddr = "rdma_ucm_query" { response id option }),
        layout!(QueryPath = "rdma_ucm_query" { response id option }),
        layout!(QueryIbService = "rdma_ucm_query" { response id option }),
        layout!(Connect = "rdma_ucm_connect" { conn_param id reserved ece }),
        layout!(Listen = "rdma_ucm_listen" { id backlog }),
        layout!(Accept = "rdma_ucm_accept" { uid conn_param id reserved ece }),
        layout!(Reject = "rdma_ucm_reject" { id private_data_len reason reserved private_data }),
        layout!(Disconnect = "rdma_ucm_disconnect" { id }),
        layout!(InitQpAttr = "rdma_ucm_init_qp_attr" { response id qp_state }),
        layout!(GetEvent = "rdma_ucm_get_event" { response }),
        layout!(SetOption = "rdma_ucm_set_option" { optval id level optname optlen }),
        layout!(Notify = "rdma_ucm_notify" { id event }),
        layout!(LeaveMcast = "rdma_ucm_destroy_id" { response id reserved }),
        layout!(MigrateId = "rdma_ucm_migrate_id" { response id fd }),
        layout!(Bind = "rdma_ucm_bind" { id addr_size reserved addr }),
        layout!(ResolveAddr = "rdma_ucm_resolve_addr" {
            id timeout_ms src_size dst_size reserved src_addr dst_addr
        }),
        layout!(JoinMcast = "rdma_ucm_join_mcast" { response uid id addr_size join_flags addr }),
        layout!(ConnParam = "rdma_ucm_conn_param" {
            qp_num qkey private_data private_data_len srq responder_resources initiator_depth
            flow_control retry_count rnr_retry_count valid
        }),
        layout!(EceParam = "rdma_ucm_ece" { vendor_id attr_mod }),
        pointer::<CreateId>("rdma_ucm_create_id", "response"),
        pointer::<DestroyId>("rdma_ucm_destroy_id", "response"),
        pointer::<QueryRoute>("rdma_ucm_query", "response"),
        pointer::<QueryAddr>("rdma_ucm_query", "response"),
        pointer::<QueryPath>("rdma_ucm_query", "response"),
        pointer::<QueryIbService>("rdma_ucm_query", "response"),
        pointer::<InitQpAttr>("rdma_ucm_init_qp_attr", "response"),
        pointer::<GetEvent>("rdma_ucm_get_event", "response"),
        pointer::<SetOption>("rdma_ucm_set_option", "optval"),
        pointer::<LeaveMcast>("rdma_ucm_destroy_id", "response"),
        pointer::<MigrateId>("rdma_ucm_migrate_id", "response"),
        pointer::<JoinMcast>("rdma_ucm_join_mcast", "response"),
    ])
    .assert_success();
}

#[test]
fn replies_match_the_kernels_headers() {
    check(&[
        size::<<CreateId as abi::Command>::Reply>("rdma_ucm_create_id_resp"),
        size::<<JoinMcast as abi::Command>::Reply>("rdma_ucm_create_id_resp"),
        size::<<DestroyId as abi::Command>::Reply>("rdma_ucm_destroy_id_resp"),
        size::<<LeaveMcast as abi::Command>::Reply>("rdma_ucm_destroy_id_resp"),
        size::<<MigrateId as abi::Command>::Reply>("rdma_ucm_migrate_resp"),
        layout!(EventReply = "rdma_ucm_event_resp" { uid id event status param reserved ece }),
        at("rdma_ucm_event_resp", "param.conn", offset_of!(EventReply, param.conn)),
        layout!(UdParam = "rdma_ucm_ud_param" { qp_num qkey ah_attr private_data private_data_len reserved }),
        layout!(GrhAttr = "ib_uverbs_global_route" {
            dgid flow_label sgid_index hop_limit traffic_class reserved
        }),
        layout!(AhAttr = "ib_uverbs_ah_attr" {
            grh dlid sl src_path_bits static_rate is_global port_num reserved
        }),
        layout!(QpAttr = "ib_uverbs_qp_attr" {
            qp_attr_mask qp_state cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num
            qp_access_flags ah_attr alt_ah_attr max_send_wr max_recv_wr max_send_sge max_recv_sge
            max_inline_data pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic
            max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout
            reserved
        }),
        layout!(UserPathRec = "ib_user_path_rec" {
            dgid sgid dlid slid raw_traffic flow_label reversible mtu pkey hop_limit traffic_class numb_path
            sl mtu_selector rate_selector rate packet_life_time_selector packet_life_time preference
        }),
        layout!(RouteReply = "rdma_ucm_query_route_resp" {
            node_guid ib_route src_addr dst_addr num_paths port_num reserved ibdev_index reserved1
        }),
        layout!(AddrReply = "rdma_ucm_query_addr_resp" {
            node_guid port_num reserved pkey src_size dst_size src_addr dst_addr ibdev_index reserved1
        }),
        layout!(PathData = "ib_path_rec_data" { flags reserved path_rec }),
        fields!(PathReply = "rdma_ucm_query_path_resp" { num_paths reserved } except path_data),
        at("rdma_ucm_query_path_resp", "path_data", offset_of!(PathReply, path_data)),
        layout!(SockaddrIn = "sockaddr_in" { sin_family sin_port sin_addr sin_zero }),
        layout!(SockaddrIn6 = "sockaddr_in6" { sin6_family sin6_port sin6_flowinfo sin6_addr sin6_scope_id }),
    ])
    .assert_success();
}

#[test]
fn numbers_match_the_kernels_headers() {
    let option = |level: &str, name: &str, (our_level, our_name): (u32, u32)| {
        let level = format!("RDMA_OPTION_{level}");
        [fact(&level, our_level), fact(&format!("{level}_{name}"), our_name)].concat()
    };
    check(&[
        code::<CreateId>("CREATE_ID"),
        code::<DestroyId>("DESTROY_ID"),
        code::<ResolveRoute>("RESOLVE_ROUTE"),
        code::<QueryRoute>("QUERY_ROUTE"),
        code::<Connect>("CONNECT"),
        code::<Listen>("LISTEN"),
        code::<Accept>("ACCEPT"),
        code::<Reject>("REJECT"),
        code::<Disconnect>("DISCONNECT"),
        code::<InitQpAttr>("INIT_QP_ATTR"),
        code::<GetEvent>("GET_EVENT"),
        code::<SetOption>("SET_OPTION"),
        code::<Notify>("NOTIFY"),
        code::<LeaveMcast>("LEAVE_MCAST"),
        code::<MigrateId>("MIGRATE_ID"),
        code::<QueryAddr>("QUERY"),
        code::<QueryPath>("QUERY"),
        code::<QueryIbService>("QUERY"),
        code::<Bind>("BIND"),
        code::<ResolveAddr>("RESOLVE_ADDR"),
        code::<JoinMcast>("JOIN_MCAST"),
        fact("RDMA_USER_CM_ABI_VERSION", ABI_VERSION),
        fact("RDMA_USER_CM_QUERY_ADDR", query::ADDR),
        fact("RDMA_USER_CM_QUERY_PATH", query::PATH),
        fact("RDMA_USER_CM_QUERY_GID", query::GID),
        fact("RDMA_PS_TCP", PortSpace::Tcp.as_raw()),
        fact("RDMA_PS_UDP", PortSpace::Udp.as_raw()),
        fact("RDMA_PS_IPOIB", PortSpace::IpOverIb.as_raw()),
        fact("RDMA_PS_IB", PortSpace::InfiniBand.as_raw()),
        fact("RDMA_MC_JOIN_FLAG_FULLMEMBER", ucma::cm::Membership::Full as u32),
        fact("RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER", ucma::cm::Membership::SendOnly as u32),
        fact("IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL", PRIMARY_PATH),
        option("ID", "TOS", option::TOS),
        option("ID", "REUSEADDR", option::REUSEADDR),
        option("ID", "AFONLY", option::AFONLY),
        option("ID", "ACK_TIMEOUT", option::ACK_TIMEOUT),
        option("IB", "PATH", option::IB_PATH),
    ])
    .assert_success();
}

/// Older headers lack these structs. Then only the sizes that Linux 6.18 gives them can be checked;
/// point `CPATH` at newer headers for the rest.
#[test]
fn structs_of_linux_6_18_match_the_headers_that_have_them() {
    let sizes = [size_of::<ResolveIbService>(), size_of::<WriteCmEvent>(), size_of::<ServiceRec>()];
    assert_eq!(sizes, [88, 320, 176]);
    if !compile("-E", "").success().stdout.contains("rdma_ucm_write_cm_event") {
        return eprintln!("the system's headers are older than Linux 6.18: only sizes were checked");
    }
    check(&[
        code::<ResolveIbService>("RESOLVE_IB_SERVICE"),
        code::<WriteCmEvent>("WRITE_CM_EVENT"),
        fact("RDMA_USER_CM_QUERY_IB_SERVICE", query::IB_SERVICE),
        fact("RDMA_USER_CM_IB_SERVICE_FLAG_ID", IbService::BY_ID),
        fact("RDMA_USER_CM_IB_SERVICE_FLAG_NAME", IbService::BY_NAME),
        layout!(IbService = "rdma_ucm_ib_service" { service_id service_name flags reserved }),
        layout!(ResolveIbService = "rdma_ucm_resolve_ib_service" { id reserved ibs }),
        layout!(WriteCmEvent = "rdma_ucm_write_cm_event" { id reserved event status } except arg rest),
        at("rdma_ucm_write_cm_event", "param.arg", offset_of!(WriteCmEvent, arg)),
        layout!(ServiceRec = "ib_user_service_rec" { id gid pkey reserved lease key name } except data),
        at("ib_user_service_rec", "data_8", offset_of!(ServiceRec, data)),
        fields!(ServiceReply = "rdma_ucm_query_ib_service_resp" { num_service_recs reserved } except recs),
        at("rdma_ucm_query_ib_service_resp", "recs", offset_of!(ServiceReply, recs)),
    ])
    .assert_success();
}

/// It needs no device, only rdma-core's headers, which plain `cargo test` cannot count on.
fn rdma_cores_headers_agree(_: Fabric) {
    let printed = run(&mut c_program("cm_headers")).success().stdout;
    let facts = [
        layout!(SockaddrIb = "sockaddr_ib" {
            sib_family sib_pkey sib_flowinfo sib_addr sib_sid sib_sid_mask sib_scope_id
        }),
        fact("IBV_QPT_RC", QpType::ReliableConnection.as_raw()),
        fact("IBV_QPT_UC", QpType::UnreliableConnection.as_raw()),
        fact("IBV_QPT_UD", QpType::UnreliableDatagram.as_raw()),
        fact("IBV_QPT_XRC_SEND", QpType::XrcSend.as_raw()),
        fact("IBV_QPT_XRC_RECV", QpType::XrcReceive.as_raw()),
        fact("IBV_QPS_RESET", QpState::Reset.as_raw()),
        fact("IBV_QPS_INIT", QpState::Init.as_raw()),
        fact("IBV_QPS_RTR", QpState::ReadyToReceive.as_raw()),
        fact("IBV_QPS_RTS", QpState::ReadyToSend.as_raw()),
        fact("IBV_QPS_SQD", QpState::SendQueueDrained.as_raw()),
        fact("IBV_QPS_SQE", QpState::SendQueueError.as_raw()),
        fact("IBV_QPS_ERR", QpState::Error.as_raw()),
    ];
    for (expression, value) in facts.concat() {
        let line = format!("{expression} = {value}");
        assert!(printed.lines().any(|printed| printed == line), "{line} is not in:\n{printed}");
    }

    let bytes = printed.lines().find_map(|line| line.strip_prefix("path ")).unwrap();
    let bytes: Vec<u8> = bytes.split_whitespace().map(|byte| byte.parse().unwrap()).collect();
    let path = PathRecord::from_bytes(bytes.try_into().unwrap());
    assert_eq!((path.destination_gid(), path.source_gid()), ([1; 16], [2; 16]));
    assert_eq!((path.destination_lid(), path.source_lid(), path.pkey()), (3, 4, 0x8005));
    assert_eq!((path.flow_label(), path.hop_limit(), path.traffic_class()), (0x6_0006, 7, 8));
    assert_eq!((path.service_level(), path.mtu()), (9, Some(2048)));
    assert_eq!((path.rate(), path.packet_lifetime()), (11, 12));
}
