/* Refuses RDMA netlink, as a sandbox does that allows only some address families. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/netlink.h>
#include <sys/socket.h>

int socket(int family, int type, int protocol) {
    __typeof__(socket) *open_socket = dlsym(RTLD_NEXT, "socket");
    if (family != AF_NETLINK || protocol != NETLINK_RDMA)
        return open_socket(family, type, protocol);
    errno = EAFNOSUPPORT;
    return -1;
}
