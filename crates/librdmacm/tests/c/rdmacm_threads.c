/* What one thread may do while another fetches or holds an event. */
#include "rdmacm_trial.h"

#define ROUNDS 40

static int destroy(struct task *task) {
    return rdma_destroy_id(task->argument);
}

static struct rdma_event_channel *target;

static int migrate(struct task *task) {
    return rdma_migrate_id(task->argument, target);
}

static void waits_for_the_ack(int (*call)(struct task *), bool until_told) {
    struct task task;
    struct rdma_event_channel *channel = new_channel();
    target = new_channel();
    struct rdma_cm_id *id = new_resolving(channel);
    struct rdma_cm_event *event = hold(channel, EVENT(ADDR_RESOLVED));
    start(&task, call, id);
    wait_until_in(&task, "futex");
    if (until_told)
        printf("thread %d holds the event\n", gettid()), getchar();
    usleep(100000);
    CHECK(!task.is_done && event->id->verbs);
    OK(rdma_ack_cm_event(event));
    OK(finish(&task));
}

static void destroy_waits_for_the_ack(void) {
    waits_for_the_ack(destroy, false);
}

static void migrate_waits_for_the_ack(void) {
    waits_for_the_ack(migrate, false);
}

static void long_wait(void) {
    waits_for_the_ack(destroy, true);
}

static atomic_int seen[EVENT(TIMEWAIT_EXIT) + 1];

/* Counts events until it is cancelled. */
static int count_events(struct task *task) {
    for (;;) {
        OK(fetch(task));
        /* The context is freed as soon as the id is destroyed. */
        CHECK(!task->event->id->context || *(int *)task->event->id->context == 1);
        atomic_int *count = &seen[task->event->event];
        OK(rdma_ack_cm_event(task->event));
        ++*count;
    }
    return 0;
}

static void stop(struct task *task) {
    void *result;
    OK(pthread_cancel(task->thread) || pthread_join(task->thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

/* Moves the moment of a race a little in each round. */
static void dawdle(int round) {
    for (volatile int spin = 0; spin < round % 20 * 3000; spin++)
        ;
}

static void destroy_id_during_a_fetch(void) {
    struct task reader;
    struct rdma_event_channel *channel = new_channel();
    start(&reader, count_events, channel);
    for (int round = 0; round < 25 * ROUNDS; round++) {
        struct rdma_cm_id *id;
        int *context = malloc(sizeof *context);
        *context = 1;
        OK(rdma_create_id(channel, &id, context, RDMA_PS_TCP));
        OK(rdma_resolve_addr(id, NULL, host_address, TIMEOUT_MS));
        dawdle(round);
        OK(rdma_destroy_id(id));
        *(volatile int *)context = 0;
        free(context);
    }
    stop(&reader);
    printf("%d resolved, %d errors\n", seen[EVENT(ADDR_RESOLVED)], seen[EVENT(ADDR_ERROR)]);
    CHECK(seen[EVENT(ADDR_ERROR)] == 0);
}

static void migrate_during_a_fetch(void) {
    struct task readers[2];
    struct rdma_event_channel *channels[] = {new_channel(), new_channel()};
    for (int at = 0; at < 2; at++)
        start(&readers[at], count_events, channels[at]);
    for (int round = 0; round < 5 * ROUNDS; round++) {
        struct rdma_cm_id *id = new_resolving(channels[0]);
        dawdle(round);
        OK(rdma_migrate_id(id, channels[1]));
        while (seen[EVENT(ADDR_RESOLVED)] + seen[EVENT(ADDR_ERROR)] <= round)
            usleep(100);
        CHECK(seen[EVENT(ADDR_ERROR)] == 0);
        OK(rdma_destroy_id(id));
    }
}

static void destroy_qp_during_a_fetch(void) {
    struct task reader;
    struct rdma_event_channel *setup = new_channel(), *channel = new_channel();
    struct rdma_cm_id *listener = new_listener(new_channel(), RDMA_PS_TCP);
    start(&reader, count_events, channel);
    for (int round = 0; round < ROUNDS; round++) {
        struct rdma_cm_id *client = with_qp(new_client(setup, listener));
        OK(rdma_migrate_id(client, channel));
        OK(rdma_connect(client, NULL));
        struct rdma_cm_id *server = with_qp(expect(listener->channel, EVENT(CONNECT_REQUEST)));
        OK(rdma_accept(server, NULL));
        dawdle(round);
        rdma_destroy_qp(client);
        while (seen[EVENT(ESTABLISHED)] + seen[EVENT(CONNECT_RESPONSE)] + seen[EVENT(CONNECT_ERROR)] <= round)
            usleep(100);
        CHECK(seen[EVENT(CONNECT_ERROR)] == 0);
        OK(rdma_destroy_id(client));
        rdma_destroy_ep(server);
    }
}

static void destroy_channel_under_readers(void) {
    struct task readers[3];
    new_channel();
    int descriptors = open_descriptors();
    struct rdma_event_channel *channel = new_channel();
    for (size_t at = 0; at < COUNT(readers); at++)
        start_blocked_fetch(&readers[at], channel);
    rdma_destroy_event_channel(channel);
    for (size_t at = 0; at < COUNT(readers); at++)
        FAILS(finish(&readers[at]), EBADF);
    CHECK(open_descriptors() == descriptors);
}

static int get_request(struct task *task) {
    struct rdma_cm_id *id;
    return rdma_get_request(task->argument, &id);
}

static void destroy_listener_under_a_reader(void) {
    struct task reader;
    start(&reader, get_request, new_listener(NULL, RDMA_PS_TCP));
    wait_until_in(&reader, "ucma_get_event");
    OK(rdma_destroy_id(reader.argument));
    FAILS(finish(&reader), EBADF);
}

static void migrate_events_to(struct rdma_event_channel *channel) {
    struct rdma_cm_id *id = new_resolving(new_channel());
    CHECK(is_readable(id->channel, TIMEOUT_MS));
    OK(rdma_migrate_id(id, channel));
}

static void migrate_events_to_a_reader(void) {
    struct task reader;
    start_blocked_fetch(&reader, new_channel());
    migrate_events_to(reader.argument);
    OK(finish(&reader));
    CHECK(reader.event->event == EVENT(ADDR_RESOLVED) && !is_readable(reader.argument, 0));
}

static int poll_forever(struct task *task) {
    return !is_readable(task->argument, -1);
}

static void migrate_events_to_a_poller(void) {
    struct task poller;
    start(&poller, poll_forever, new_channel());
    wait_until_in(&poller, "poll");
    migrate_events_to(poller.argument);
    OK(finish(&poller));
    expect(poller.argument, EVENT(ADDR_RESOLVED));
    CHECK(!is_readable(poller.argument, 0));
}

static atomic_int cleanups;

static void count_cleanup(void *unused __attribute__((unused))) {
    cleanups++;
}

static int fetch_with_cleanup(struct task *task) {
    pthread_cleanup_push(count_cleanup, NULL);
    fetch(task);
    pthread_cleanup_pop(false);
    return 0;
}

static void cancel_a_fetch(void) {
    struct task reader;
    use_the_library(1);
    int descriptors = open_descriptors();
    struct rdma_event_channel *channel = new_channel();
    start(&reader, fetch_with_cleanup, channel);
    wait_until_in(&reader, "ucma_get_event");
    stop(&reader);
    CHECK(cleanups == 1);
    struct rdma_cm_id *id = new_resolving(channel);
    expect(channel, EVENT(ADDR_RESOLVED));
    OK(rdma_destroy_id(id));
    rdma_destroy_event_channel(channel);

    start(&reader, get_request, new_listener(NULL, RDMA_PS_TCP));
    wait_until_in(&reader, "ucma_get_event");
    stop(&reader);
    OK(rdma_destroy_id(reader.argument));
    CHECK(open_descriptors() == descriptors);
}

/* The cancellation is already pending when the command begins. */
static int fetch_when_cancelled(struct task *task) {
    OK(pthread_cancel(pthread_self()));
    rdma_resolve_route(task->argument, TIMEOUT_MS);
    rdma_get_cm_event(((struct rdma_cm_id *)task->argument)->channel, &task->event);
    return 0;
}

static void cancel_a_command(void) {
    struct task task;
    struct rdma_cm_id *id = new_resolving(new_channel());
    expect(id->channel, EVENT(ADDR_RESOLVED));
    start(&task, fetch_when_cancelled, id);
    finish(&task);
    CHECK(!task.is_done);
    OK(rdma_destroy_id(id));
}

static atomic_int signals;

static void count_signal(int number __attribute__((unused))) {
    signals++;
}

static void signal_a_fetch(void) {
    struct task reader;
    struct rdma_event_channel *channel = new_channel();
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal}, NULL));
    start_blocked_fetch(&reader, channel);
    OK(pthread_kill(reader.thread, SIGUSR1));
    FAILS(finish(&reader), EINTR);

    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal, .sa_flags = SA_RESTART}, NULL));
    start_blocked_fetch(&reader, channel);
    OK(pthread_kill(reader.thread, SIGUSR1));
    while (signals < 2)
        usleep(1000);
    wait_until_in(&reader, "ucma_get_event");
    new_resolving(channel);
    OK(finish(&reader));
}

int main(int argc, char **argv) {
    const struct trial trials[] = {
        TRIAL(destroy_waits_for_the_ack), TRIAL(migrate_waits_for_the_ack), TRIAL(long_wait),
        TRIAL(destroy_id_during_a_fetch), TRIAL(migrate_during_a_fetch), TRIAL(destroy_qp_during_a_fetch),
        TRIAL(destroy_channel_under_readers), TRIAL(destroy_listener_under_a_reader), TRIAL(migrate_events_to_a_reader),
        TRIAL(migrate_events_to_a_poller), TRIAL(cancel_a_fetch), TRIAL(cancel_a_command), TRIAL(signal_a_fetch),
    };
    return run_trial(trials, COUNT(trials), argc, argv);
}
