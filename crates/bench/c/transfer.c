/*
 * transfer ADDRESS send|write SIZE COUNT: round trips of a message, or RDMA writes with the send
 * queue kept full, on libibverbs. One thread drives both ends, and yields when a poll finds nothing.
 */
#include <sched.h>

#include "rdmacm.h"

enum { SERVER, CLIENT };

static struct ibv_qp *qps[2];
static struct ibv_mr *mrs[2];
static struct ibv_cq *cq;
static unsigned size;

static void complete(void)
{
	struct ibv_wc completion;
	int found;

	while (!(found = ibv_poll_cq(cq, 1, &completion)))
		sched_yield();
	CHECK(found == 1 && completion.status == IBV_WC_SUCCESS);
}

static void post(int from, enum ibv_wr_opcode opcode)
{
	struct ibv_sge element = { (uintptr_t)mrs[from]->addr, size, mrs[from]->lkey };
	struct ibv_send_wr *refused, request = {
		.sg_list = &element, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)mrs[!from]->addr, mrs[!from]->rkey }
	};

	CHECK(!ibv_post_send(qps[from], &request, &refused));
}

static void round_trips(int count)
{
	for (int i = 0; i < count; i++) {
		for (int from = CLIENT; from >= SERVER; from--) {
			post_receive(qps[!from], mrs[!from], 0, size);
			post(from, IBV_WR_SEND);
			complete();
			complete();
		}
	}
}

static void writes(int count)
{
	for (int posted = 0, completed = 0; completed < count; completed++) {
		for (; posted < count && posted - completed < QUEUE_DEPTH; posted++)
			post(CLIENT, IBV_WR_RDMA_WRITE);
		complete();
	}
}

static void equip(int end, struct rdma_cm_id *id, struct ibv_pd *pd)
{
	create_qp(id, pd, cq, 0);
	qps[end] = id->qp;
	mrs[end] = ibv_reg_mr(pd, valloc(size), size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	CHECK(mrs[end]);
}

int main(int argc, char **argv)
{
	CHECK(argc == 5);
	struct sockaddr_in address = parse_address(argv[1]);
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener = listen_on(channel, address), *id;
	struct ibv_pd *pd = ibv_alloc_pd(listener->verbs);
	struct rdma_conn_param params = PARAMS;

	size = atoi(argv[3]);
	cq = ibv_create_cq(listener->verbs, 4 * QUEUE_DEPTH, NULL, NULL, 0);
	start_resolving(channel, address, rdma_get_local_addr(listener), NULL);
	CHECK(pd && next_event(channel, &id) == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_resolve_route(id, TIMEOUT_MS));
	CHECK(next_event(channel, &id) == RDMA_CM_EVENT_ROUTE_RESOLVED);
	equip(CLIENT, id, pd);
	CHECK(!rdma_connect(id, &params) && next_event(channel, &id) == RDMA_CM_EVENT_CONNECT_REQUEST);
	equip(SERVER, id, pd);
	CHECK(!rdma_accept(id, &params));
	for (int end = SERVER; end <= CLIENT; end++)
		CHECK(next_event(channel, &id) == RDMA_CM_EVENT_ESTABLISHED);
	time_rounds(strcmp(argv[2], "send") ? writes : round_trips, atoi(argv[4]));
}
