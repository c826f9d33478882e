/* Holds each rdma_connect until something on this machine listens on its port. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters) {
    char script[160];
    snprintf(script, sizeof script,
             "unset LD_DEBUG; until rdma resource show cm_id | grep -qw 'LISTEN.*:%d'; do sleep 0.01; done",
             ntohs(id->route.addr.dst_sin.sin_port));
    if (system(script) != 0)
        abort();
    __typeof__(rdma_connect) *connect_now = dlsym(RTLD_NEXT, "rdma_connect");
    return connect_now(id, parameters);
}
