/*
 * connect ADDRESS IN_FLIGHT COUNT [full]: sets up and tears down connections with librdmacm, both
 * ends in one thread. Each end makes a queue pair. With "full" it also makes the rest of what a
 * Connection has: a completion channel and queue, and registered buffers with receives posted.
 */
#include <stdbool.h>

#include "rdmacm.h"

enum { BUFFERS = QUEUE_DEPTH + 2, BUFFER_SIZE = 4096, MAX_INLINE = 64 };

struct end {
	bool is_client;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
};

static struct rdma_event_channel *channel;
static struct rdma_cm_id *listener;
static struct sockaddr_in source;
static struct ibv_pd *pd;
static struct ibv_cq *shared_cq;
static int in_flight;
static bool is_full;

static struct end *new_end(bool is_client)
{
	struct end *end = malloc(sizeof(*end));

	CHECK(end);
	end->is_client = is_client;
	return end;
}

static void equip(struct rdma_cm_id *id)
{
	struct end *end = id->context;

	if (!is_full)
		return create_qp(id, pd, shared_cq, 0);
	struct ibv_comp_channel *completions = ibv_create_comp_channel(id->verbs);
	CHECK(completions);
	end->cq = ibv_create_cq(id->verbs, 2 * QUEUE_DEPTH, NULL, completions, 0);
	create_qp(id, pd, end->cq, MAX_INLINE);
	end->mr = ibv_reg_mr(pd, malloc(BUFFERS * BUFFER_SIZE), BUFFERS * BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE);
	CHECK(end->mr);
	for (int i = 0; i < QUEUE_DEPTH; i++)
		post_receive(id->qp, end->mr, i * BUFFER_SIZE, BUFFER_SIZE);
}

static void destroy(struct rdma_cm_id *id)
{
	struct end *end = id->context;

	rdma_destroy_qp(id);
	CHECK(!rdma_destroy_id(id));
	if (is_full) {
		struct ibv_comp_channel *completions = end->cq->channel;
		void *memory = end->mr->addr;

		CHECK(!ibv_dereg_mr(end->mr) && !ibv_destroy_cq(end->cq) && !ibv_destroy_comp_channel(completions));
		free(memory);
	}
	free(end);
}

static void churn(int count)
{
	struct rdma_conn_param params = PARAMS;
	struct rdma_cm_id *id;

	for (int started = 0, finished = 0; finished < count;) {
		for (; started < count && started - finished < in_flight; started++)
			start_resolving(channel, source, rdma_get_local_addr(listener), new_end(true));
		enum rdma_cm_event_type kind = next_event(channel, &id);
		struct end *end = id->context;

		switch (kind) {
		case RDMA_CM_EVENT_ADDR_RESOLVED:
			CHECK(!rdma_resolve_route(id, TIMEOUT_MS));
			break;
		case RDMA_CM_EVENT_ROUTE_RESOLVED:
			equip(id);
			CHECK(!rdma_connect(id, &params));
			break;
		case RDMA_CM_EVENT_CONNECT_REQUEST:
			id->context = new_end(false);
			equip(id);
			CHECK(!rdma_accept(id, &params));
			break;
		case RDMA_CM_EVENT_ESTABLISHED:
			CHECK(!end->is_client || !rdma_disconnect(id));
			break;
		default:
			CHECK(kind == RDMA_CM_EVENT_DISCONNECTED);
			finished += end->is_client;
			destroy(id);
		}
	}
}

int main(int argc, char **argv)
{
	CHECK(argc >= 4);
	source = parse_address(argv[1]);
	in_flight = atoi(argv[2]);
	is_full = argc > 4;
	channel = rdma_create_event_channel();
	listener = listen_on(channel, source);
	CHECK(pd = ibv_alloc_pd(listener->verbs));
	shared_cq = ibv_create_cq(listener->verbs, 2 * QUEUE_DEPTH, NULL, NULL, 0);
	time_rounds(churn, atoi(argv[3]));
}
