/* Prints the header's layouts, as "struct size alignment" and "struct.field offset". */
#include <rdma/rdma_cma.h>
#include <stddef.h>
#include <stdio.h>

#define STRUCT(name) printf(#name " %zu %zu\n", sizeof(struct name), _Alignof(struct name))
#define FIELD(field) printf("%s." #field " %zu\n", NAME(S), offsetof(struct S, field))
#define NAME(name) QUOTE(name)
#define QUOTE(name) #name
/* The library knows only the end of a verbs_context, from this field on. */
#define TAIL(field) \
    printf("verbs_context." #field " %zu\n", \
           offsetof(struct verbs_context, field) - offsetof(struct verbs_context, create_qp_ex))

int main(void) {
    STRUCT(rdma_event_channel), STRUCT(rdma_cm_id), STRUCT(rdma_route), STRUCT(rdma_addr), STRUCT(rdma_ib_addr);
    STRUCT(ibv_sa_path_rec), STRUCT(rdma_conn_param), STRUCT(rdma_ud_param), STRUCT(rdma_cm_event);
    STRUCT(rdma_addrinfo), STRUCT(rdma_cm_join_mc_attr_ex), STRUCT(ibv_xrcd_init_attr);
#define S rdma_cm_id
    FIELD(verbs), FIELD(channel), FIELD(context), FIELD(qp), FIELD(route), FIELD(ps), FIELD(port_num), FIELD(event);
    FIELD(send_cq_channel), FIELD(send_cq), FIELD(recv_cq_channel), FIELD(recv_cq), FIELD(srq), FIELD(pd);
    FIELD(qp_type);
#undef S
#define S rdma_route
    FIELD(addr), FIELD(path_rec), FIELD(num_paths);
#undef S
#define S rdma_addr
    FIELD(src_storage), FIELD(dst_storage), FIELD(addr);
#undef S
#define S rdma_ib_addr
    FIELD(sgid), FIELD(dgid), FIELD(pkey);
#undef S
#define S ibv_sa_path_rec
    FIELD(dgid), FIELD(sgid), FIELD(dlid), FIELD(slid), FIELD(raw_traffic), FIELD(flow_label), FIELD(hop_limit);
    FIELD(traffic_class), FIELD(reversible), FIELD(numb_path), FIELD(pkey), FIELD(sl), FIELD(mtu_selector), FIELD(mtu);
    FIELD(rate_selector), FIELD(rate), FIELD(packet_life_time_selector), FIELD(packet_life_time), FIELD(preference);
#undef S
#define S rdma_conn_param
    FIELD(private_data), FIELD(private_data_len), FIELD(responder_resources), FIELD(initiator_depth);
    FIELD(flow_control), FIELD(retry_count), FIELD(rnr_retry_count), FIELD(srq), FIELD(qp_num);
#undef S
#define S rdma_ud_param
    FIELD(private_data), FIELD(private_data_len), FIELD(ah_attr), FIELD(qp_num), FIELD(qkey);
#undef S
#define S rdma_cm_event
    FIELD(id), FIELD(listen_id), FIELD(event), FIELD(status), FIELD(param);
#undef S
#define S rdma_addrinfo
    FIELD(ai_flags), FIELD(ai_family), FIELD(ai_qp_type), FIELD(ai_port_space), FIELD(ai_src_len), FIELD(ai_dst_len);
    FIELD(ai_src_addr), FIELD(ai_dst_addr), FIELD(ai_src_canonname), FIELD(ai_dst_canonname), FIELD(ai_route_len);
    FIELD(ai_route), FIELD(ai_connect_len), FIELD(ai_connect), FIELD(ai_next);
#undef S
#define S rdma_cm_join_mc_attr_ex
    FIELD(comp_mask), FIELD(join_flags), FIELD(addr);
#undef S
#define S ibv_qp_init_attr_ex
    FIELD(qp_context), FIELD(send_cq), FIELD(recv_cq), FIELD(srq), FIELD(cap), FIELD(qp_type), FIELD(sq_sig_all);
    FIELD(comp_mask), FIELD(pd), FIELD(xrcd);
#undef S
#define S ibv_srq_init_attr_ex
    FIELD(srq_context), FIELD(attr), FIELD(comp_mask), FIELD(srq_type), FIELD(pd), FIELD(xrcd), FIELD(cq);
#undef S
#define S ibv_xrcd_init_attr
    FIELD(comp_mask), FIELD(fd), FIELD(oflags);
    TAIL(create_qp_ex), TAIL(create_srq_ex), TAIL(open_xrcd), TAIL(sz), TAIL(context);
}
