/* Socket calls that block, with threads, signals, cancellation and forks; and repoll. */
#include "rdmacm_trial.h"
#include "rsocket_common.h"

#include <sys/epoll.h>

/* Older headers and libraries lack these. */
static int (*set_create)(int flags);
static int (*set_control)(int set, int operation, int fd, struct epoll_event *event);
static int (*set_wait)(int set, struct epoll_event *events, int room, int timeout_ms);

/* The preload library of rdma-core 65 takes over these calls, so the library must not make them itself. */
int epoll_create1(int flags) {
    return set_create(flags);
}

int epoll_ctl(int set, int operation, int fd, struct epoll_event *event) {
    return set_control(set, operation, fd, event);
}

int epoll_wait(int set, struct epoll_event *events, int room, int timeout_ms) {
    return set_wait(set, events, room, timeout_ms);
}

static int change(int set, int operation, int fd, uint32_t events) {
    return set_control(set, operation, fd, &(struct epoll_event){events, {.fd = fd}});
}

static int set_of(int fd) {
    int set = set_create(0);
    OK(change(set, EPOLL_CTL_ADD, fd, EPOLLIN));
    return set;
}

/* More than fits between two ends. */
static char large[1 << 20];

static int fd_of(struct task *task) {
    return (int)(intptr_t)task->argument;
}

static int reading(struct task *task) {
    return rread(fd_of(task), &(char){0}, 1);
}

static int writing(struct task *task) {
    return rwrite(fd_of(task), large, sizeof large);
}

static int accepting(struct task *task) {
    return raccept(fd_of(task), NULL, NULL);
}

static int polling(struct task *task) {
    return events_of(fd_of(task), POLLIN, -1);
}

static int selecting(struct task *task) {
    fd_set set;
    FD_ZERO(&set);
    FD_SET(fd_of(task), &set);
    return rselect(fd_of(task) + 1, &set, NULL, NULL, NULL);
}

/* Gives the descriptor that is ready. */
static int waiting_on_set(struct task *task) {
    struct epoll_event event;
    return set_wait(fd_of(task), &event, 1, -1) == 1 ? event.data.fd : -1;
}

static void block(struct task *task, int (*call)(struct task *), int fd) {
    start(task, call, (void *)(intptr_t)fd);
    wait_until_in(task, "poll");
}

static void cancel(struct task *task) {
    void *outcome;
    OK(pthread_cancel(task->thread));
    OK(pthread_join(task->thread, &outcome));
    CHECK(outcome == PTHREAD_CANCELED);
}

static void close_under_blocked_calls(void) {
    struct ends ends = new_ends();
    int listener = listening_socket(), set = set_of(ends.server);
    struct task reader, writer, poller, selector, acceptor, waiter;
    block(&reader, reading, ends.client);
    block(&writer, writing, ends.client);
    block(&poller, polling, ends.client);
    block(&selector, selecting, ends.client);
    block(&acceptor, accepting, listener);
    OK(change(set, EPOLL_CTL_DEL, ends.server, 0));
    block(&waiter, waiting_on_set, set);
    OK(rclose(ends.client) | rclose(listener) | rclose(set));
    FAILS(finish(&reader), EBADF);
    CHECK(finish(&poller) == POLLNVAL);
    FAILS(finish(&selector), EBADF);
    FAILS(finish(&acceptor), EBADF);
    FAILS(finish(&waiter), EBADF);
    int written = finish(&writer);
    CHECK(written > 0 && rrecv(ends.server, large, sizeof large, MSG_WAITALL) == written);
}

static void shutdown_wakes_a_reader(void) {
    struct task reader;
    int fd = new_ends().client;
    block(&reader, reading, fd);
    OK(rshutdown(fd, SHUT_RD));
    OK(finish(&reader));
}

static void poller_follows_a_connect(void) {
    struct task pollers[2];
    int listener = bound_socket(), client = new_socket();
    block(&pollers[0], polling, listener);
    block(&pollers[1], polling, client);
    OK(rlisten(listener, 1));
    OK(dial(client, listener));
    CHECK(finish(&pollers[0]) == POLLIN);
    CHECK(rwrite(raccept(listener, NULL, NULL), "x", 1) == 1);
    CHECK(finish(&pollers[1]) == POLLIN);
}

static void cancel_blocked_calls(void) {
    struct ends ends = new_ends();
    int listener = listening_socket(), set = set_of(ends.client);
    OK(events_of(ends.client, POLLIN, 1));
    int before = open_descriptors();
    struct task task;
    block(&task, reading, ends.client), cancel(&task);
    block(&task, polling, ends.client), cancel(&task);
    block(&task, selecting, ends.client), cancel(&task);
    block(&task, waiting_on_set, set), cancel(&task);
    block(&task, accepting, listener), cancel(&task);
    block(&task, writing, ends.client), cancel(&task);
    CHECK(open_descriptors() <= before);

    /* The cancelled writer has given up its turn. */
    pass_byte(ends.server, ends.client);
    start(&task, writing, (void *)(intptr_t)ends.client);
    CHECK(rrecv(ends.server, malloc(sizeof large), sizeof large, MSG_WAITALL) == sizeof large);
    while (!task.is_done)
        if (rrecv(ends.server, (char[4096]){0}, 4096, MSG_DONTWAIT) < 0)
            usleep(1000);
    CHECK(finish(&task) == sizeof large);
    OK(dial(new_socket(), listener));
    CHECK(raccept(listener, NULL, NULL) >= 0);
}

static atomic_int signals_seen;

static void count_signal(int number __attribute__((unused))) {
    signals_seen++;
}

static void interrupt(struct task *task, int flags) {
    int before = signals_seen;
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal, .sa_flags = flags}, NULL));
    OK(pthread_kill(task->thread, SIGUSR1));
    while (signals_seen == before)
        usleep(1000);
}

static void signal_blocked_calls(void) {
    struct ends ends = new_ends();
    struct task task;
    block(&task, reading, ends.client), interrupt(&task, 0);
    FAILS(finish(&task), EINTR);
    block(&task, accepting, listening_socket()), interrupt(&task, SA_RESETHAND);
    FAILS(finish(&task), EINTR);
    block(&task, polling, ends.client), interrupt(&task, SA_RESTART);
    FAILS(finish(&task), EINTR);
    block(&task, reading, ends.client), interrupt(&task, SA_RESTART);
    wait_until_in(&task, "poll");
    CHECK(rwrite(ends.server, "x", 1) == 1 && finish(&task) == 1);

    pass_byte(ends.client, ends.server);
    block(&task, writing, ends.client), interrupt(&task, 0);
    int written = finish(&task);
    OK(rclose(ends.client));
    CHECK(written > 0 && rrecv(ends.server, large, sizeof large, MSG_WAITALL) == written);
}

static int reading_all(struct task *task) {
    sigset_t mask;
    OK(sigemptyset(&mask) || sigaddset(&mask, SIGUSR2) || pthread_sigmask(SIG_SETMASK, &mask, NULL));
    /* The call must neither let this one in, which would kill, nor change the mask. */
    OK(raise(SIGUSR2));
    int count = rrecv(fd_of(task), large, sizeof large, MSG_WAITALL);
    OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
    CHECK(sigismember(&mask, SIGUSR2) && !sigismember(&mask, SIGUSR1));
    return count;
}

/* The byte wakes the reader, so the signal finds it between two sleeps. */
static void signal_a_call_that_is_awake(void) {
    struct ends ends = new_ends();
    for (int round = 0; round < 100; round++) {
        struct task task;
        block(&task, reading_all, ends.client);
        CHECK(rwrite(ends.server, "x", 1) == 1);
        usleep(round * 10);
        interrupt(&task, 0);
        if (finish(&task) != 1)
            CHECK(errno == EINTR && rread(ends.client, large, 1) == 1);
    }
}

enum { WRITERS = 3, RECORDS = 3, RECORD = 300000 };

static int writing_records(struct task *task) {
    static atomic_int writers;
    char *record = memset(malloc(RECORD), ++writers, RECORD);
    for (int count = 0; count < RECORDS; count++)
        CHECK(rwrite(fd_of(task), record, RECORD) == RECORD);
    free(record);
    return 0;
}

static void writes_are_not_interleaved(void) {
    struct ends ends = new_ends();
    struct task writers[WRITERS];
    for (int at = 0; at < WRITERS; at++)
        start(&writers[at], writing_records, (void *)(intptr_t)ends.client);
    for (int count = 0; count < WRITERS * RECORDS; count++) {
        CHECK(rrecv(ends.server, large, RECORD, MSG_WAITALL) == RECORD);
        OK(memcmp(large, large + 1, RECORD - 1));
    }
    for (int at = 0; at < WRITERS; at++)
        OK(finish(&writers[at]));
}

static void await_exit(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void child_leaves_the_parents_alone(void) {
    struct ends ends = new_ends();
    int listener = listening_socket(), set = set_of(ends.server);
    struct sockaddr_storage name = name_of(listener);
    struct task reader;
    block(&reader, reading, ends.server);
    pid_t child = fork();
    if (child == 0) {
        FAILS(rwrite(ends.client, "x", 1), EACCES);
        FAILS(raccept(listener, NULL, NULL), EACCES);
        FAILS(rshutdown(ends.server, SHUT_RDWR), EACCES);
        FAILS(change(set, EPOLL_CTL_DEL, ends.server, 0), EACCES);
        CHECK(events_of(ends.client, POLLIN, -1) == POLLNVAL);
        OK(rclose(ends.client) | rclose(ends.server) | rclose(listener) | rclose(set));
        int own = new_socket();
        OK(rconnect(own, (struct sockaddr *)&name, sizeof name));
        CHECK(rwrite(own, "child", 5) == 5);
        exit(rclose(own));
    }
    CHECK(rrecv(raccept(listener, NULL, NULL), large, sizeof large, MSG_WAITALL) == 5);
    await_exit(child);
    CHECK(rwrite(ends.client, "x", 1) == 1 && finish(&reader) == 1);
    pass_byte(ends.server, ends.client);
}

/* The server's end of a connection whose client does `last` and exits. */
static int serve_leaver(void (*last)(int fd), pid_t *child) {
    int listener = listening_socket();
    struct sockaddr_storage name = name_of(listener);
    if ((*child = fork()) == 0) {
        int fd = new_socket();
        OK(rconnect(fd, (struct sockaddr *)&name, sizeof name));
        last(fd);
        _exit(0);
    }
    return raccept(listener, NULL, NULL);
}

static void read_a_byte(int fd) {
    CHECK(rread(fd, &(char){0}, 1) == 1);
}

static void abrupt_exit_resets_the_stream(void) {
    pid_t child;
    int fd = serve_leaver(read_a_byte, &child);
    CHECK(rwrite(fd, "x", 1) == 1);
    FAILS(rread(fd, large, 1), ECONNRESET);
    CHECK(events_of(fd, POLLIN, 0) == (POLLIN | POLLHUP | POLLERR));
    CHECK(number(fd, SOL_SOCKET, SO_ERROR) == ECONNRESET && number(fd, SOL_SOCKET, SO_ERROR) == 0);
    FAILS(rwrite(fd, "x", 1), ECONNRESET);
    await_exit(child);
}

static void write_and_shut_down(int fd) {
    CHECK(rwrite(fd, large, sizeof large) == sizeof large);
    OK(rshutdown(fd, SHUT_RDWR));
}

static void shutdown_flushes_before_an_exit(void) {
    pid_t child;
    int fd = serve_leaver(write_and_shut_down, &child);
    CHECK(rrecv(fd, large, sizeof large, MSG_WAITALL) == sizeof large);
    OK(rread(fd, large, 1));
    await_exit(child);
}

static void sets_mix_both_kinds(void) {
    struct ends ends = new_ends();
    struct epoll_event events[4];
    struct task waiter;
    int set = set_create(1), pipe_ends[2];
    OK(pipe(pipe_ends));
    CHECK(rwrite(ends.client, "x", 1) == 1 && write(pipe_ends[1], "x", 1) == 1);
    OK(set_wait(set, events, 4, 10));
    block(&waiter, waiting_on_set, set);
    OK(change(set, EPOLL_CTL_ADD, ends.server, EPOLLIN));
    CHECK(finish(&waiter) == ends.server);
    OK(change(set, EPOLL_CTL_ADD, pipe_ends[0], EPOLLIN));
    CHECK(set_wait(set, events, 4, 0) == 2 && events[0].events == EPOLLIN && events[1].events == EPOLLIN);

    /* With room for one, they take turns. */
    CHECK(set_wait(set, &events[0], 1, 0) == 1 && set_wait(set, &events[1], 1, 0) == 1);
    CHECK(events[0].data.fd + events[1].data.fd == ends.server + pipe_ends[0]);
    CHECK(rread(ends.server, large, 1) == 1 && read(pipe_ends[0], large, 1) == 1);
    block(&waiter, waiting_on_set, set);
    CHECK(write(pipe_ends[1], "x", 1) == 1 && finish(&waiter) == pipe_ends[0]);
    OK(set_control(set, EPOLL_CTL_DEL, pipe_ends[0], NULL));
    block(&waiter, waiting_on_set, set);
    CHECK(rwrite(ends.client, "x", 1) == 1 && finish(&waiter) == ends.server);

    OK(change(set, EPOLL_CTL_MOD, ends.server, EPOLLOUT | EPOLLONESHOT));
    CHECK(set_wait(set, events, 4, TIMEOUT_MS) == 1 && events[0].events == EPOLLOUT);
    OK(set_wait(set, events, 4, 10));
    OK(change(set, EPOLL_CTL_MOD, ends.server, EPOLLIN));
    OK(rclose(ends.server));
    OK(set_wait(set, events, 4, 10));
    OK(rclose(set));
}

static void sets_refuse_misuse(void) {
    struct epoll_event event;
    int fd = new_socket(), set = set_of(fd);
    FAILS(change(set, EPOLL_CTL_ADD, fd, EPOLLIN), EEXIST);
    FAILS(change(set, EPOLL_CTL_MOD, new_socket(), EPOLLIN), ENOENT);
    FAILS(change(set, EPOLL_CTL_ADD, set, EPOLLIN), EINVAL);
    FAILS(change(set, EPOLL_CTL_ADD, -1, EPOLLIN), EBADF);
    FAILS(change(set, 9, fd, EPOLLIN), EINVAL);
    FAILS(change(fd, EPOLL_CTL_ADD, fd, EPOLLIN), EINVAL);
    FAILS(set_control(set, EPOLL_CTL_MOD, fd, NULL), EFAULT);
    FAILS(set_wait(set, NULL, 1, 0), EFAULT);
    FAILS(set_wait(set, &event, 0, 0), EINVAL);
    FAILS(set_wait(fd, &event, 1, 0), EINVAL);
    FAILS(rread(set, large, 1), EBADF);
}

int main(int argc, char **argv) {
    set_create = dlvsym(RTLD_DEFAULT, "repoll_create", "RDMACM_1.5");
    set_control = dlvsym(RTLD_DEFAULT, "repoll_ctl", "RDMACM_1.5");
    set_wait = dlvsym(RTLD_DEFAULT, "repoll_wait", "RDMACM_1.5");
    const struct trial trials[] = {
        TRIAL(close_under_blocked_calls),
        TRIAL(shutdown_wakes_a_reader),
        TRIAL(poller_follows_a_connect),
        TRIAL(cancel_blocked_calls),
        TRIAL(signal_blocked_calls),
        TRIAL(signal_a_call_that_is_awake),
        TRIAL(writes_are_not_interleaved),
        TRIAL(child_leaves_the_parents_alone),
        TRIAL(abrupt_exit_resets_the_stream),
        TRIAL(shutdown_flushes_before_an_exit),
        TRIAL(sets_mix_both_kinds),
        TRIAL(sets_refuse_misuse),
    };
    return run_trial(trials, COUNT(trials), argc, argv);
}
