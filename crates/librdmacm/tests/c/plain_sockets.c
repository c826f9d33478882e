/* Programs that know nothing of RDMA, to run under librspreload.so. Each must end up on TCP. */
#include "rdmacm_trial.h"

#include <sys/epoll.h>
#include <sys/syscall.h>

static socklen_t host_length(void) {
    return host_address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

/* Makes `fd` listen on the host's address, which gets the port. */
static int listening(int fd) {
    CHECK(fd >= 0);
    OK(bind(fd, host_address, host_length()));
    OK(listen(fd, 1));
    OK(getsockname(fd, host_address, &(socklen_t){sizeof host_storage}));
    return fd;
}

/* One that the preload library does not see made. Its `bind` crashes unless `socket` has been called. */
static int kernel_listener(void) {
    return listening(syscall(SYS_socket, host_address->sa_family, SOCK_STREAM, 0));
}

static void exchange(int client, int server) {
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0);
    char byte = 0;
    CHECK(server >= 0);
    OK(epoll_ctl(set, EPOLL_CTL_ADD, server, &event));
    CHECK(write(client, "b", 1) == 1);
    CHECK(epoll_wait(set, &event, 1, TIMEOUT_MS) == 1);
    CHECK(read(server, &byte, 1) == 1 && byte == 'b');
}

/* As Python, Perl and OpenBSD's nc do. */
static void flags_and_accept4(void) {
    int listener = listening(socket(host_address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    int client = socket(host_address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    OK(connect(client, host_address, host_length()));
    exchange(client, accept4(listener, NULL, NULL, SOCK_CLOEXEC));
}

/* As redis-cli does. */
static void nonblocking_connect(void) {
    int client = socket(host_address->sa_family, SOCK_STREAM, 0), error = -1;
    int listener = kernel_listener();
    OK(fcntl(client, F_SETFL, O_NONBLOCK));
    CHECK(connect(client, host_address, host_length()) == 0 || errno == EINPROGRESS);
    CHECK(poll(&(struct pollfd){.fd = client, .events = POLLOUT}, 1, TIMEOUT_MS) == 1);
    OK(getsockopt(client, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}));
    OK(error);
    exchange(client, accept(listener, NULL, NULL));
}

static void blocking_connect(void) {
    int client = socket(host_address->sa_family, SOCK_STREAM, 0);
    int listener = kernel_listener();
    OK(connect(client, host_address, host_length()));
    exchange(client, accept(listener, NULL, NULL));
}

int main(int argc, char **argv) {
    const struct trial trials[] = {TRIAL(flags_and_accept4), TRIAL(nonblocking_connect), TRIAL(blocking_connect)};
    return run_trial(trials, COUNT(trials), argc, argv);
}
