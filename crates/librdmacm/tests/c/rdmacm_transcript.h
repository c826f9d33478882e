/* Prints what a program can see of the library, leaving out what differs from run to run. */
#pragma once
#include "rdmacm_common.h"

#define SHOW(call) show_result(#call, (errno = 0, (call)))

static inline int show_result(const char *call, int result) {
    printf("%s = %d, errno %d\n", call, result, result == -1 ? errno : 0);
    return result;
}

static inline void show_gid(const char *name, const void *gid) {
    char text[INET6_ADDRSTRLEN];
    printf(" %s %s", name, inet_ntop(AF_INET6, gid, text, sizeof text));
}

/* The kernel picks ports from 1024 up. The tests' own are below. */
static inline void show_port(unsigned port) {
    port < 1024 ? printf(" port %u", port) : printf(" port picked");
}

static inline void show_address(const char *name, const struct sockaddr *address) {
    char node[NI_MAXHOST], service[NI_MAXSERV];
    printf(" %s family %d", name, address ? address->sa_family : -1);
    if (address && address->sa_family == AF_IB) {
        const struct sockaddr_ib *ib = (const void *)address;
        show_gid("gid", &ib->sib_addr);
        printf(" pkey %x space %lx mask %lx", ib->sib_pkey, be64toh(ib->sib_sid) >> 16, be64toh(ib->sib_sid_mask));
        show_port(be64toh(ib->sib_sid) & 0xffff);
    } else if (address && address->sa_family) {
        int flags = NI_NUMERICHOST | NI_NUMERICSERV;
        OK(getnameinfo(address, sizeof(struct sockaddr_in6), node, sizeof node, service, sizeof service, flags));
        printf(" %s", node);
        show_port(atoi(service));
    }
}

static inline void show_qp_attr(const struct ibv_qp_attr *attr) {
    printf("  state %d access %x mtu %d qkey %x depths %d %d rnr %d %d port %d timeout %d retry %d", attr->qp_state,
           attr->qp_access_flags, attr->path_mtu, attr->qkey, attr->max_rd_atomic, attr->max_dest_rd_atomic,
           attr->min_rnr_timer, attr->rnr_retry, attr->port_num, attr->timeout, attr->retry_cnt);
    printf(" global %d class %d hops %d", attr->ah_attr.is_global, attr->ah_attr.grh.traffic_class,
           attr->ah_attr.grh.hop_limit);
    show_gid("dgid", &attr->ah_attr.grh.dgid);
    puts("");
}

static inline void show_qp(struct rdma_cm_id *id) {
    struct ibv_qp_attr attr = {0};
    struct ibv_qp_init_attr created;
    OK(ibv_query_qp(id->qp, &attr, ~0 & ((IBV_QP_DEST_QPN << 1) - 1), &created));
    show_qp_attr(&attr);
}

static inline void show_id(struct rdma_cm_id *id) {
    printf("  device %s port %d context %p ps %x type %d", id->verbs ? id->verbs->device->name : "none", id->port_num,
           id->context, id->ps, id->qp_type);
    printf(" has: channel %d qp %d pd %d srq %d cqs %d %d channels %d %d event %d\n ", !!id->channel, !!id->qp,
           !!id->pd, !!id->srq, !!id->send_cq, !!id->recv_cq, !!id->send_cq_channel, !!id->recv_cq_channel,
           id->event ? (int)id->event->event : -1);
    show_address("source", rdma_get_local_addr(id));
    show_address("peer", rdma_get_peer_addr(id));
    show_port(ntohs(rdma_get_src_port(id)));
    show_port(ntohs(rdma_get_dst_port(id)));
    /* GIDs mean nothing on iWARP. */
    if (id->verbs && !is_iwarp(id)) {
        show_gid("sgid", &id->route.addr.addr.ibaddr.sgid);
        show_gid("dgid", &id->route.addr.addr.ibaddr.dgid);
    }
    printf(" pkey %x paths %d %d\n", id->route.addr.addr.ibaddr.pkey, id->route.num_paths, !!id->route.path_rec);
    for (struct ibv_sa_path_rec *path = id->route.path_rec; path < id->route.path_rec + id->route.num_paths; path++) {
        printf("  path hops %d class %d reversible %d count %d pkey %x sl %d mtu %d %d rate %d %d"
               " life %d %d preference %d",
               path->hop_limit, path->traffic_class, path->reversible, path->numb_path, path->pkey, path->sl,
               path->mtu_selector, path->mtu, path->rate_selector, path->rate, path->packet_life_time_selector,
               path->packet_life_time, path->preference);
        show_gid("sgid", &path->sgid);
        show_gid("dgid", &path->dgid);
        puts("");
    }
}

static inline void show_event(struct rdma_cm_event *event) {
    struct rdma_conn_param *conn = &event->param.conn;
    struct rdma_ud_param *ud = &event->param.ud;
    printf("%s status %d listener %d data %d", rdma_event_str(event->event), event->status, !!event->listen_id,
           conn->private_data_len);
    if (conn->private_data_len)
        printf(" \"%.*s\"", conn->private_data_len, (const char *)conn->private_data);
    else
        printf(" %p", conn->private_data);
    if (event->id->qp_type == IBV_QPT_UD) {
        printf(" qp %d qkey %x global %d port %d", !!ud->qp_num, ud->qkey, ud->ah_attr.is_global, ud->ah_attr.port_num);
        show_gid("dgid", &ud->ah_attr.grh.dgid);
    } else {
        printf(" depths %d %d flow %d retries %d %d srq %d qp %d", conn->responder_resources, conn->initiator_depth,
               conn->flow_control, conn->retry_count, conn->rnr_retry_count, conn->srq, !!conn->qp_num);
    }
    puts("");
    show_id(event->id);
}

/* Shows and acknowledges the next event, and returns its id. */
static inline struct rdma_cm_id *show_next(struct rdma_event_channel *channel) {
    struct rdma_cm_event *event = next_event(channel);
    struct rdma_cm_id *id = event->id;
    show_event(event);
    SHOW(rdma_ack_cm_event(event));
    return id;
}

static inline void show_addrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints) {
    struct rdma_addrinfo *list;
    printf("%s %s: ", node ? node : "-", service ? service : "-");
    if (SHOW(rdma_getaddrinfo(node, service, hints, &list)))
        return;
    for (struct rdma_addrinfo *info = list; info; info = info->ai_next) {
        printf("  flags %x family %d type %d space %x lengths %d %d %zu %zu names %d %d",
               info->ai_flags, info->ai_family,
               info->ai_qp_type, info->ai_port_space, info->ai_src_len, info->ai_dst_len, info->ai_route_len,
               info->ai_connect_len, !!info->ai_src_canonname, !!info->ai_dst_canonname);
        show_address("source", info->ai_src_addr);
        show_address("peer", info->ai_dst_addr);
        puts("");
    }
    rdma_freeaddrinfo(list);
}
