/* The kernel's part of an adapter: its driver id over netlink, and the connection manager's answers. */

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_user_cm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum { DRIVER_RXE = 14, DRIVER_SIW = 18 };
enum { EVENT_CONNECT_REQUEST = 4, EVENT_REJECTED = 8, EVENT_ESTABLISHED = 9, EVENT_DISCONNECTED = 10 };

/* libibverbs reads netlink with recvmsg, and so still finds the soft device's provider. */
ssize_t recv(int fd, void *buffer, size_t room, int flags)
{
    ssize_t len = NEXT(recv)(fd, buffer, room, flags);
    const struct nlmsghdr *header = buffer;
    if (len < NLMSG_HDRLEN || header->nlmsg_len != len ||
        header->nlmsg_type != RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV))
        return len;

    for (ssize_t at = NLMSG_HDRLEN; at < len;) {
        struct nlattr *attribute = (struct nlattr *)((char *)buffer + at);
        uint32_t *value = (uint32_t *)(attribute + 1);
        if (attribute->nla_type == RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID &&
            *value == (adapter->is_iwarp ? DRIVER_SIW : DRIVER_RXE))
            *value = adapter->driver;
        at += NLA_ALIGN(attribute->nla_len);
    }
    return len;
}

static bool is_connection_manager(int fd)
{
    static dev_t device;
    struct stat status;
    if (!device && stat("/dev/infiniband/rdma_cm", &status) == 0)
        device = status.st_rdev;
    return fstat(fd, &status) == 0 && S_ISCHR(status.st_mode) && status.st_rdev == device;
}

/* The kernel passes a driver's inbound depth as `initiator_depth`, and its outbound one as the other. */
static void report_depths(struct rdma_ucm_event_resp *event)
{
    struct rdma_ucm_conn_param *conn = &event->param.conn;
    uint8_t inbound = conn->initiator_depth, outbound = conn->responder_resources;
    bool is_request = event->event == EVENT_CONNECT_REQUEST, is_reply = event->event == EVENT_ESTABLISHED;

    if (adapter->swaps_reply_depths && is_reply)
        conn->initiator_depth = outbound, conn->responder_resources = inbound;
    if (adapter->requests_own_depth && is_request)
        conn->initiator_depth = adapter->read_depth, conn->responder_resources = 0;
    if (adapter->negotiates_no_depths && (is_request || is_reply))
        conn->initiator_depth = conn->responder_resources = is_request ? adapter->read_depth : 0;
}

/* Edits the answer to a command that has succeeded. */
static void after_command(const void *message)
{
    const struct rdma_ucm_cmd_hdr *header = message;
    const void *body = header + 1;

    if (header->cmd == RDMA_USER_CM_CMD_GET_EVENT) {
        struct rdma_ucm_event_resp *event = (void *)(uintptr_t)((const struct rdma_ucm_get_event *)body)->response;
        report_depths(event);
        if (adapter->loses_rejection_data && event->event == EVENT_REJECTED)
            event->param.conn.private_data_len = 0;
        /* No id has that cookie. A server that dies before it has seen the client's confirmation rejects it. */
        if (adapter->loses_disconnects && (event->event >= EVENT_DISCONNECTED || event->event == EVENT_REJECTED))
            event->uid = UINT64_MAX;
    } else if (header->cmd == RDMA_USER_CM_CMD_INIT_QP_ATTR && adapter->has_partitions) {
        struct ib_uverbs_qp_attr *answer = (void *)(uintptr_t)((const struct rdma_ucm_init_qp_attr *)body)->response;
        /* Only the answer that knows the path grants any access. */
        if (answer->qp_attr_mask & IBV_QP_PKEY_INDEX && answer->qp_access_flags)
            answer->pkey_index = PATH_PKEY_INDEX;
    }
}

static void before_command(const void *message)
{
    const struct rdma_ucm_cmd_hdr *header = message;
    if (header->cmd == RDMA_USER_CM_CMD_ACCEPT && adapter->is_iwarp)
        note_accept(((const struct rdma_ucm_accept *)(header + 1))->conn_param.qp_num);
}

ssize_t write(int fd, const void *message, size_t len)
{
    bool is_command = len >= sizeof(struct rdma_ucm_cmd_hdr) && is_connection_manager(fd);
    if (is_command)
        before_command(message);
    ssize_t written = NEXT(write)(fd, message, len);
    if (is_command && written > 0)
        after_command(message);
    return written;
}

/* Each vector is a command. */
ssize_t writev(int fd, const struct iovec *vectors, int count)
{
    ssize_t written = NEXT(writev)(fd, vectors, count);
    if (written > 0 && is_connection_manager(fd))
        for (ssize_t left = written; left > 0; left -= vectors++->iov_len)
            after_command(vectors->iov_base);
    return written;
}
