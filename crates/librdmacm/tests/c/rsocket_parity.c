/* Prints what the socket calls do, for a comparison of the two libraries: rsocket_parity ADDRESS. */
#include "rsocket_common.h"

#define SHOW(call) show(#call, (errno = 0, (long)(call)))

static long show(const char *call, long result) {
    printf("%s = %ld %s\n", call, result, result == -1 ? strerrorname_np(errno) : "");
    return result;
}

static void show_options(int fd) {
    SHOW(number(fd, SOL_SOCKET, SO_SNDBUF));
    SHOW(number(fd, SOL_SOCKET, SO_RCVBUF));
    SHOW(number(fd, SOL_SOCKET, SO_ERROR));
    SHOW(number(fd, SOL_RDMA, RDMA_SQSIZE));
    SHOW(number(fd, SOL_RDMA, RDMA_RQSIZE));
    SHOW(number(fd, SOL_RDMA, RDMA_IOMAPSIZE));
    SHOW(number(fd, IPPROTO_TCP, TCP_MAXSEG));
    SHOW(rfcntl(fd, F_GETFL));
}

static void refusals(void) {
    SHOW(rsocket(AF_UNIX, SOCK_STREAM, 0));
    SHOW(rsocket(AF_INET, SOCK_RAW, 0));
    SHOW(rsocket(AF_INET, SOCK_STREAM, IPPROTO_UDP));
    SHOW(rbind(1, host_address, host_length()));
    SHOW(rlisten(1, 1));
    SHOW(raccept(1, NULL, NULL));
    SHOW(rconnect(1, host_address, host_length()));
    SHOW(rshutdown(1, SHUT_RDWR));
    SHOW(rfcntl(1, F_GETFL));
    SHOW(number(1, SOL_SOCKET, SO_ERROR));
}

static void options(void) {
    int fd = new_socket();
    show_options(fd);
    SHOW(number(fd, SOL_RDMA, RDMA_INLINE));
    const int flags[][2] = {
        {SOL_SOCKET, SO_REUSEADDR}, {SOL_SOCKET, SO_OOBINLINE},  {IPPROTO_TCP, TCP_NODELAY},
        {IPPROTO_IPV6, IPV6_V6ONLY}, {SOL_SOCKET, SO_RCVTIMEO}, {IPPROTO_TCP, TCP_CORK},
        {SOL_RDMA, 99},             {12345, 1},
    };
    for (size_t at = 0; at < COUNT(flags); at++) {
        int level = flags[at][0], name = flags[at][1];
        SHOW(number(fd, level, name));
        SHOW(set_number(fd, level, name, 7));
        SHOW(number(fd, level, name));
    }
    struct linger linger;
    socklen_t length = sizeof linger;
    SHOW(rgetsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &length) ?: linger.l_onoff);
    SHOW(rsetsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){0}, length));
    SHOW(rgetsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &length) ?: linger.l_onoff);
    SHOW(set_number(fd, IPPROTO_TCP, TCP_KEEPIDLE, 0));
    SHOW(set_number(fd, IPPROTO_TCP, TCP_KEEPIDLE, 60));
    SHOW(number(fd, IPPROTO_TCP, TCP_KEEPIDLE));
    SHOW(set_number(fd, IPPROTO_TCP, TCP_KEEPCNT, 3));
    SHOW(set_number(fd, IPPROTO_TCP, TCP_MAXSEG, 1000));
    SHOW(set_number(fd, SOL_SOCKET, SO_SNDBUF, 10000));
    SHOW(set_number(fd, SOL_SOCKET, SO_RCVBUF, 20000));
    SHOW(set_number(fd, SOL_RDMA, RDMA_SQSIZE, 1 << 20));
    SHOW(set_number(fd, SOL_RDMA, RDMA_RQSIZE, 100));
    SHOW(set_number(fd, SOL_RDMA, RDMA_IOMAPSIZE, 1000));
    SHOW(rfcntl(fd, F_SETFL, O_NONBLOCK));
    SHOW(rfcntl(fd, F_GETOWN));
    show_options(fd);
    SHOW(rclose(fd));
}

static void addresses(void) {
    int fd = new_socket(), other = new_socket();
    socklen_t length = 0;
    SHOW(rgetsockname(fd, NULL, &length) ?: (int)length);
    SHOW(name_of(fd).ss_family);
    SHOW(events_of(fd, POLLIN | POLLOUT, 0));
    SHOW(rshutdown(fd, SHUT_RDWR));
    SHOW(riomap(fd, &length, sizeof length, PROT_WRITE, 0, 0));
    SHOW(rbind(fd, host_address, host_length()));
    SHOW(rbind(fd, host_address, host_length()));
    struct sockaddr_storage name = name_of(fd);
    SHOW(((struct sockaddr_in *)&name)->sin_port != 0);
    SHOW(rbind(other, (struct sockaddr *)&name, host_length()));

    /* Nobody listens there. */
    int blocking = new_socket(), nonblocking = new_socket();
    SHOW(dial(blocking, fd));
    OK(rfcntl(nonblocking, F_SETFL, O_NONBLOCK));
    /* A refusal can be quick enough to come from the call itself. */
    SHOW(dial(nonblocking, fd) == -1 && (errno == EINPROGRESS || errno == ECONNREFUSED));
    SHOW(events_of(nonblocking, POLLOUT, TIMEOUT_MS));
    SHOW(number(nonblocking, SOL_SOCKET, SO_ERROR));
    SHOW(number(nonblocking, SOL_SOCKET, SO_ERROR));
    SHOW(dial(nonblocking, fd));
    SHOW(rclose(fd) | rclose(other) | rclose(blocking) | rclose(nonblocking));
}

static void connecting(void) {
    int listener = listening_socket(), client = bound_socket();
    SHOW(rlisten(listener, 5));
    SHOW(set_number(listener, SOL_SOCKET, SO_RCVBUF, 8192));
    SHOW(set_number(listener, SOL_RDMA, RDMA_SQSIZE, 64));
    SHOW(rfcntl(listener, F_SETFL, O_NONBLOCK));
    SHOW(raccept(listener, NULL, NULL));
    SHOW(events_of(listener, POLLIN, 0));
    SHOW(rfcntl(listener, F_SETFL, 0));
    SHOW(dial(client, listener));
    SHOW(events_of(listener, POLLIN, TIMEOUT_MS));

    struct sockaddr_storage peer = {0}, name = name_of(client);
    socklen_t length = sizeof peer;
    int server = raccept(listener, (struct sockaddr *)&peer, &length);
    SHOW(server >= 0 && length == host_length() && !memcmp(&peer, &name, length));
    name = name_of(listener);
    SHOW(rgetpeername(client, (struct sockaddr *)&peer, &length) ?: memcmp(&peer, &name, length));
    pass_byte(client, server);
    show_options(client);
    SHOW(number(server, SOL_SOCKET, SO_RCVBUF));
    SHOW(number(server, SOL_RDMA, RDMA_SQSIZE));
    SHOW(set_number(client, SOL_RDMA, RDMA_SQSIZE, 32));
    SHOW(set_number(client, SOL_SOCKET, SO_RCVBUF, 4096) ?: number(client, SOL_SOCKET, SO_RCVBUF));
    SHOW(set_number(client, SOL_SOCKET, SO_KEEPALIVE, 1) ?: number(client, SOL_SOCKET, SO_KEEPALIVE));
    SHOW(number(client, IPPROTO_TCP, TCP_KEEPIDLE));
    struct ibv_path_data paths[4];
    SHOW(rgetsockopt(client, SOL_RDMA, RDMA_ROUTE, paths, &(socklen_t){8}));
    length = sizeof paths;
    SHOW(rgetsockopt(client, SOL_RDMA, RDMA_ROUTE, paths, &length) ?: (int)length);
    SHOW(rclose(client) | rclose(server) | rclose(listener));
}

static void bytes(struct ends ends) {
    char text[32] = "";
    SHOW(rrecv(ends.server, text, sizeof text, MSG_DONTWAIT));
    SHOW(rsend(ends.client, "", 0, 0));
    SHOW(rsend(ends.client, "abcdef", 6, 0));
    SHOW(rrecv(ends.server, text, 4, MSG_PEEK));
    SHOW(rread(ends.server, text + 4, 2));
    SHOW(rreadv(ends.server, &(struct iovec){text + 6, 20}, 1));
    puts(text);

    struct iovec parts[] = {{"gh", 2}, {"", 0}, {"ijk", 3}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
    SHOW(rwritev(ends.client, parts, 3));
    SHOW(rsendmsg(ends.client, &message, 0));
    SHOW(rsendto(ends.client, "lm", 2, 0, NULL, 0));
    SHOW(rsendto(ends.client, "no", 2, 0, host_address, host_length()));
    SHOW(rrecv(ends.server, text, 11, MSG_WAITALL));
    struct sockaddr_storage from = {0}, name = name_of(ends.client);
    socklen_t length = sizeof from;
    SHOW(rrecvfrom(ends.server, text + 11, 9, 0, (struct sockaddr *)&from, &length));
    SHOW(memcmp(&from, &name, length));
    SHOW(rwrite(ends.client, "pq", 2));
    message = (struct msghdr){.msg_iov = &(struct iovec){text + 12, 9}, .msg_iovlen = 1};
    SHOW(rrecvmsg(ends.server, &message, 0));
    puts(text);
    message.msg_control = text, message.msg_controllen = sizeof text;
    SHOW(rrecvmsg(ends.server, &message, 0));
    SHOW(rsendmsg(ends.server, &message, 0));
}

static void back_pressure(struct ends ends) {
    static char sent[1 << 20], received[sizeof sent];
    fill_pattern(sent, sizeof sent);
    size_t written = 0, read = 0;
    for (ssize_t length; (length = rsend(ends.client, sent + written, sizeof sent - written, MSG_DONTWAIT)) > 0;)
        written += length;
    int stopped_by = errno;
    SHOW(stopped_by == EAGAIN && written < sizeof sent);
    while (read < sizeof sent) {
        struct pollfd fds[] = {{ends.server, POLLIN, 0}, {ends.client, written < sizeof sent ? POLLOUT : 0, 0}};
        CHECK(rpoll(fds, 2, TIMEOUT_MS) > 0);
        ssize_t in = fds[0].revents ? rread(ends.server, received + read, sizeof sent - read) : 0;
        ssize_t out = fds[1].revents ? rsend(ends.client, sent + written, sizeof sent - written, MSG_DONTWAIT) : 0;
        CHECK(in >= 0 && out >= 0);
        read += in, written += out;
    }
    SHOW(memcmp(sent, received, sizeof sent));
}

static void polling(struct ends ends) {
    int pipe_ends[2];
    OK(pipe(pipe_ends));
    struct pollfd fds[] = {{ends.server, POLLIN, 0}, {pipe_ends[0], POLLIN, 0}, {900, 0, 0}};
    SHOW(rpoll(fds, 2, 0));
    SHOW(rpoll(fds, 3, 20) ? fds[2].revents : 0);
    CHECK(write(pipe_ends[1], "p", 1) == 1);
    SHOW(rpoll(fds, 2, TIMEOUT_MS) * 100 + fds[0].revents * 10 + fds[1].revents);
    CHECK(rwrite(ends.client, "r", 1) == 1);
    SHOW(events_of(ends.server, POLLIN, TIMEOUT_MS));
    SHOW(events_of(ends.server, POLLIN | POLLOUT, 0));

    fd_set readable, writable;
    FD_ZERO(&readable);
    FD_ZERO(&writable);
    FD_SET(ends.server, &readable), FD_SET(ends.client, &readable), FD_SET(pipe_ends[0], &readable);
    FD_SET(ends.server, &writable), FD_SET(pipe_ends[1], &writable);
    SHOW(rselect(200, &readable, &writable, NULL, NULL));
    SHOW(FD_ISSET(ends.server, &readable) && FD_ISSET(pipe_ends[0], &readable));
    SHOW(FD_ISSET(ends.client, &readable));
    FD_ZERO(&readable);
    FD_SET(ends.client, &readable);
    SHOW(rselect(200, &readable, NULL, NULL, &(struct timeval){0}));
    SHOW(FD_ISSET(ends.client, &readable));
    SHOW(rread(ends.server, &(char){0}, 1));
}

static void mapping(struct ends ends) {
    static char target[200000], source[sizeof target], small[8];
    fill_pattern(source, sizeof source);
    SHOW(riomap(ends.server, target, sizeof target, PROT_READ, 0, 0));
    SHOW(riomap(ends.server, target, sizeof target, PROT_WRITE, 0, 4096));
    SHOW(riomap(ends.server, small, sizeof small, PROT_WRITE, 0, -1) == (off_t)small);
    SHOW(riomap(ends.client, source, sizeof source, PROT_NONE, 0, 0));
    pass_byte(ends.server, ends.client);
    SHOW(riowrite(ends.client, source, sizeof source, 4096, 0));
    SHOW(riowrite(ends.client, "direct", 6, (off_t)small + 1, 0));
    SHOW(riowrite(ends.client, "nowhere", 7, 0, 0));
    pass_byte(ends.client, ends.server);
    SHOW(memcmp(source, target, sizeof target));
    puts(small + 1);
    for (int extra = 0; extra < 3; extra++)
        SHOW(riomap(ends.server, target + extra, 1, PROT_WRITE, 0, extra));
    SHOW(riounmap(ends.server, small, 1));
    SHOW(riounmap(ends.server, small, sizeof small));
    SHOW(riounmap(ends.server, small, sizeof small));
    SHOW(riounmap(ends.client, source, sizeof source));
    pass_byte(ends.server, ends.client);
    /* rdma-core 44 never returns from closing a socket that has mappings. */
    SHOW(riounmap(ends.server, target, sizeof target));
    SHOW(riounmap(ends.server, target, 1) | riounmap(ends.server, target + 1, 1));
}

static void ending(struct ends ends) {
    char text[16] = "";
    SHOW(rwrite(ends.client, "last", 4));
    SHOW(rshutdown(ends.client, SHUT_WR));
    SHOW(rrecv(ends.server, text, sizeof text, MSG_WAITALL));
    SHOW(events_of(ends.server, POLLIN, TIMEOUT_MS));
    SHOW(rread(ends.server, text, sizeof text));
    SHOW(rwrite(ends.server, "reply", 5));
    SHOW(rclose(ends.server));
    SHOW(rrecv(ends.client, text, sizeof text, MSG_WAITALL));
    SHOW(rread(ends.client, text, sizeof text));
    SHOW(events_of(ends.client, POLLIN, TIMEOUT_MS));
    SHOW(rclose(ends.client));
    puts(text);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    setlinebuf(stdout);
    use_host(argv[1]);
    options();
    refusals();
    addresses();
    connecting();
    struct ends ends = new_ends();
    bytes(ends);
    back_pressure(ends);
    polling(ends);
    mapping(ends);
    ending(ends);
    /* Last, because after one timeout rdma-core 44 can hang in the next rpoll. */
    SHOW(events_of(listening_socket(), POLLIN, 20));
    puts("the end");
}
