/* Calls that break the rules of the manual, on one thread. */
#include "rdmacm_trial.h"

static void route_before_address(void) {
    FAILS(rdma_resolve_route(new_id(new_channel(), RDMA_PS_TCP), TIMEOUT_MS), EINVAL);
}

static void calls_without_a_device(void) {
    struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    FAILS(rdma_connect(id, &(struct rdma_conn_param){.initiator_depth = 1}), EINVAL);
    FAILS(rdma_accept(id, &(struct rdma_conn_param){0}), EINVAL);
    FAILS(rdma_create_qp(id, NULL, &attr), EINVAL);
    FAILS(rdma_create_srq(id, NULL, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}}), EINVAL);
    OK(rdma_bind_addr(id, host_address));
}

static void accept_with_nothing(void) {
    struct rdma_event_channel *clients = new_channel();
    struct rdma_cm_id *listener = new_listener(new_channel(), RDMA_PS_TCP);
    OK(rdma_connect(with_qp(new_client(clients, listener)), NULL));
    struct rdma_cm_id *server = expect(listener->channel, EVENT(CONNECT_REQUEST));
    FAILS(rdma_accept(server, NULL), EINVAL);
    OK(rdma_accept(with_qp(server), NULL));
    expect(clients, EVENT(ESTABLISHED));
}

static void handshake_calls_on_a_connection(void) {
    struct pair pair = connect_pair(new_channel(), new_listener(new_channel(), RDMA_PS_TCP));
    FAILS(rdma_accept(pair.server, NULL), EINVAL);
    FAILS(rdma_accept(pair.client, NULL), EINVAL);
    FAILS(rdma_connect(pair.client, NULL), EINVAL);
    send_a_message(pair.client, pair.server);
}

static void synchronous_disconnect_twice(void) {
    struct pair pair = connect_pair(new_channel(), new_listener(new_channel(), RDMA_PS_TCP));
    OK(rdma_migrate_id(pair.server, NULL));
    OK(rdma_disconnect(pair.client));
    for (int attempt = 0; attempt < 3; attempt++)
        CHECK(rdma_disconnect(pair.server) == 0 || is_iwarp(pair.server));
    expect(pair.client->channel, EVENT(DISCONNECTED));
}

static void request_without_listening(void) {
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP), *request;
    FAILS(rdma_get_request(id, &request), EINVAL);
}

static void null_arguments(void) {
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_id *id = new_listener(channel, RDMA_PS_TCP), *out;
    struct rdma_cm_event *event;
    struct rdma_addrinfo *info;
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    int mask;
#define INVALID(call) FAILS(call, EINVAL)
    INVALID(rdma_create_id(channel, NULL, NULL, RDMA_PS_TCP));
    INVALID(rdma_destroy_id(NULL));
    INVALID(rdma_bind_addr(NULL, host_address));
    INVALID(rdma_resolve_addr(NULL, NULL, host_address, 1));
    INVALID(rdma_resolve_route(NULL, 1));
    INVALID(rdma_listen(NULL, 0));
    INVALID(rdma_connect(NULL, NULL));
    INVALID(rdma_accept(NULL, NULL));
    INVALID(rdma_reject(NULL, NULL, 0));
    INVALID(rdma_reject_ece(NULL, NULL, 0));
    INVALID(rdma_establish(NULL));
    INVALID(rdma_notify(NULL, IBV_EVENT_COMM_EST));
    INVALID(rdma_disconnect(NULL));
    INVALID(rdma_migrate_id(NULL, channel));
    INVALID(rdma_set_option(NULL, 0, 0, &mask, 1));
    INVALID(rdma_get_cm_event(NULL, &event));
    INVALID(rdma_get_request(NULL, &out));
    INVALID(rdma_get_request(new_listener(NULL, RDMA_PS_TCP), NULL));
    INVALID(rdma_create_qp(NULL, NULL, &attr));
    INVALID(rdma_create_qp(id, NULL, NULL));
    INVALID(rdma_create_qp_ex(id, NULL));
    INVALID(rdma_create_srq(id, NULL, NULL));
    INVALID(rdma_create_srq_ex(id, NULL));
    INVALID(rdma_init_qp_attr(id, NULL, &mask));
    INVALID(rdma_init_qp_attr(id, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, NULL));
    INVALID(rdma_set_local_ece(id, NULL));
    INVALID(rdma_get_remote_ece(id, NULL));
    INVALID(rdma_join_multicast(NULL, host_address, NULL));
    INVALID(rdma_join_multicast_ex(id, NULL, NULL));
    INVALID(rdma_leave_multicast(NULL, host_address));
    INVALID(rdma_getaddrinfo(host, NULL, NULL, NULL));
    OK(rdma_getaddrinfo(host, NULL, NULL, &info));
    INVALID(rdma_create_ep(NULL, info, NULL, NULL));
    INVALID(rdma_create_ep(&out, NULL, NULL, NULL));
    INVALID(rdma_create_ep(&out, &(struct rdma_addrinfo){.ai_port_space = RDMA_PS_TCP}, NULL, NULL));
    CHECK(rdma_get_src_port(NULL) == 0 && rdma_get_dst_port(NULL) == 0);
    rdma_destroy_qp(NULL);
    rdma_destroy_srq(NULL);
    rdma_destroy_ep(NULL);
    rdma_destroy_event_channel(NULL);
    rdma_free_devices(NULL);
}

static void destroy_absent_queues(void) {
    struct rdma_cm_id *id = new_bound(new_channel(), RDMA_PS_TCP);
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    rdma_destroy_qp(with_qp(id));
    rdma_destroy_qp(id);
    CHECK(!id->qp && !id->send_cq && !id->recv_cq_channel);
    OK(rdma_destroy_id(id));
}

static void id_outlives_its_channel(void) {
    struct rdma_cm_id *other = new_listener(new_channel(), RDMA_PS_TCP);
    int descriptors = open_descriptors();
    struct rdma_cm_id *orphan = new_listener(new_channel(), RDMA_PS_TCP), *heir = new_id(other->channel, RDMA_PS_TCP);
    rdma_destroy_event_channel(orphan->channel);
    CHECK(open_descriptors() == descriptors);
    OK(rdma_bind_addr(heir, rdma_get_local_addr(orphan)));
    /* This one takes the number of the closed descriptor. */
    struct rdma_cm_id *newcomer = new_id(new_channel(), RDMA_PS_TCP);
    FAILS(rdma_listen(orphan, 0), EBADF);
    FAILS(rdma_migrate_id(orphan, other->channel), EBADF);
    OK(rdma_destroy_id(orphan));
    OK(rdma_bind_addr(newcomer, host_address));
}

static void synchronous_leave(void) {
    struct sockaddr_storage group = parse_address("239.1.2.3");
    struct rdma_cm_id *id = new_bound(NULL, RDMA_PS_UDP);
    OK(rdma_join_multicast(with_qp(id), (struct sockaddr *)&group, NULL));
    OK(rdma_leave_multicast(id, (struct sockaddr *)&group));
    rdma_destroy_ep(id);
}

static void destroy_attached_qp(void) {
    struct sockaddr_storage group = parse_address("239.1.2.3");
    struct rdma_cm_id *id = new_bound(new_channel(), RDMA_PS_UDP);
    int descriptors = open_descriptors();
    OK(rdma_join_multicast(with_qp(id), (struct sockaddr *)&group, NULL));
    expect(id->channel, EVENT(MULTICAST_JOIN));
    rdma_destroy_qp(id);
    CHECK(open_descriptors() == descriptors);
}

static struct rlimit usual_limit;

/* Lets the process open that many more descriptors, if its lowest free ones are consecutive. */
static void leave_descriptors(int count) {
    int lowest = dup(2);
    OK(close(lowest) || getrlimit(RLIMIT_NOFILE, &usual_limit));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){lowest + count, usual_limit.rlim_max}));
}

static void restore_descriptors(void) {
    OK(setrlimit(RLIMIT_NOFILE, &usual_limit));
}

static void no_descriptors_for_an_id(void) {
    struct rdma_cm_id *id;
    leave_descriptors(0);
    CHECK(!rdma_create_event_channel() && errno == EMFILE);
    FAILS(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP), EMFILE);
    CHECK(!rdma_get_devices(NULL) && errno == EMFILE);
    restore_descriptors();

    struct rdma_event_channel *channel = new_channel();
    for (int left = 0; left < 2; left++) {
        leave_descriptors(left);
        FAILS(rdma_bind_addr(new_id(channel, RDMA_PS_TCP), host_address), EMFILE);
        new_resolving(channel);
        CHECK(hold(channel, EVENT(ADDR_ERROR))->status == -EMFILE);
        restore_descriptors();
    }
    id = new_bound(channel, RDMA_PS_TCP);
    struct ibv_qp_init_attr attr = small_qp(IBV_QPT_RC);
    leave_descriptors(1);
    FAILS(rdma_create_qp(id, NULL, &attr), EMFILE);
    restore_descriptors();
    OK(rdma_create_qp(id, NULL, &attr));
    use_the_library(1);
}

static void no_descriptors_for_a_request(void) {
    struct rdma_event_channel *clients = new_channel();
    struct rdma_cm_id *listener = new_listener(NULL, RDMA_PS_TCP), *server;
    OK(rdma_connect(with_qp(new_client(clients, listener)), NULL));
    leave_descriptors(0);
    FAILS(rdma_get_request(listener, &server), EMFILE);
    restore_descriptors();
    expect(clients, EVENT(REJECTED));
    OK(rdma_connect(with_qp(new_client(clients, listener)), NULL));
    OK(rdma_get_request(listener, &server));
}

static void destroy_listener_before_its_request(void) {
    struct rdma_cm_id *listener = new_listener(NULL, RDMA_PS_TCP), *server;
    struct rdma_event_channel *clients = new_channel();
    OK(rdma_connect(with_qp(new_client(clients, listener)), NULL));
    OK(rdma_get_request(listener, &server));
    OK(rdma_destroy_id(listener));
    OK(rdma_reject(server, NULL, 0));
    expect(clients, EVENT(REJECTED));
}

/* Not misuse, but a stricter library would deadlock. UCX and libfabric do it. */
static void destroy_request_before_its_ack(void) {
    struct rdma_cm_id *listener = new_listener(new_channel(), RDMA_PS_TCP);
    struct rdma_event_channel *clients = new_channel();
    OK(rdma_connect(with_qp(new_client(clients, listener)), NULL));
    struct rdma_cm_event *request = hold(listener->channel, EVENT(CONNECT_REQUEST));
    OK(rdma_destroy_id(request->id));
    OK(rdma_ack_cm_event(request));
    expect(clients, EVENT(REJECTED));
}

static void migrate_listener_with_a_request(void) {
    struct rdma_event_channel *old = new_channel(), *new = new_channel(), *clients = new_channel();
    struct rdma_cm_id *listener = new_listener(old, RDMA_PS_TCP);
    OK(rdma_connect(with_qp(new_client(clients, listener)), NULL));
    CHECK(is_readable(old, TIMEOUT_MS));
    OK(rdma_migrate_id(listener, new));
    OK(rdma_accept(with_qp(expect(new, EVENT(CONNECT_REQUEST))), NULL));
    rdma_destroy_event_channel(old);
    expect(clients, EVENT(ESTABLISHED));
    expect(new, EVENT(ESTABLISHED));
}

static void nowait(void) {
    OK(setenv("UCMA_DESTROY", "nowait", true));
    struct rdma_event_channel *channel = new_channel(), *other = new_channel(), *clients = new_channel();
    struct rdma_cm_id *listener = new_listener(channel, RDMA_PS_TCP), *client = with_qp(new_client(clients, listener));
    listener->context = &listener;
    OK(rdma_connect(client, &(struct rdma_conn_param){"hello", .private_data_len = 6}));
    struct rdma_cm_event *request = hold(channel, EVENT(CONNECT_REQUEST));
    OK(rdma_migrate_id(listener, other));
    OK(rdma_destroy_id(listener));
    OK(rdma_destroy_id(request->id));
    rdma_destroy_event_channel(channel);
    rdma_destroy_event_channel(other);
    expect(clients, EVENT(REJECTED));
    rdma_destroy_ep(client);
    rdma_destroy_event_channel(clients);

    CHECK(request->listen_id->context == &listener && request->id->verbs->device);
    OK(strcmp(request->param.conn.private_data, "hello"));
    FAILS(rdma_listen(request->listen_id, 0), EBADF);
    FAILS(rdma_destroy_id(request->id), EINVAL);
    OK(rdma_ack_cm_event(request));
}

static void many_ids(void) {
    static struct rdma_cm_id *ids[66000];
    struct rdma_event_channel *channel = new_channel();
    for (size_t at = 0; at < COUNT(ids); at++)
        ids[at] = new_id(channel, RDMA_PS_TCP);
    use_the_library(1);
    for (size_t at = 0; at < COUNT(ids); at++)
        OK(rdma_destroy_id(ids[at]));
}

static void a_thousand_connections(void) {
    use_the_library(1000);
}

int main(int argc, char **argv) {
    const struct trial trials[] = {
        TRIAL(route_before_address), TRIAL(calls_without_a_device), TRIAL(accept_with_nothing),
        TRIAL(handshake_calls_on_a_connection), TRIAL(synchronous_disconnect_twice), TRIAL(request_without_listening),
        TRIAL(null_arguments), TRIAL(destroy_absent_queues), TRIAL(id_outlives_its_channel), TRIAL(synchronous_leave),
        TRIAL(destroy_attached_qp), TRIAL(no_descriptors_for_an_id), TRIAL(no_descriptors_for_a_request),
        TRIAL(destroy_listener_before_its_request), TRIAL(destroy_request_before_its_ack),
        TRIAL(migrate_listener_with_a_request), TRIAL(nowait), TRIAL(many_ids), TRIAL(a_thousand_connections),
    };
    return run_trial(trials, COUNT(trials), argc, argv);
}
