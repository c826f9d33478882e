/* Two connected queue pairs on one device, with some memory at each end. */
#include <stdbool.h>

#include "rdmacm.h"

enum { SERVER, CLIENT, LONGEST_CHAIN = 32 };

struct pair {
	struct ibv_qp *qps[2];
	struct ibv_mr *mrs[2];
	/* That of both ends, and that of each. If the ends sleep, each has its own, with a channel. */
	struct ibv_cq *cq, *cqs[2];
};

static inline void equip(struct pair *pair, int end, struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_cap cap,
			 size_t size)
{
	int entries = cap.max_send_wr + cap.max_recv_wr;
	struct ibv_cq *cq = pair->cq ?: ibv_create_cq(id->verbs, entries, NULL, ibv_create_comp_channel(id->verbs), 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = cap };

	CHECK(cq && !rdma_create_qp(id, pd, &init));
	pair->cqs[end] = cq;
	pair->qps[end] = id->qp;
	pair->mrs[end] = ibv_reg_mr(pd, valloc(size), size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	CHECK(pair->mrs[end]);
}

static inline struct pair connect_ends(struct sockaddr_in address, struct ibv_qp_cap cap, size_t size, bool sleep)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener = listen_on(channel, address), *id;
	struct ibv_pd *pd = ibv_alloc_pd(listener->verbs);
	struct rdma_conn_param params = PARAMS;
	struct pair pair = { .cq = sleep ? NULL : ibv_create_cq(listener->verbs, 4 * QUEUE_DEPTH, NULL, NULL, 0) };

	start_resolving(channel, address, rdma_get_local_addr(listener), NULL);
	CHECK(pd && next_event(channel, &id) == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_resolve_route(id, TIMEOUT_MS));
	CHECK(next_event(channel, &id) == RDMA_CM_EVENT_ROUTE_RESOLVED);
	equip(&pair, CLIENT, id, pd, cap, size);
	CHECK(!rdma_connect(id, &params) && next_event(channel, &id) == RDMA_CM_EVENT_CONNECT_REQUEST);
	equip(&pair, SERVER, id, pd, cap, size);
	CHECK(!rdma_accept(id, &params));
	for (int end = SERVER; end <= CLIENT; end++)
		CHECK(next_event(channel, &id) == RDMA_CM_EVENT_ESTABLISHED);
	return pair;
}

static inline struct pair connect_pair(struct sockaddr_in address, unsigned send_depth, size_t size)
{
	return connect_ends(address, (struct ibv_qp_cap){ send_depth, QUEUE_DEPTH, 1, 1, 0 }, size, false);
}

static inline void post(struct pair *pair, int from, enum ibv_wr_opcode opcode, size_t offset, unsigned size)
{
	struct ibv_mr *near = pair->mrs[from], *far = pair->mrs[!from];
	struct ibv_sge element = { (uintptr_t)near->addr + offset, size, near->lkey };
	struct ibv_send_wr *refused, request = {
		.sg_list = &element, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)far->addr, far->rkey }
	};

	CHECK(!ibv_post_send(pair->qps[from], &request, &refused));
}

/* One chain of writes by the client, of which only the last is signalled. */
static inline void post_writes(struct pair *pair, const size_t *from, const size_t *to, int count, unsigned size)
{
	struct ibv_mr *near = pair->mrs[CLIENT], *far = pair->mrs[SERVER];
	struct ibv_send_wr requests[LONGEST_CHAIN], *refused;
	struct ibv_sge elements[LONGEST_CHAIN];

	for (int i = 0; i < count; i++) {
		elements[i] = (struct ibv_sge){ (uintptr_t)near->addr + from[i], size, near->lkey };
		requests[i] = (struct ibv_send_wr){
			.wr_id = i, .next = &requests[i + 1], .sg_list = &elements[i], .num_sge = 1,
			.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)far->addr + to[i], far->rkey }
		};
	}
	requests[count - 1].next = NULL;
	requests[count - 1].send_flags = IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(pair->qps[CLIENT], requests, &refused));
}
