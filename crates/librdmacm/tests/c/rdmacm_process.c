/* Forks, devices that go away, and the functions that the system's header may be too old for. */
#include "rdmacm_trial.h"

static void in_a_child(void (*work)(void *), void *argument) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        work(argument);
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void start_afresh(void *unused __attribute__((unused))) {
    use_the_library(1);
}

static void open_a_device(void *unused __attribute__((unused))) {
    rdma_destroy_ep(with_qp(new_bound(NULL, RDMA_PS_TCP)));
}

static int keep_the_library_busy(struct task *task) {
    while (!*(atomic_bool *)task->argument) {
        rdma_free_devices(rdma_get_devices(NULL));
        OK(rdma_destroy_id(new_listener(NULL, RDMA_PS_TCP)));
    }
    return 0;
}

static void fork_with_threads(void) {
    struct task busy;
    atomic_bool should_stop = false;
    use_the_library(1);
    start(&busy, keep_the_library_busy, &should_stop);
    for (int round = 0; round < 10; round++)
        in_a_child(round ? open_a_device : start_afresh, NULL);
    should_stop = true;
    OK(finish(&busy));
}

static struct ibv_context **inherited_devices;
static struct rdma_cm_event *inherited_event;
static struct rdma_cm_id *inherited_endpoint;

static void clean_up(void *argument) {
    struct pair *pair = argument;
    struct rdma_event_channel *channel = pair->client->channel;
    FAILS(rdma_disconnect(pair->client), EACCES);
    rdma_destroy_qp(pair->client);
    OK(rdma_destroy_id(pair->client));
    rdma_destroy_ep(pair->server);
    OK(rdma_ack_cm_event(inherited_event));
    rdma_free_devices(inherited_devices);
    int descriptors = open_descriptors();
    rdma_destroy_event_channel(channel);
    rdma_destroy_ep(inherited_endpoint);
    CHECK(open_descriptors() == descriptors - 2);
    use_the_library(1);
}

static void clean_up_after_fork(void) {
    struct rdma_cm_id *listener = new_listener(new_channel(), RDMA_PS_TCP);
    struct pair pair = connect_pair(new_channel(), listener);
    inherited_devices = rdma_get_devices(NULL);
    inherited_event = hold(new_resolving(pair.client->channel)->channel, EVENT(ADDR_RESOLVED));
    inherited_endpoint = new_listener(NULL, RDMA_PS_TCP);
    in_a_child(clean_up, &pair);
    send_a_message(pair.client, pair.server);
    disconnect_pair(pair);
}

/* The test removes the device, or brings it back, while this waits for its line. */
static void await_the_test(const char *message) {
    puts(message);
    CHECK(getchar() == '\n');
}

static void device_removal(void) {
    struct rdma_event_channel *channel = new_channel();
    int descriptors = open_descriptors();
    struct rdma_cm_id *id = with_qp(new_bound(channel, RDMA_PS_TCP));
    struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
    puts("bound");
    CHECK(expect(channel, EVENT(DEVICE_REMOVAL)) == id);
    CHECK(rdma_listen(id, 0) == -1);
    rdma_destroy_ep(id);
    /* Too late, but common. */
    ibv_dealloc_pd(pd);
    await_the_test("released");
    CHECK(open_descriptors() == descriptors);
    rdma_destroy_ep(with_qp(new_bound(channel, RDMA_PS_TCP)));
}

static void chroot_is_no_removal(void) {
    struct rdma_cm_id *id = new_bound(new_channel(), RDMA_PS_TCP);
    struct ibv_context *device = id->verbs;
    OK(chroot("/proc/self/fdinfo"));
    OK(rdma_destroy_id(id));
    CHECK(ibv_alloc_pd(device));
}

enum { ADDRINFO_RESOLVED = 16, ADDRINFO_ERROR, USER, FLAG_SA = 0x10, FLAG_DNS = 0x20 };

static void *recent(const char *name) {
    void *function = dlvsym(RTLD_DEFAULT, name, "RDMACM_1.4");
    CHECK(function);
    return function;
}

static void user_events(void) {
    int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) = recent("rdma_write_cm_event");
    struct task reader;
    struct rdma_event_channel *channel = new_channel(), *other = new_channel();
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    FAILS(write_event(id, EVENT(ESTABLISHED), 0, 0), EINVAL);
    FAILS(write_event(NULL, USER, 0, 0), EINVAL);
    start_blocked_fetch(&reader, channel);
    OK(write_event(id, USER, 0, 0));
    OK(finish(&reader) || rdma_ack_cm_event(reader.event));

    for (int at = 1; at <= 3; at++)
        OK(write_event(id, USER, -at, UINT64_MAX - at));
    CHECK(is_readable(channel, 0));
    OK(rdma_migrate_id(id, other));
    CHECK(!is_readable(channel, 0));
    for (int at = 1; at <= 2; at++) {
        struct rdma_cm_event *event = hold(other, (int)USER);
        uint64_t argument;
        memcpy(&argument, &event->param, sizeof argument);
        CHECK(event->id == id && event->status == -at && argument == UINT64_MAX - at);
        OK(rdma_ack_cm_event(event));
    }
    OK(rdma_destroy_id(id));
    CHECK(!is_readable(other, 0));
}

static void address_events(void) {
    int (*resolve)(struct rdma_cm_id *, const char *, const char *, const struct rdma_addrinfo *) =
        recent("rdma_resolve_addrinfo");
    int (*query)(struct rdma_cm_id *, struct rdma_addrinfo **) = recent("rdma_query_addrinfo");
    struct rdma_event_channel *channel = new_channel();
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    struct rdma_addrinfo *info;
    FAILS(query(id, &info), ENOENT);
    FAILS(resolve(id, NULL, NULL, NULL), EINVAL);
    FAILS(resolve(id, NULL, "1", &(struct rdma_addrinfo){.ai_flags = FLAG_SA | FLAG_DNS}), EOPNOTSUPP);
    FAILS(resolve(id, host, "1", &(struct rdma_addrinfo){.ai_flags = FLAG_SA}), EOPNOTSUPP);
    CHECK(resolve(id, NULL, "1", &(struct rdma_addrinfo){.ai_flags = FLAG_SA}) == -1);
    FAILS(rdma_getaddrinfo(NULL, "1", &(struct rdma_addrinfo){.ai_flags = FLAG_SA}, &info), ENOENT);

    OK(resolve(id, "no address", "7", &(struct rdma_addrinfo){.ai_flags = RAI_NUMERICHOST}));
    CHECK(expect(channel, (int)ADDRINFO_ERROR) == id);
    OK(resolve(id, host, "7", &(struct rdma_addrinfo){.ai_flags = FLAG_DNS}));
    FAILS(resolve(id, host, "7", NULL), EBUSY);
    CHECK(expect(channel, (int)ADDRINFO_RESOLVED) == id);
    OK(query(id, &info));
    CHECK(((struct sockaddr_in *)info->ai_dst_addr)->sin_port == htons(7));
    rdma_freeaddrinfo(info);
    FAILS(query(id, &info), ENOENT);

    OK(rdma_migrate_id(id, NULL));
    OK(resolve(id, host, "7", NULL));
    CHECK((int)id->event->event == ADDRINFO_RESOLVED);
    OK(rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);
}

int main(int argc, char **argv) {
    const struct trial trials[] = {
        TRIAL(fork_with_threads), TRIAL(clean_up_after_fork), TRIAL(device_removal), TRIAL(chroot_is_no_removal),
        TRIAL(user_events), TRIAL(address_events),
    };
    return run_trial(trials, COUNT(trials), argc, argv);
}
