/* What the C library's test programs share. They use only the system's headers, so each runs on either library. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define EVENT(name) RDMA_CM_EVENT_##name
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TIMEOUT_MS 20000

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: not %s (errno: %m)\n", __FILE__, __LINE__, #condition); \
            fflush(stdout); \
            _exit(1); \
        } \
    } while (0)
#define OK(call) CHECK((call) == 0)
#define FAILS(call, error) CHECK((errno = 0, (call) == -1) && errno == (error))

/* The address of the device under test, as text and with port 0. */
static const char *host;
static struct sockaddr_storage host_storage;
static struct sockaddr *const host_address = (struct sockaddr *)&host_storage;

static inline struct sockaddr_storage parse_address(const char *text) {
    struct sockaddr_storage address = {0};
    struct addrinfo *found;
    OK(getaddrinfo(text, "0", &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found));
    memcpy(&address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return address;
}

static inline void use_host(const char *text) {
    host = text;
    host_storage = parse_address(text);
}

static inline bool is_iwarp(struct rdma_cm_id *id) {
    return id->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
}

static inline struct rdma_event_channel *new_channel(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    return channel;
}

static inline struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id;
    OK(rdma_create_id(channel, &id, NULL, space));
    return id;
}

static inline struct rdma_cm_id *new_bound(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(channel, space);
    OK(rdma_bind_addr(id, host_address));
    return id;
}

static inline struct rdma_cm_id *new_listener(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id = new_bound(channel, space);
    OK(rdma_listen(id, 0));
    return id;
}

static inline bool is_readable(struct rdma_event_channel *channel, int timeout_ms) {
    return poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

static inline void set_nonblocking(struct rdma_event_channel *channel) {
    OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
}

/* The next event, other than the end of a time-wait, which comes whenever it likes. */
static inline struct rdma_cm_event *next_event(struct rdma_event_channel *channel) {
    for (;;) {
        struct rdma_cm_event *event;
        OK(rdma_get_cm_event(channel, &event));
        if (event->event != EVENT(TIMEWAIT_EXIT))
            return event;
        OK(rdma_ack_cm_event(event));
    }
}

static inline struct rdma_cm_event *hold(struct rdma_event_channel *channel, enum rdma_cm_event_type kind) {
    struct rdma_cm_event *event = next_event(channel);
    if (event->event != kind)
        fprintf(stderr, "%s (%d) came instead of %s\n", rdma_event_str(event->event), event->status,
                rdma_event_str(kind));
    CHECK(event->event == kind);
    return event;
}

/* Acknowledges the next event, which must be of this kind, and returns its id. */
static inline struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type kind) {
    struct rdma_cm_event *event = hold(channel, kind);
    struct rdma_cm_id *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

/* An id whose ADDR_RESOLVED is on its way. */
static inline struct rdma_cm_id *new_resolving(struct rdma_event_channel *channel) {
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, host_address, TIMEOUT_MS));
    return id;
}

/* An id that has a route to the listener. */
static inline struct rdma_cm_id *new_client(struct rdma_event_channel *channel, struct rdma_cm_id *listener) {
    struct rdma_cm_id *id = new_id(channel, listener->ps);
    OK(rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), TIMEOUT_MS));
    if (channel)
        expect(channel, EVENT(ADDR_RESOLVED));
    OK(rdma_resolve_route(id, TIMEOUT_MS));
    if (channel)
        expect(channel, EVENT(ROUTE_RESOLVED));
    return id;
}

static inline struct ibv_qp_init_attr small_qp(enum ibv_qp_type type) {
    return (struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 0}, .qp_type = type, .sq_sig_all = 1};
}

static inline struct rdma_cm_id *with_qp(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr attr = small_qp(id->qp_type);
    OK(rdma_create_qp(id, NULL, &attr));
    return id;
}

/* Both ends of a connection. */
struct pair {
    struct rdma_cm_id *client, *server;
};

static inline struct pair connect_pair(struct rdma_event_channel *channel, struct rdma_cm_id *listener) {
    struct pair pair = {.client = with_qp(new_client(channel, listener))};
    OK(rdma_connect(pair.client, NULL));
    pair.server = with_qp(expect(listener->channel, EVENT(CONNECT_REQUEST)));
    OK(rdma_accept(pair.server, NULL));
    expect(channel, EVENT(ESTABLISHED));
    expect(listener->channel, EVENT(ESTABLISHED));
    return pair;
}

static inline void send_a_message(struct rdma_cm_id *from, struct rdma_cm_id *to) {
    char sent[] = "a message", received[sizeof sent] = "";
    struct ibv_mr *source = rdma_reg_msgs(from, sent, sizeof sent);
    struct ibv_mr *sink = rdma_reg_msgs(to, received, sizeof received);
    struct ibv_wc wc = {0};
    CHECK(source && sink);
    OK(rdma_post_recv(to, NULL, received, sizeof received, sink));
    OK(rdma_post_send(from, NULL, sent, sizeof sent, source, 0));
    CHECK(rdma_get_send_comp(from, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    CHECK(rdma_get_recv_comp(to, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    OK(strcmp(sent, received));
    OK(rdma_dereg_mr(source));
    OK(rdma_dereg_mr(sink));
}

static inline void disconnect_pair(struct pair pair) {
    OK(rdma_disconnect(pair.client));
    expect(pair.server->channel, EVENT(DISCONNECTED));
    /* On iWARP there is nothing left to answer. */
    rdma_disconnect(pair.server);
    expect(pair.client->channel, EVENT(DISCONNECTED));
    rdma_destroy_ep(pair.client);
    rdma_destroy_ep(pair.server);
}

/* Shows that the library works, from new channels to the last destroy. */
static inline void use_the_library(int connections) {
    struct rdma_event_channel *servers = new_channel(), *clients = new_channel();
    struct rdma_cm_id *listener = new_listener(servers, RDMA_PS_TCP);
    while (connections--) {
        struct pair pair = connect_pair(clients, listener);
        send_a_message(pair.client, pair.server);
        disconnect_pair(pair);
    }
    OK(rdma_destroy_id(listener));
    rdma_destroy_event_channel(servers);
    rdma_destroy_event_channel(clients);
}

static inline int open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}
