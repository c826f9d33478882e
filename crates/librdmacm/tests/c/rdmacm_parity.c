/* Calls every function of the header, and prints a transcript that must not depend on the library.
 * Usage: rdmacm_parity ADDRESS */
#include "rdmacm_transcript.h"

static struct rdma_event_channel *servers, *clients;
static struct rdma_cm_id *listener;

static void names_and_devices(void) {
    for (int kind = 0; kind <= EVENT(TIMEWAIT_EXIT); kind++)
        puts(rdma_event_str(kind));
    puts(rdma_event_str(1000));

    int count, is_shared = 0;
    struct ibv_context **devices = rdma_get_devices(&count);
    for (int at = 0; at < count; at++) {
        puts(devices[at]->device->name);
        is_shared += devices[at] == listener->verbs;
    }
    SHOW(is_shared);
    SHOW(devices[count] == NULL);
    rdma_free_devices(devices);
    rdma_free_devices(rdma_get_devices(NULL));
}

static void address_lookups(void) {
    struct sockaddr_storage ipv4 = parse_address("192.0.2.9");
    struct sockaddr *given = (struct sockaddr *)&ipv4;
    const struct rdma_addrinfo all_hints[] = {
        {0},
        {.ai_flags = RAI_PASSIVE},
        {.ai_flags = RAI_NUMERICHOST | RAI_NOROUTE, .ai_port_space = RDMA_PS_UDP},
        {.ai_flags = RAI_PASSIVE, .ai_family = AF_INET6, .ai_port_space = RDMA_PS_TCP},
        {.ai_qp_type = IBV_QPT_UD},
        {.ai_qp_type = IBV_QPT_UD, .ai_port_space = RDMA_PS_TCP},
        {.ai_qp_type = IBV_QPT_XRC_SEND, .ai_port_space = RDMA_PS_IB},
        {.ai_port_space = RDMA_PS_IPOIB},
        {.ai_family = AF_IB},
        {.ai_src_addr = given, .ai_src_len = 16},
        {.ai_flags = RAI_PASSIVE, .ai_src_addr = given, .ai_src_len = 16, .ai_dst_addr = given, .ai_dst_len = 16},
    };
    for (size_t at = 0; at <= COUNT(all_hints); at++) {
        const struct rdma_addrinfo *hints = at < COUNT(all_hints) ? &all_hints[at] : NULL;
        show_addrinfo(host, "999", hints);
        show_addrinfo(host, NULL, hints);
        show_addrinfo(NULL, "999", hints);
        show_addrinfo(NULL, NULL, hints);
    }
    struct rdma_addrinfo gid = {.ai_flags = RAI_FAMILY | RAI_NUMERICHOST, .ai_family = AF_IB};
    show_addrinfo("fe80::2", "999", &gid);
    show_addrinfo("fe80::2", NULL, &gid);
    show_addrinfo("no address", "999", &gid);
    gid.ai_flags |= RAI_PASSIVE;
    show_addrinfo("fe80::2", "999", &gid);
    rdma_freeaddrinfo(NULL);
}

static void binding_and_options(void) {
    struct rdma_cm_event *event;
    struct rdma_event_channel *channel = new_channel();
    SHOW(fcntl(channel->fd, F_GETFL) & O_NONBLOCK);
    SHOW(fcntl(channel->fd, F_GETFD));
    set_nonblocking(channel);
    SHOW(rdma_get_cm_event(channel, &event));
    SHOW(rdma_get_cm_event(channel, NULL));
    SHOW(rdma_ack_cm_event(NULL));

    struct rdma_cm_id *id, *other;
    SHOW(rdma_create_id(channel, &id, NULL, 0x7777));
    SHOW(rdma_create_id(channel, &id, (void *)0x10, RDMA_PS_TCP));
    show_id(id);
    int on = 1, mask;
    uint8_t small = 14;
    SHOW(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof on));
    SHOW(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on));
    SHOW(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &small, sizeof small));
    SHOW(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &on, sizeof on));
    SHOW(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, NULL, 1));
    SHOW(rdma_set_option(id, RDMA_OPTION_ID, 99, &on, sizeof on));
    SHOW(rdma_set_option(id, 99, 0, &on, sizeof on));
    SHOW(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &on, sizeof on));
    SHOW(rdma_disconnect(id));
    SHOW(rdma_reject(id, NULL, 0));
    SHOW(rdma_establish(id));
    SHOW(rdma_notify(id, IBV_EVENT_COMM_EST));
    SHOW(rdma_get_request(id, &other));
    SHOW(rdma_init_qp_attr(id, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, &mask));
    SHOW(rdma_bind_addr(id, NULL));
    SHOW(rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_UNIX}));
    SHOW(rdma_resolve_addr(id, NULL, NULL, TIMEOUT_MS));
    SHOW(rdma_resolve_addr(id, &(struct sockaddr){0}, host_address, TIMEOUT_MS));
    SHOW(rdma_bind_addr(id, rdma_get_local_addr(listener)));
    SHOW(rdma_bind_addr(id, host_address));
    show_id(id);
    SHOW(rdma_bind_addr(id, host_address));
    SHOW(rdma_resolve_route(id, TIMEOUT_MS));
    SHOW(rdma_connect(id, &(struct rdma_conn_param){0}));
    SHOW(rdma_listen(id, -1));
    show_id(id);
    SHOW(rdma_destroy_id(id));

    const char *locals[] = {"0.0.0.0", "::", "127.0.0.1", "198.18.200.1"};
    for (size_t at = 0; at < COUNT(locals); at++) {
        struct sockaddr_storage local = parse_address(locals[at]);
        id = new_id(channel, RDMA_PS_TCP);
        SHOW(rdma_bind_addr(id, (struct sockaddr *)&local));
        show_id(id);
        OK(rdma_destroy_id(id));
    }
    id = new_id(channel, RDMA_PS_TCP);
    SHOW(rdma_listen(id, 1));
    show_id(id);
    OK(rdma_destroy_id(id));

    id = new_id(channel, RDMA_PS_IB);
    struct sockaddr_ib any = {
        .sib_family = AF_IB, .sib_sid = htobe64(RDMA_IB_IP_PS_TCP), .sib_sid_mask = htobe64(RDMA_IB_IP_PS_MASK)};
    SHOW(rdma_bind_addr(id, (struct sockaddr *)&any));
    show_id(id);
    OK(rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);
}

static void queues(void) {
    struct rdma_cm_id *id = new_client(clients, listener);
    struct ibv_srq_init_attr shared = {.attr = {4, 1, 0}};
    SHOW(rdma_create_srq(id, NULL, &shared));
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    SHOW(rdma_create_qp(id, NULL, &attr));
    SHOW(attr.srq == id->srq && id->qp->srq == id->srq && attr.send_cq == id->send_cq && attr.recv_cq == id->recv_cq);
    SHOW(id->send_cq->cq_context == id && id->qp->pd == id->pd);
    SHOW(attr.cap.max_send_wr);
    show_id(id);
    SHOW(rdma_create_qp(id, NULL, &attr));
    SHOW(rdma_establish(id));
    SHOW(rdma_set_local_ece(id, &(struct ibv_ece){.vendor_id = 1}));
    SHOW(rdma_get_remote_ece(id, &(struct ibv_ece){0}));
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    show_id(id);

    SHOW(rdma_create_srq_ex(id, &(struct ibv_srq_init_attr_ex){.attr = {4, 1, 0}}));
    struct ibv_srq_init_attr_ex shared_ex = {
        .attr = {4, 1, 0}, .comp_mask = IBV_SRQ_INIT_ATTR_TYPE, .srq_type = IBV_SRQT_XRC};
    SHOW(rdma_create_srq_ex(id, &shared_ex));
    shared_ex.srq_type = IBV_SRQT_BASIC;
    SHOW(rdma_create_srq_ex(id, &shared_ex));
    SHOW(shared_ex.pd == id->pd);
    rdma_destroy_srq(id);

    attr = small_qp(IBV_QPT_RC);
    attr.cap.max_send_sge = 1000;
    SHOW(rdma_create_qp(id, NULL, &attr));
    show_id(id);
    struct ibv_context *foreign = ibv_open_device(id->verbs->device);
    struct ibv_pd *own_pd = ibv_alloc_pd(id->verbs), *foreign_pd = ibv_alloc_pd(foreign);
    struct ibv_cq *cq = ibv_create_cq(id->verbs, 8, NULL, NULL, 0);
    struct ibv_qp_init_attr_ex attr_ex = {.send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC,
                                          .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = foreign_pd};
    SHOW(rdma_create_qp_ex(id, &attr_ex));
    attr_ex.pd = own_pd;
    attr_ex.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attr_ex.send_ops_flags = IBV_QP_EX_WITH_SEND;
    if (SHOW(rdma_create_qp_ex(id, &attr_ex)) == 0)
        SHOW(id->pd == own_pd && ibv_qp_to_qp_ex(id->qp));
    show_id(id);
    rdma_destroy_ep(id);
    OK(ibv_destroy_cq(cq) || ibv_dealloc_pd(own_pd) || ibv_dealloc_pd(foreign_pd) || ibv_close_device(foreign));
}

static struct rdma_conn_param saying(const char *text, int responder, int initiator) {
    return (struct rdma_conn_param){
        text, strlen(text), responder, initiator, .flow_control = 1, .retry_count = 5, .rnr_retry_count = 3};
}

static void connection(struct rdma_conn_param *request, struct rdma_conn_param *response) {
    struct rdma_cm_id *client = new_id(clients, RDMA_PS_TCP);
    uint8_t service = 32;
    SHOW(rdma_resolve_addr(client, host_address, rdma_get_local_addr(listener), TIMEOUT_MS));
    SHOW(show_next(clients) == client);
    SHOW(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &service, 1));
    SHOW(rdma_resolve_route(client, 0));
    SHOW(rdma_resolve_route(client, TIMEOUT_MS));
    show_next(clients);
    SHOW(rdma_connect(client, NULL));
    show_qp(with_qp(client));
    SHOW(rdma_connect(client, &(struct rdma_conn_param){.initiator_depth = 254}));
    SHOW(rdma_connect(client, request));

    struct rdma_cm_event *event = next_event(servers);
    struct rdma_cm_id *server = event->id;
    show_event(event);
    SHOW(event->listen_id == listener && server->channel == servers && server->pd == listener->pd);
    SHOW(rdma_get_dst_port(server) == rdma_get_src_port(client));
    show_qp(with_qp(server));
    SHOW(rdma_accept(server, &(struct rdma_conn_param){.responder_resources = 254}));
    SHOW(rdma_accept(server, response));
    OK(rdma_ack_cm_event(event));
    show_next(clients);
    show_next(servers);
    show_qp(client);
    show_qp(server);
    SHOW(rdma_notify(server, IBV_EVENT_COMM_EST));
    send_a_message(client, server);

    struct rdma_event_channel *moved = new_channel();
    SHOW(rdma_migrate_id(server, moved));
    SHOW(server->channel == moved);
    SHOW(rdma_disconnect(client));
    show_next(moved);
    if (!is_iwarp(server)) {
        SHOW(rdma_disconnect(server));
        show_qp(server);
    }
    show_next(clients);
    rdma_destroy_qp(client);
    SHOW(rdma_destroy_id(client));
    rdma_destroy_ep(server);
    rdma_destroy_event_channel(moved);
}

static void rejections(void) {
    for (int (*reject)(struct rdma_cm_id *, const void *, uint8_t) = rdma_reject;; reject = rdma_reject_ece) {
        struct rdma_cm_id *client = with_qp(new_client(clients, listener));
        OK(rdma_connect(client, NULL));
        struct rdma_cm_id *server = expect(servers, EVENT(CONNECT_REQUEST));
        SHOW(reject(server, "busy", 4));
        show_next(clients);
        if (!is_iwarp(client))
            show_qp(client);
        SHOW(rdma_connect(client, NULL));
        rdma_destroy_ep(client);
        OK(rdma_destroy_id(server));
        if (reject == rdma_reject_ece)
            break;
    }
    struct rdma_cm_id *gone = new_listener(servers, RDMA_PS_TCP), *client = with_qp(new_client(clients, gone));
    OK(rdma_destroy_id(gone));
    if (SHOW(rdma_connect(client, NULL)) == 0)
        show_next(clients);
    rdma_destroy_ep(client);
}

static void show_transitions(struct rdma_cm_id *id) {
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_UNKNOWN; state++) {
        struct ibv_qp_attr attr = {.qp_state = state, .rate_limit = 77};
        int mask = 0;
        if (SHOW(rdma_init_qp_attr(id, &attr, &mask)) == 0) {
            printf("  mask %x limit %d\n", mask, attr.rate_limit);
            show_qp_attr(&attr);
        }
    }
    struct ibv_ece ece;
    SHOW(rdma_get_remote_ece(id, &ece));
    printf("  ece %x %x %x\n", ece.vendor_id, ece.options, ece.comp_mask);
}

/* RoCE never looks at the queue pairs, so numbers will do. */
static void connection_without_queue_pairs(void) {
    struct rdma_cm_id *client = new_client(clients, listener);
    struct rdma_conn_param param = saying("manual", 3, 2);
    param.qp_num = 0x800000 + 2 * getpid() % 0x7ffffe, param.srq = 1;
    SHOW(rdma_set_local_ece(client, &(struct ibv_ece){0}));
    SHOW(rdma_set_local_ece(client, &(struct ibv_ece){.vendor_id = 0x1234, .options = 5}));
    SHOW(rdma_connect(client, &(struct rdma_conn_param){(char[57]){0}, .private_data_len = 57}));
    rdma_destroy_ep(client);
    client = new_client(clients, listener);
    OK(rdma_set_local_ece(client, &(struct ibv_ece){.vendor_id = 0x1234, .options = 5}));
    SHOW(rdma_connect(client, &param));
    struct rdma_cm_id *server = show_next(servers);
    show_transitions(server);
    SHOW(rdma_set_local_ece(server, &(struct ibv_ece){.vendor_id = 0x4321, .options = 4}));
    param.qp_num++;
    SHOW(rdma_accept(server, &param));
    show_next(clients);
    show_transitions(client);
    SHOW(rdma_notify(server, IBV_EVENT_COMM_EST));
    show_next(servers);
    SHOW(rdma_establish(client));
    OK(rdma_destroy_id(client));
    show_next(servers);
    OK(rdma_destroy_id(server));
}

static void datagrams(void) {
    struct rdma_cm_id *service = new_listener(servers, RDMA_PS_UDP), *client = with_qp(new_client(clients, service));
    struct rdma_conn_param param = saying("where", 0, 0);
    show_qp(client);
    SHOW(rdma_connect(client, &param));
    struct rdma_cm_id *server = with_qp(show_next(servers));
    param = saying("here", 0, 0);
    SHOW(rdma_accept(server, &param));
    show_next(clients);
    rdma_destroy_ep(client);
    rdma_destroy_ep(server);
    OK(rdma_destroy_id(service));

    struct sockaddr_storage storage = parse_address("239.1.2.3");
    struct sockaddr *group = (struct sockaddr *)&storage;
    struct rdma_cm_id *member = new_id(clients, RDMA_PS_UDP);
    SHOW(rdma_join_multicast(member, group, NULL));
    OK(rdma_bind_addr(member, host_address));
    with_qp(member);
    SHOW(rdma_join_multicast(member, NULL, NULL));
    SHOW(rdma_leave_multicast(member, group));
    if (SHOW(rdma_join_multicast(member, group, (void *)0x20)) == 0)
        show_next(clients);
    SHOW(rdma_leave_multicast(member, group));
    for (uint32_t flags = 0; flags < 3; flags++) {
        for (uint32_t mask = 0; mask <= RDMA_CM_JOIN_MC_ATTR_RESERVED; mask++) {
            struct rdma_cm_join_mc_attr_ex attr = {mask, flags, group};
            if (SHOW(rdma_join_multicast_ex(member, &attr, (void *)0x30)))
                continue;
            show_next(clients);
            SHOW(rdma_leave_multicast(member, group));
        }
    }
    rdma_destroy_ep(member);
}

static void *dial(void *info) {
    static struct rdma_cm_id *client;
    struct ibv_qp_init_attr attr = small_qp(0);
    OK(rdma_create_ep(&client, info, NULL, &attr));
    CHECK(attr.qp_type == IBV_QPT_RC && client->event->event == EVENT(ROUTE_RESOLVED));
    struct rdma_conn_param param = saying("synchronous", 1, 1);
    if (rdma_connect(client, &param))
        CHECK(errno == ECONNREFUSED);
    return client;
}

static void endpoints(void) {
    struct rdma_addrinfo *local, *remote;
    struct rdma_cm_id *passive, *server, *client;
    struct ibv_qp_init_attr attr = small_qp(0);
    char port[8];
    OK(rdma_getaddrinfo(host, "0", &(struct rdma_addrinfo){.ai_flags = RAI_PASSIVE}, &local));
    SHOW(rdma_create_ep(&passive, local, NULL, &attr));
    SHOW(rdma_listen(passive, 0));
    SHOW(rdma_migrate_id(passive, NULL));
    show_id(passive);
    sprintf(port, "%d", ntohs(rdma_get_src_port(passive)));
    OK(rdma_getaddrinfo(host, port, NULL, &remote));
    remote->ai_connect = strdup("header ");
    remote->ai_connect_len = strlen(remote->ai_connect);

    for (int accepts = 0; accepts < 2; accepts++) {
        pthread_t dialler;
        OK(pthread_create(&dialler, NULL, dial, remote));
        SHOW(rdma_get_request(passive, &server));
        show_event(server->event);
        SHOW(server->channel != passive->channel);
        SHOW(accepts ? rdma_accept(server, NULL) : rdma_reject(server, "no", 2));
        OK(pthread_join(dialler, (void **)&client));
        show_event(client->event);
        show_event(server->event);
        if (accepts) {
            send_a_message(client, server);
            SHOW(rdma_migrate_id(client, clients));
            SHOW(rdma_disconnect(client));
            if (!is_iwarp(server) && SHOW(rdma_disconnect(server)) == 0)
                show_event(server->event);
            show_next(clients);
            SHOW(rdma_migrate_id(client, NULL));
        }
        rdma_destroy_ep(client);
        rdma_destroy_ep(server);
    }
    rdma_destroy_ep(passive);
    rdma_freeaddrinfo(local);
    rdma_freeaddrinfo(remote);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    use_host(argv[1]);
    servers = new_channel(), clients = new_channel();
    listener = new_listener(servers, RDMA_PS_TCP);
    listener->context = (void *)0x40;

    names_and_devices();
    address_lookups();
    binding_and_options();
    queues();
    struct rdma_conn_param request = saying("hello", 4, 2), response = saying("welcome", 1, 3);
    connection(&request, &response);
    connection(NULL, NULL);
    rejections();
    endpoints();
    if (!is_iwarp(listener)) {
        connection_without_queue_pairs();
        datagrams();
    }

    OK(rdma_destroy_id(listener));
    rdma_destroy_event_channel(servers);
    rdma_destroy_event_channel(clients);
    puts("the end");
}
