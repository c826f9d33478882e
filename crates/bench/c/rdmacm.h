/* What the workloads on librdmacm share. */
#include <rdma/rdma_cma.h>

#include "bench.h"

/* The defaults of ucma's Params. */
static const struct rdma_conn_param PARAMS = {
	.responder_resources = 16, .initiator_depth = 16, .flow_control = 1, .retry_count = 7, .rnr_retry_count = 7
};

static inline struct rdma_cm_id *listen_on(struct rdma_event_channel *channel, struct sockaddr_in address)
{
	struct rdma_cm_id *listener;

	CHECK(channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 0));
	return listener;
}

static inline struct rdma_cm_id *start_resolving(struct rdma_event_channel *channel, struct sockaddr_in source,
						 struct sockaddr *peer, void *context)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, context, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, (struct sockaddr *)&source, peer, TIMEOUT_MS));
	return id;
}

/* Fetches and acknowledges an event that reports no failure. */
static inline enum rdma_cm_event_type next_event(struct rdma_event_channel *channel, struct rdma_cm_id **id)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(channel, &event) && !event->status);
	enum rdma_cm_event_type kind = event->event;
	*id = event->id;
	rdma_ack_cm_event(event);
	return kind;
}

static inline void create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_cq *cq, unsigned max_inline)
{
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, max_inline }
	};

	CHECK(cq && !rdma_create_qp(id, pd, &init));
}

static inline void post_receive(struct ibv_qp *qp, struct ibv_mr *mr, size_t offset, unsigned length)
{
	struct ibv_sge element = { (uintptr_t)mr->addr + offset, length, mr->lkey };
	struct ibv_recv_wr request = { .sg_list = &element, .num_sge = 1 }, *refused;

	CHECK(!ibv_post_recv(qp, &request, &refused));
}
