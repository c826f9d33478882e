/*
 * floor ADDRESS IN_FLIGHT COUNT [MODE]: the work of connect.c with no library, in the fewest kernel
 * commands, each a write of its own on a blocking descriptor. For InfiniBand and RoCE. The modes:
 *
 *   reuse     Queue pairs are made beforehand, and reset instead of destroyed.
 *   poll      It waits in poll, on the device and an eventfd, as any wait that can be ended must.
 *   contract  It adds what librdmacm's interface promises: the device is known once the address is
 *             resolved, and a disconnect flushes the queue pair.
 */
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <rdma/rdma_user_cm.h>
#include <stdbool.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "bench.h"

/* libibverbs exports it, and installs no header for it. */
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from);

/* Sends the struct rdma_ucm_TYPE with these fields. Its reply, if it has one, takes OUT bytes. */
#define COMMAND(code, type, out, ...) \
	do { \
		struct { \
			struct rdma_ucm_cmd_hdr header; \
			struct rdma_ucm_##type body; \
		} message = { { RDMA_USER_CM_CMD_##code, sizeof(message.body), out }, { __VA_ARGS__ } }; \
		CHECK(write(cm, &message, sizeof(message)) == sizeof(message)); \
	} while (0)
#define QUERY(code, type, reply, ...) COMMAND(code, type, sizeof(reply), .response = (uintptr_t)&reply, __VA_ARGS__)

enum { ADDR_RESOLVED = 0, ROUTE_RESOLVED = 2, REQUEST = 4, RESPONSE = 5, ESTABLISHED = 9, DISCONNECTED = 10 };

struct end {
	__u32 id;
	bool is_client;
	struct ibv_qp *qp;
};

static int cm, in_flight, wakeup = -1;
static bool keeps_contract;
static struct __kernel_sockaddr_storage source, server;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp **spares;
static int spare_count, spares_taken;

static struct ibv_qp *create_qp(void)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0 }
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	CHECK(qp);
	return qp;
}

static struct end *new_end(bool is_client)
{
	struct end *end = malloc(sizeof(*end));

	CHECK(end);
	end->is_client = is_client;
	return end;
}

static struct end *create_id(void)
{
	struct end *end = new_end(true);

	QUERY(CREATE_ID, create_id, end->id, .uid = (uintptr_t)end, .ps = RDMA_PS_TCP, .qp_type = IBV_QPT_RC);
	return end;
}

/* The query is how a program learns which device the queue pair belongs on. */
static struct rdma_ucm_conn_param equip(struct end *end)
{
	struct rdma_ucm_query_route_resp route;

	QUERY(QUERY_ROUTE, query, route, .id = end->id);
	end->qp = spares ? spares[spares_taken++ % spare_count] : create_qp();
	return (struct rdma_ucm_conn_param){ .qp_num = end->qp->qp_num, .responder_resources = 16,
		.initiator_depth = 16, .flow_control = 1, .retry_count = 7, .rnr_retry_count = 7, .valid = 1 };
}

static void make_ready(struct end *end)
{
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ib_uverbs_qp_attr reply;
		struct ibv_qp_attr attributes;

		QUERY(INIT_QP_ATTR, init_qp_attr, reply, .id = end->id, .qp_state = state);
		ibv_copy_qp_attr_from_kern(&attributes, &reply);
		attributes.qp_state = state;
		CHECK(!ibv_modify_qp(end->qp, &attributes, reply.qp_attr_mask));
	}
}

static void destroy(struct end *end)
{
	struct ibv_qp_attr reset = { .qp_state = IBV_QPS_RESET };
	struct rdma_ucm_destroy_id_resp reply;

	CHECK(!(spares ? ibv_modify_qp(end->qp, &reset, IBV_QP_STATE) : ibv_destroy_qp(end->qp)));
	QUERY(DESTROY_ID, destroy_id, reply, .id = end->id);
	free(end);
}

static void churn(int count)
{
	struct rdma_ucm_event_resp event;
	struct rdma_ucm_query_route_resp route;
	struct rdma_ucm_conn_param params;

	for (int started = 0, finished = 0; finished < count;) {
		for (; started < count && started - finished < in_flight; started++) {
			__u32 id = create_id()->id;

			COMMAND(RESOLVE_ADDR, resolve_addr, 0, .id = id, .timeout_ms = TIMEOUT_MS, .src_addr = source,
				.dst_addr = server, .src_size = sizeof(struct sockaddr_in),
				.dst_size = sizeof(struct sockaddr_in));
		}
		if (wakeup >= 0)
			CHECK(poll((struct pollfd[]){ { cm, POLLIN, 0 }, { wakeup, POLLIN, 0 } }, 2, -1) == 1);
		QUERY(GET_EVENT, get_event, event);
		CHECK(!event.status);
		struct end *end = (struct end *)(uintptr_t)event.uid;

		switch (event.event) {
		case ADDR_RESOLVED:
			if (keeps_contract)
				QUERY(QUERY_ROUTE, query, route, .id = end->id);
			COMMAND(RESOLVE_ROUTE, resolve_route, 0, .id = end->id, .timeout_ms = TIMEOUT_MS);
			break;
		case ROUTE_RESOLVED:
			params = equip(end);
			COMMAND(CONNECT, connect, 0, .id = end->id, .conn_param = params);
			break;
		case REQUEST:
			end = new_end(false);
			end->id = event.id;
			params = equip(end);
			make_ready(end);
			COMMAND(ACCEPT, accept, 0, .id = end->id, .uid = (uintptr_t)end, .conn_param = params);
			break;
		case RESPONSE:
			make_ready(end);
			COMMAND(ACCEPT, accept, 0, .id = end->id);
			if (keeps_contract)
				CHECK(!ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
			COMMAND(DISCONNECT, disconnect, 0, .id = end->id);
			break;
		case ESTABLISHED:
			break;
		default:
			CHECK(event.event == DISCONNECTED);
			finished += end->is_client;
			destroy(end);
		}
	}
}

static struct ibv_context *open_device(int index)
{
	struct ibv_device **device = ibv_get_device_list(NULL);

	while (device && *device && ibv_get_device_index(*device) != index)
		device++;
	CHECK(device && *device);
	return ibv_open_device(*device);
}

int main(int argc, char **argv)
{
	struct rdma_ucm_query_route_resp route;

	CHECK(argc >= 4 && (cm = open("/dev/infiniband/rdma_cm", O_RDWR)) >= 0);
	struct sockaddr_in address = parse_address(argv[1]);
	int count = atoi(argv[3]);
	__u32 listener = create_id()->id;

	in_flight = atoi(argv[2]);
	memcpy(&source, &address, sizeof(address));
	COMMAND(BIND, bind, 0, .id = listener, .addr_size = sizeof(address), .addr = source);
	COMMAND(LISTEN, listen, 0, .id = listener);
	QUERY(QUERY_ROUTE, query, route, .id = listener);
	memcpy(&server, &route.src_addr, sizeof(address));

	struct ibv_context *device = open_device(route.ibdev_index);
	CHECK(device && (pd = ibv_alloc_pd(device)) && (cq = ibv_create_cq(device, 2 * QUEUE_DEPTH, NULL, NULL, 0)));
	const char *mode = argc > 4 ? argv[4] : "";

	keeps_contract = !strcmp(mode, "contract");
	if (!strcmp(mode, "poll"))
		CHECK((wakeup = eventfd(0, 0)) >= 0);
	if (!strcmp(mode, "reuse")) {
		CHECK(spares = calloc(2 * count, sizeof(*spares)));
		while (spare_count < 2 * count)
			spares[spare_count++] = create_qp();
	}
	time_rounds(churn, count);
}
