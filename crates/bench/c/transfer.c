/*
 * transfer ADDRESS send|write|scatter SIZE COUNT: round trips of a message, RDMA writes with the send queue kept
 * full, or chained writes of scattered blocks, on libibverbs. One thread drives both ends, and yields when a
 * poll finds nothing.
 */
#include <sched.h>

#include "pair.h"

static struct pair pair;
static unsigned size;

static void complete(void)
{
	struct ibv_wc completion;
	int found;

	while (!(found = ibv_poll_cq(pair.cq, 1, &completion)))
		sched_yield();
	CHECK(found == 1 && completion.status == IBV_WC_SUCCESS);
}

static void round_trips(int count)
{
	for (int i = 0; i < count; i++) {
		for (int from = CLIENT; from >= SERVER; from--) {
			post_receive(pair.qps[!from], pair.mrs[!from], 0, size);
			post(&pair, from, IBV_WR_SEND, 0, size);
			complete();
			complete();
		}
	}
}

static void writes(int count)
{
	for (int posted = 0, completed = 0; completed < count; completed++) {
		for (; posted < count && posted - completed < QUEUE_DEPTH; posted++)
			post(&pair, CLIENT, IBV_WR_RDMA_WRITE, 0, size);
		complete();
	}
}

/* Keeps two chains in flight. The blocks are shuffled as in src/transfer.rs. */
static void scatter(int count)
{
	size_t from[LONGEST_CHAIN], to[LONGEST_CHAIN];
	int in_flight = 0;

	for (int block = 0; block < count; in_flight++) {
		int length = 0;

		if (in_flight == 2) {
			complete();
			in_flight--;
		}
		for (; length < LONGEST_CHAIN && block < count; length++, block++) {
			from[length] = (size_t)block * 7 % count * size;
			to[length] = (size_t)block * 13 % count * size;
		}
		post_writes(&pair, from, to, length, size);
	}
	while (in_flight--)
		complete();
}

int main(int argc, char **argv)
{
	CHECK(argc == 5);
	struct sockaddr_in address = parse_address(argv[1]);
	int count = atoi(argv[4]);

	size = atoi(argv[3]);
	if (!strcmp(argv[2], "scatter")) {
		pair = connect_pair(address, 2 * LONGEST_CHAIN, (size_t)size * count);
		time_rounds(scatter, count);
	} else {
		pair = connect_pair(address, QUEUE_DEPTH, size);
		time_rounds(strcmp(argv[2], "send") ? writes : round_trips, count);
	}
}
