/*
 * rate ADDRESS singly|packed|round-trip SIZE COUNT: messages on libibverbs, as fast as C gets them.
 *
 *   singly      A send for each message: inline if it fits, in chains of 64 with one completion, and receives
 *               reposted in chains. One thread drives both ends, so it needs no credits and no hand-off.
 *   packed      The same, with as many messages in a send as fit 4 KiB, each behind its length.
 *   round-trip  A thread at each end, which sleeps until a message comes.
 */
#include <pthread.h>

#include "pair.h"

enum { CHAIN = 64, SLOT = 4096, INLINE = 512 };

static struct pair pair;
static unsigned size, to_a_send;
static char message[SLOT], copy[SLOT];

static char *slot(int end, int index)
{
	return (char *)pair.mrs[end]->addr + index * SLOT;
}

/* Receives land in the first slots, and sends leave from those behind them. */
static void offer(int end, int count)
{
	struct ibv_recv_wr requests[CHAIN], *refused;
	struct ibv_sge elements[CHAIN];

	for (int i = 0; i < count; i++) {
		elements[i] = (struct ibv_sge){ (uintptr_t)slot(end, i), SLOT, pair.mrs[end]->lkey };
		requests[i] = (struct ibv_recv_wr){ i, i + 1 < count ? &requests[i + 1] : NULL, &elements[i], 1 };
	}
	CHECK(!ibv_post_recv(pair.qps[end], requests, &refused));
}

static void send_chain(int end, const unsigned *lengths, int count, bool is_signalled)
{
	struct ibv_send_wr requests[CHAIN], *refused;
	struct ibv_sge elements[CHAIN];

	for (int i = 0; i < count; i++) {
		elements[i] = (struct ibv_sge){ (uintptr_t)slot(end, CHAIN + i), lengths[i], pair.mrs[end]->lkey };
		requests[i] = (struct ibv_send_wr){ .next = i + 1 < count ? &requests[i + 1] : NULL,
			.sg_list = &elements[i], .num_sge = 1, .opcode = IBV_WR_SEND,
			.send_flags = lengths[i] <= INLINE ? IBV_SEND_INLINE : 0 };
	}
	requests[count - 1].send_flags |= is_signalled ? IBV_SEND_SIGNALED : 0;
	CHECK(!ibv_post_send(pair.qps[end], requests, &refused));
}

/* Takes one to `most` completions, and sleeps if there is none. */
static int complete(int end, struct ibv_wc *completions, int most)
{
	struct ibv_cq *cq = pair.cqs[end];
	void *context;
	int found;

	while (!(found = ibv_poll_cq(cq, most, completions))) {
		CHECK(!ibv_req_notify_cq(cq, 0));
		if ((found = ibv_poll_cq(cq, most, completions)))
			break;
		CHECK(!ibv_get_cq_event(cq->channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
	}
	CHECK(found > 0 && completions[found - 1].status == IBV_WC_SUCCESS);
	return found;
}

static void one_way(int count)
{
	unsigned header = to_a_send > 1 ? sizeof(uint16_t) : 0, lengths[CHAIN];
	struct ibv_wc completions[CHAIN];

	for (int sent = 0, received = 0; received < count;) {
		int sends = 0;

		for (; sends < CHAIN && sent < count; sends++) {
			char *start = slot(CLIENT, CHAIN + sends), *end = start;

			for (unsigned i = 0; i < to_a_send && sent < count; i++, sent++, end += header + size) {
				*(uint16_t *)end = size;
				memcpy(end + header, message, size);
			}
			lengths[sends] = end - start;
		}
		offer(SERVER, sends);
		send_chain(CLIENT, lengths, sends, true);
		complete(CLIENT, completions, 1);
		while (sends > 0) {
			for (int found = complete(SERVER, completions, CHAIN), i = 0; i < found; i++, sends--) {
				char *next = slot(SERVER, completions[i].wr_id), *end = next + completions[i].byte_len;

				for (unsigned length; next < end; next += header + length, received++)
					memcpy(copy, next + header, length = header ? *(uint16_t *)next : size);
			}
		}
	}
	CHECK(copy[size - 1] == message[size - 1]);
}

static void say(int end)
{
	static _Thread_local unsigned sends;

	offer(end, 1);
	memcpy(slot(end, CHAIN), message, size);
	send_chain(end, &size, 1, ++sends % (CHAIN / 2) == 0);
}

static void hear(int end)
{
	struct ibv_wc completion;

	do
		complete(end, &completion, 1);
	while (completion.opcode != IBV_WC_RECV);
}

static void *echo(void *unused)
{
	for (;;) {
		hear(SERVER);
		say(SERVER);
	}
	return unused;
}

static void round_trips(int count)
{
	for (int i = 0; i < count; i++) {
		say(CLIENT);
		hear(CLIENT);
	}
}

int main(int argc, char **argv)
{
	pthread_t server;

	CHECK(argc == 5 && (size = atoi(argv[3])) > 0 && size <= SLOT);
	memset(message, 1, size);
	to_a_send = strcmp(argv[2], "packed") || size > SLOT / 2 ? 1 : SLOT / (size + sizeof(uint16_t));
	pair = connect_ends(parse_address(argv[1]), (struct ibv_qp_cap){ CHAIN, CHAIN, 1, 1, INLINE }, 2 * CHAIN * SLOT, true);
	if (strcmp(argv[2], "round-trip")) {
		time_rounds(one_way, atoi(argv[4]));
	} else {
		offer(SERVER, 1);
		CHECK(!pthread_create(&server, NULL, echo, NULL));
		time_rounds(round_trips, atoi(argv[4]));
	}
}
