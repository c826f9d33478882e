/* Bad arguments, wrong states, and where the socket calls differ from rdma-core's on purpose. */
#include "rdmacm_trial.h"
#include "rsocket_common.h"

static char byte;
static socklen_t room = sizeof(struct sockaddr_storage);
static struct sockaddr_storage storage;
static struct sockaddr *const address = (struct sockaddr *)&storage;
static struct iovec one_byte = {&byte, 1};
static struct msghdr message = {.msg_iov = &one_byte, .msg_iovlen = 1};

static void transfers_fail(int fd, int error) {
    FAILS(rrecv(fd, &byte, 1, 0), error);
    FAILS(rrecvfrom(fd, &byte, 1, 0, address, &room), error);
    FAILS(rrecvmsg(fd, &message, 0), error);
    FAILS(rread(fd, &byte, 1), error);
    FAILS(rreadv(fd, &one_byte, 1), error);
    FAILS(rsend(fd, &byte, 1, 0), error);
    FAILS(rsendto(fd, &byte, 1, 0, NULL, 0), error);
    FAILS(rsendmsg(fd, &message, 0), error);
    FAILS(rwrite(fd, &byte, 1), error);
    FAILS(rwritev(fd, &one_byte, 1), error);
    FAILS((ssize_t)riowrite(fd, &byte, 1, 0, 0), error);
    FAILS(rgetpeername(fd, address, &room), error);
}

static void unknown_descriptors(void) {
    int closed = new_socket();
    OK(rclose(closed));
    const int fds[] = {closed, STDOUT_FILENO, -1, 1 << 30};
    for (size_t at = 0; at < COUNT(fds); at++) {
        transfers_fail(fds[at], EBADF);
        FAILS(rclose(fds[at]), EBADF);
        FAILS(rgetsockname(fds[at], address, &room), EBADF);
        FAILS(set_number(fds[at], SOL_SOCKET, SO_REUSEADDR, 1), EBADF);
        FAILS(riomap(fds[at], &byte, 1, PROT_WRITE, 0, 0), EBADF);
        FAILS(riounmap(fds[at], &byte, 1), EBADF);
    }
    CHECK(events_of(closed, POLLIN, TIMEOUT_MS) == POLLNVAL);
    fd_set set;
    FD_ZERO(&set);
    FD_SET(closed, &set);
    FAILS(rselect(closed + 1, &set, NULL, NULL, NULL), EBADF);
}

static void unsupported_kinds(void) {
    FAILS(rsocket(AF_INET, SOCK_DGRAM, 0), ESOCKTNOSUPPORT);
    FAILS(rsocket(AF_INET6, SOCK_DGRAM | SOCK_NONBLOCK, IPPROTO_UDP), ESOCKTNOSUPPORT);
    FAILS(rsocket(AF_IB, SOCK_STREAM, 0), EAFNOSUPPORT);
    storage.ss_family = AF_IB;
    FAILS(rbind(new_socket(), address, room), EAFNOSUPPORT);
    FAILS(rconnect(new_socket(), address, room), EAFNOSUPPORT);
}

static void bad_arguments(void) {
    int fresh = new_socket(), fd = new_ends().client;
    FAILS(rbind(fresh, NULL, room), EFAULT);
    FAILS(rconnect(fresh, NULL, room), EFAULT);
    for (socklen_t length = 0; length < host_length(); length++)
        FAILS(rbind(fresh, host_address, length), EINVAL);
    FAILS(rgetsockname(fd, NULL, &room), EFAULT);
    FAILS(rgetpeername(fd, address, NULL), EFAULT);
    FAILS(rread(fd, NULL, 1), EFAULT);
    FAILS(rwrite(fd, NULL, 1), EFAULT);
    FAILS(rreadv(fd, NULL, 1), EFAULT);
    FAILS(rwritev(fd, &one_byte, -1), EINVAL);
    FAILS(rwritev(fd, (struct iovec[]){{&byte, SIZE_MAX / 2}, one_byte}, 2), EINVAL);
    OK(rwritev(fd, NULL, 0));
    OK(rread(fd, NULL, 0));
    FAILS(rrecvmsg(fd, NULL, 0), EFAULT);
    FAILS(rsendmsg(fd, NULL, 0), EFAULT);
    FAILS(rshutdown(fd, 7), EINVAL);
    FAILS(rsetsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, NULL, 4), EFAULT);
    FAILS(rsetsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &byte, 1), EINVAL);
    FAILS(rsetsockopt(fresh, SOL_RDMA, RDMA_ROUTE, &storage, 10), EINVAL);
    FAILS(rgetsockopt(fd, SOL_SOCKET, SO_ERROR, NULL, &room), EFAULT);
    FAILS(rgetsockopt(fd, SOL_SOCKET, SO_ERROR, &storage, NULL), EFAULT);
    FAILS(rgetsockopt(fd, SOL_SOCKET, SO_ERROR, &byte, &(socklen_t){1}), EINVAL);
    FAILS(riomap(fd, NULL, 1, PROT_WRITE, 0, 0), EFAULT);
    FAILS(rpoll(NULL, 1, 0), EFAULT);
    OK(rpoll(NULL, 0, 1));
    FAILS(rselect(-1, NULL, NULL, NULL, NULL), EINVAL);
    FAILS(rselect(0, NULL, NULL, NULL, &(struct timeval){.tv_sec = -1}), EINVAL);

    /* An address is cut to the room that it is given. */
    socklen_t length = 4;
    memset(&storage, 0xff, sizeof storage);
    OK(rgetpeername(fd, address, &length));
    CHECK(length == host_length() && address->sa_family == host_address->sa_family && address->sa_data[2] == (char)0xff);
}

static void wrong_states(void) {
    int fresh = new_socket(), listener = listening_socket();
    struct ends ends = new_ends();
    transfers_fail(fresh, ENOTCONN);
    transfers_fail(listener, ENOTCONN);
    FAILS(raccept(fresh, NULL, NULL), EINVAL);
    FAILS(raccept(ends.client, NULL, NULL), EINVAL);
    FAILS(rlisten(ends.client, 1), EINVAL);
    FAILS(rbind(ends.client, host_address, host_length()), EINVAL);
    FAILS(dial(listener, listener), EINVAL);
    OK(dial(ends.client, listener));
    pass_byte(ends.client, ends.server);
    OK(dial(fresh, listener));

    OK(rshutdown(ends.client, SHUT_WR));
    FAILS(rwrite(ends.client, &byte, 1), EPIPE);
    FAILS(riomap(ends.client, &byte, 1, PROT_WRITE, 0, 0), EPIPE);
    pass_byte(ends.server, ends.client);
}

static void failed_listen_keeps_its_address(void) {
    int first = new_socket(), second = new_socket();
    OK(set_number(first, SOL_SOCKET, SO_REUSEADDR, 1) | set_number(second, SOL_SOCKET, SO_REUSEADDR, 1));
    OK(rbind(first, host_address, host_length()));
    storage = name_of(first);
    OK(rbind(second, address, room));
    FAILS(rlisten(second, 1), EADDRINUSE);
    OK(rclose(first));
    OK(rlisten(second, 1));
    OK(rconnect(new_socket(), address, room));
}

static void nonblocking_from_the_start(void) {
    int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
    int listener = rsocket(host_address->sa_family, type, 0), client = rsocket(host_address->sa_family, type, 0);
    CHECK(rfcntl(client, F_GETFL) == O_NONBLOCK && rfcntl(client, F_GETFD) == FD_CLOEXEC);
    OK(rlisten(listener, 0));
    FAILS(raccept(listener, NULL, NULL), EAGAIN);
    storage = host_storage;
    struct sockaddr_storage name = name_of(listener);
    ((struct sockaddr_in *)address)->sin_port = ((struct sockaddr_in *)&name)->sin_port;
    OK(set_number(client, IPPROTO_IP, IP_TOS, 32));
    FAILS(rconnect(client, address, room), EINPROGRESS);
    CHECK(events_of(client, POLLOUT, TIMEOUT_MS) == POLLOUT && number(client, SOL_SOCKET, SO_ERROR) == 0);
    CHECK(events_of(listener, POLLIN, TIMEOUT_MS) == POLLIN);
    int server = raccept(listener, NULL, NULL);
    OK(rfcntl(server, F_GETFL));
    FAILS(rread(client, &byte, 1), EAGAIN);
    pass_byte(client, server);
    struct tcp_info info;
    OK(rgetsockopt(client, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    CHECK(info.tcpi_state == TCP_ESTABLISHED && (int)info.tcpi_snd_cwnd == number(client, SOL_RDMA, RDMA_SQSIZE));
}

static void every_vector_is_used(void) {
    struct ends ends = new_ends();
    char sent[100], received[sizeof sent] = "";
    struct iovec out[50], in[] = {{received, 3}, {NULL, 0}, {received + 3, 97}};
    fill_pattern(sent, sizeof sent);
    for (size_t at = 0; at < COUNT(out); at++)
        out[at] = (struct iovec){sent + 2 * at, 2};
    CHECK(rwritev(ends.client, out, COUNT(out)) == sizeof sent);
    struct msghdr whole = {.msg_iov = in, .msg_iovlen = COUNT(in)};
    while (rrecvmsg(ends.server, &whole, MSG_PEEK) < (ssize_t)sizeof sent)
        usleep(1000);
    OK(memcmp(sent, received, sizeof sent));
    memset(received, 0, sizeof received);
    CHECK(rreadv(ends.server, in, COUNT(in)) == sizeof sent);
    OK(memcmp(sent, received, sizeof sent));
    FAILS(rrecvmsg(ends.server, &whole, MSG_DONTWAIT), EAGAIN);
}

static void hang_up_follows_the_last_byte(void) {
    struct ends ends = new_ends();
    CHECK(rwrite(ends.client, "z", 1) == 1);
    OK(rclose(ends.client));
    CHECK(events_of(ends.server, 0, TIMEOUT_MS) == POLLHUP);
    CHECK(events_of(ends.server, POLLIN, 0) == POLLIN);
    CHECK(rread(ends.server, &byte, 1) == 1 && byte == 'z');
    CHECK(events_of(ends.server, POLLIN | POLLRDHUP, 0) == (POLLIN | POLLRDHUP | POLLHUP));
    FAILS(rwrite(ends.server, &byte, 1), ECONNRESET);
    OK(number(ends.server, SOL_SOCKET, SO_ERROR));
}

static void client_waits_for_a_descriptor(void) {
    int listener = listening_socket(), client = new_socket();
    OK(dial(client, listener));
    CHECK(events_of(listener, POLLIN, TIMEOUT_MS) == POLLIN);
    struct rlimit usual;
    OK(getrlimit(RLIMIT_NOFILE, &usual));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}));
    FAILS(raccept(listener, NULL, NULL), EMFILE);
    FAILS(rsocket(AF_INET, SOCK_STREAM, 0), EMFILE);
    OK(setrlimit(RLIMIT_NOFILE, &usual));
    pass_byte(client, raccept(listener, NULL, NULL));
}

static void plain_close_frees_the_port(void) {
    int fd = listening_socket();
    storage = name_of(fd);
    OK(close(fd));
    int again = new_socket();
    CHECK(again == fd);
    OK(rbind(again, address, room));
}

static void nothing_leaks(void) {
    int keeper = listening_socket();
    close_ends(new_ends());
    int before = open_descriptors();
    for (int round = 0; round < 8; round++) {
        struct ends ends = new_ends();
        OK(riomap(ends.server, &storage, sizeof storage, PROT_WRITE, 0, 0));
        pass_byte(ends.server, ends.client);
        close_ends(ends);
        int abandoned = rsocket(host_address->sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0), listener = listening_socket();
        FAILS(dial(abandoned, listener), EINPROGRESS);
        OK(rclose(abandoned) | rclose(listener));
    }
    for (int waited = 0; open_descriptors() > before; waited += 10, usleep(10000))
        CHECK(waited < TIMEOUT_MS);
    OK(rclose(keeper));
}

int main(int argc, char **argv) {
    const struct trial trials[] = {
        TRIAL(unknown_descriptors),
        TRIAL(unsupported_kinds),
        TRIAL(bad_arguments),
        TRIAL(wrong_states),
        TRIAL(failed_listen_keeps_its_address),
        TRIAL(nonblocking_from_the_start),
        TRIAL(every_vector_is_used),
        TRIAL(hang_up_follows_the_last_byte),
        TRIAL(client_waits_for_a_descriptor),
        TRIAL(plain_close_frees_the_port),
        TRIAL(nothing_leaks),
    };
    return run_trial(trials, COUNT(trials), argc, argv);
}
