/* Prints what rdma-core's headers say about the structs and numbers that the kernel's do not have. */
#include <endian.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include <infiniband/ib.h>
#include <infiniband/sa.h>
#include <infiniband/verbs.h>

#define SHOW(expression) printf("%s = %zu\n", #expression, (size_t)(expression))
#define SHOW_FIELD(name) \
	SHOW(offsetof(struct sockaddr_ib, name)), SHOW(sizeof(((struct sockaddr_ib *)0)->name))

/* A record in which every field has a value of its own, and every selector is set. */
static void show_path(void)
{
	enum { EXACTLY = 2 << 6 };
	struct ibv_path_record path = {
		.dlid = htobe16(3),
		.slid = htobe16(4),
		.pkey = htobe16(0x8005),
		.flowlabel_hoplimit = htobe32(0x60006 << 8 | 7),
		.tclass = 8,
		.qosclass_sl = htobe16(0xfff << 4 | 9),
		.mtu = EXACTLY | IBV_MTU_2048,
		.rate = EXACTLY | 11,
		.packetlifetime = EXACTLY | 12,
	};
	memset(&path.dgid, 1, sizeof(path.dgid));
	memset(&path.sgid, 2, sizeof(path.sgid));

	printf("path");
	for (size_t at = 0; at < sizeof(path); at++)
		printf(" %u", ((unsigned char *)&path)[at]);
	printf("\n");
}

int main(void)
{
	SHOW(sizeof(struct sockaddr_ib));
	SHOW_FIELD(sib_family);
	SHOW_FIELD(sib_pkey);
	SHOW_FIELD(sib_flowinfo);
	SHOW_FIELD(sib_addr);
	SHOW_FIELD(sib_sid);
	SHOW_FIELD(sib_sid_mask);
	SHOW_FIELD(sib_scope_id);
	SHOW(IBV_QPT_RC);
	SHOW(IBV_QPT_UC);
	SHOW(IBV_QPT_UD);
	SHOW(IBV_QPT_XRC_SEND);
	SHOW(IBV_QPT_XRC_RECV);
	SHOW(IBV_QPS_RESET);
	SHOW(IBV_QPS_INIT);
	SHOW(IBV_QPS_RTR);
	SHOW(IBV_QPS_RTS);
	SHOW(IBV_QPS_SQD);
	SHOW(IBV_QPS_SQE);
	SHOW(IBV_QPS_ERR);
	show_path();
	return 0;
}
