/*
 * reads ADDRESS SIZE COUNT: chained RDMA reads of scattered blocks, on libibverbs. It keeps two chains in flight,
 * and sleeps until one completes. The blocks are shuffled as in src/rails.rs.
 */
#include "pair.h"

static struct pair pair;
static struct ibv_mr *source;
static unsigned size;

static void complete(void)
{
	struct ibv_wc completion;
	struct ibv_cq *cq = pair.cqs[CLIENT];
	void *context;
	int found;

	while (!(found = ibv_poll_cq(cq, 1, &completion))) {
		CHECK(!ibv_get_cq_event(cq->channel, &cq, &context) && !ibv_req_notify_cq(cq, 0));
		ibv_ack_cq_events(cq, 1);
	}
	CHECK(found == 1 && completion.status == IBV_WC_SUCCESS);
}

static void reads(int count)
{
	struct ibv_send_wr requests[LONGEST_CHAIN], *refused;
	struct ibv_sge elements[LONGEST_CHAIN];
	struct ibv_mr *sink = pair.mrs[CLIENT];
	int in_flight = 0;

	for (int block = 0; block < count; in_flight++) {
		int i = 0;

		if (in_flight == 2) {
			complete();
			in_flight--;
		}
		for (; i < LONGEST_CHAIN && block < count; i++, block++) {
			size_t from = (size_t)block * 7 % count * size, to = (size_t)block * 13 % count * size;

			elements[i] = (struct ibv_sge){ (uintptr_t)sink->addr + to, size, sink->lkey };
			requests[i] = (struct ibv_send_wr){
				.next = &requests[i + 1], .sg_list = &elements[i], .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
				.wr.rdma = { (uintptr_t)source->addr + from, source->rkey }
			};
		}
		requests[i - 1].next = NULL;
		requests[i - 1].send_flags = IBV_SEND_SIGNALED;
		CHECK(!ibv_post_send(pair.qps[CLIENT], requests, &refused));
	}
	while (in_flight--)
		complete();
}

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	struct ibv_qp_cap cap = { 2 * LONGEST_CHAIN, 1, 1, 1, 0 };
	int count = atoi(argv[3]);

	size = atoi(argv[2]);
	pair = connect_ends(parse_address(argv[1]), cap, (size_t)size * count, true);
	source = ibv_reg_mr(pair.mrs[SERVER]->pd, pair.mrs[SERVER]->addr, (size_t)size * count, IBV_ACCESS_REMOTE_READ);
	CHECK(source && !ibv_req_notify_cq(pair.cqs[CLIENT], 0));
	time_rounds(reads, count);
}
