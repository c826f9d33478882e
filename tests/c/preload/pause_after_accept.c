/*
 * Keeps a server on rdma-core's rsockets quiet after each accept, as `net` keeps its own. Its first call sends a
 * message, and a Soft-iWARP client fails its handshake if that arrives before it has read the reply.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rsocket.h>
#include <unistd.h>

int raccept(int socket, struct sockaddr *address, socklen_t *length) {
    __typeof__(raccept) *accept_now = dlsym(RTLD_NEXT, "raccept");
    int client = accept_now(socket, address, length);
    if (client >= 0)
        usleep(200 * 1000);
    return client;
}
