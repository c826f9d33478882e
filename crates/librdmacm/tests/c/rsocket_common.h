/* What the test programs of the socket calls share. */
#pragma once
#include "rdmacm_common.h"

#include <netinet/tcp.h>
#include <rdma/rsocket.h>
#include <sys/mman.h>

struct ends {
    int client, server;
};

static inline socklen_t host_length(void) {
    return host_address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

static inline int new_socket(void) {
    int fd = rsocket(host_address->sa_family, SOCK_STREAM, 0);
    CHECK(fd >= 0);
    return fd;
}

static inline int set_number(int fd, int level, int name, int value) {
    return rsetsockopt(fd, level, name, &value, sizeof value);
}

/* An option's value, or -1. */
static inline int number(int fd, int level, int name) {
    int value;
    return rgetsockopt(fd, level, name, &value, &(socklen_t){sizeof value}) ? -1 : value;
}

static inline int bound_socket(void) {
    int fd = new_socket();
    OK(rbind(fd, host_address, host_length()));
    return fd;
}

static inline int listening_socket(void) {
    int fd = bound_socket();
    OK(rlisten(fd, 1));
    return fd;
}

static inline struct sockaddr_storage name_of(int fd) {
    struct sockaddr_storage name = {0};
    OK(rgetsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}));
    return name;
}

static inline int dial(int fd, int listener) {
    struct sockaddr_storage name = name_of(listener);
    return rconnect(fd, (struct sockaddr *)&name, host_length());
}

/* Either end may map four buffers. */
static inline struct ends new_ends(void) {
    int listener = listening_socket(), client = new_socket();
    OK(set_number(listener, SOL_RDMA, RDMA_IOMAPSIZE, 4));
    OK(set_number(client, SOL_RDMA, RDMA_IOMAPSIZE, 4));
    OK(dial(client, listener));
    int server = raccept(listener, NULL, NULL);
    CHECK(server >= 0);
    OK(rclose(listener));
    return (struct ends){client, server};
}

static inline void close_ends(struct ends ends) {
    OK(rclose(ends.client));
    OK(rclose(ends.server));
}

static inline int events_of(int fd, short events, int timeout_ms) {
    struct pollfd entry = {.fd = fd, .events = events};
    return rpoll(&entry, 1, timeout_ms) < 0 ? -1 : entry.revents;
}

/* Checks that a byte gets from one to the other. */
static inline void pass_byte(int from, int to) {
    char byte = 0;
    CHECK(rwrite(from, "b", 1) == 1);
    CHECK(rread(to, &byte, 1) == 1 && byte == 'b');
}

static inline void fill_pattern(char *bytes, size_t length) {
    for (size_t at = 0; at < length; at++)
        bytes[at] = (char)(at % 251);
}
