/*
 * Holds rdma_destroy_id until the program has taken its disconnect. A recent rping polls its channel and then fetches
 * from it, blocking. If its other thread destroys the id in between, the event is gone, and it hangs on any library.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <unistd.h>

/* The stock library destroys an id of its own before any connect. */
static atomic_bool is_connected;

int rdma_ack_cm_event(struct rdma_cm_event *event) {
    __typeof__(rdma_ack_cm_event) *acknowledge = dlsym(RTLD_NEXT, "rdma_ack_cm_event");
    if (event->event == RDMA_CM_EVENT_ESTABLISHED || event->event == RDMA_CM_EVENT_CONNECT_RESPONSE)
        is_connected = 1;
    else if (event->event == RDMA_CM_EVENT_DISCONNECTED)
        is_connected = 0;
    return acknowledge(event);
}

int rdma_destroy_id(struct rdma_cm_id *id) {
    __typeof__(rdma_destroy_id) *destroy = dlsym(RTLD_NEXT, "rdma_destroy_id");
    while (is_connected)
        usleep(1000);
    return destroy(id);
}
