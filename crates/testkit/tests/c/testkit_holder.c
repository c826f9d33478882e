/* Listens on ADDRESS PORT with one object of each kind, from a thread, until its input closes. */
#include <netdb.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			perror(#condition); \
			exit(1); \
		} \
	} while (0)

static void *hold(void *address)
{
	static char memory[64];
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(id, address));
	struct ibv_cq *cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0);
	struct ibv_qp_init_attr qp = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 }
	};
	struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
	CHECK(cq && pd && ibv_create_qp(pd, &qp) && ibv_reg_mr(pd, memory, sizeof(memory), 0));
	CHECK(!rdma_listen(id, 1));
	getchar();
	return NULL;
}

int main(int argc, char **argv)
{
	struct addrinfo *found;
	pthread_t thread;

	CHECK(argc == 3 && !getaddrinfo(argv[1], argv[2], NULL, &found));
	CHECK(!pthread_create(&thread, NULL, hold, found->ai_addr));
	CHECK(!pthread_join(thread, NULL));
	fputs("the thread has ended\n", stderr);
	getchar();
	return 0;
}
