/*
 * items ADDRESS single-writes|batched-writes|messages|stream ROUNDS: small items, for callgrind to count. One
 * thread drives both ends. In each round it sends some items, sleeps, and collects them, so that nothing spins.
 */
#include <pthread.h>
#include <unistd.h>

#include <rdma/rsocket.h>

#include "pair.h"

enum { SIZE = 64, BURST = 8, BATCH = 32 };

static void rest(void)
{
	usleep(3000);
}

static inline uint64_t complete(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int found;

	while (!(found = ibv_poll_cq(cq, 1, &completion)))
		rest();
	CHECK(found == 1 && completion.status == IBV_WC_SUCCESS);
	return completion.wr_id;
}

static int single_writes(struct sockaddr_in address, int rounds)
{
	struct pair pair = connect_pair(address, QUEUE_DEPTH, SIZE);

	for (int round = 0; round < rounds; round++) {
		for (int i = 0; i < BURST; i++)
			post(&pair, CLIENT, IBV_WR_RDMA_WRITE, 0, SIZE);
		rest();
		for (int i = 0; i < BURST; i++)
			complete(pair.cq);
	}
	return rounds * BURST;
}

static int batched_writes(struct sockaddr_in address, int rounds)
{
	struct pair pair = connect_pair(address, BATCH, SIZE);
	static const size_t offsets[BATCH];

	for (int round = 0; round < rounds; round++) {
		post_writes(&pair, offsets, offsets, BATCH, SIZE);
		rest();
		complete(pair.cq);
	}
	return rounds * BATCH;
}

static void offer(struct pair *pair, size_t offset)
{
	struct ibv_mr *mr = pair->mrs[SERVER];
	struct ibv_sge element = { (uintptr_t)mr->addr + offset, SIZE, mr->lkey };
	struct ibv_recv_wr request = { .wr_id = offset + 1, .sg_list = &element, .num_sge = 1 }, *refused;

	CHECK(!ibv_post_recv(pair->qps[SERVER], &request, &refused));
}

/* Copies each message in, sends it, polls both completions, and posts the receive again. */
static int messages(struct sockaddr_in address, int rounds)
{
	struct pair pair = connect_pair(address, QUEUE_DEPTH, QUEUE_DEPTH * SIZE);
	char item[SIZE];

	memset(item, 1, SIZE);
	for (int i = 0; i < QUEUE_DEPTH; i++)
		offer(&pair, i * SIZE);
	for (int round = 0; round < rounds; round++) {
		for (int i = 0; i < BURST; i++) {
			memcpy((char *)pair.mrs[CLIENT]->addr + i * SIZE, item, SIZE);
			post(&pair, CLIENT, IBV_WR_SEND, i * SIZE, SIZE);
		}
		rest();
		for (int i = 0; i < 2 * BURST; i++) {
			uint64_t receive = complete(pair.cq);

			if (receive)
				offer(&pair, receive - 1);
		}
	}
	return rounds * BURST;
}

static void *accept_one(void *listener)
{
	return (void *)(intptr_t)raccept(*(int *)listener, NULL, NULL);
}

static int stream(struct sockaddr_in address, int rounds)
{
	int listener = rsocket(AF_INET, SOCK_STREAM, 0), client = rsocket(AF_INET, SOCK_STREAM, 0);
	socklen_t length = sizeof(address);
	char item[SIZE] = { 1 };
	pthread_t acceptor;
	void *accepted;

	CHECK(!rbind(listener, (struct sockaddr *)&address, length) && !rlisten(listener, 1));
	CHECK(!rgetsockname(listener, (struct sockaddr *)&address, &length));
	CHECK(!pthread_create(&acceptor, NULL, accept_one, &listener));
	CHECK(!rconnect(client, (struct sockaddr *)&address, length) && !pthread_join(acceptor, &accepted));
	int server = (intptr_t)accepted;

	for (int round = 0; round < rounds; round++) {
		for (int i = 0; i < BURST; i++)
			CHECK(rsend(client, item, SIZE, 0) == SIZE);
		rest();
		for (int i = 0; i < BURST; i++)
			CHECK(rrecv(server, item, SIZE, MSG_WAITALL) == SIZE);
	}
	return rounds * BURST;
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		int (*run)(struct sockaddr_in address, int rounds);
	} workloads[] = {
		{ "single-writes", single_writes }, { "batched-writes", batched_writes },
		{ "messages", messages }, { "stream", stream },
	};

	CHECK(argc == 4);
	for (size_t i = 0; i < sizeof(workloads) / sizeof(*workloads); i++) {
		if (!strcmp(argv[2], workloads[i].name))
			return printf("items %d\n", workloads[i].run(parse_address(argv[1]), atoi(argv[3]))) < 0;
	}
	return 2;
}
