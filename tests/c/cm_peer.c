/*
 * One end of a connection on the stock librdmacm, for tests/conformance/differential.rs.
 *
 * Each line of input is a scenario:
 *
 *     server|client IP PORT REJECTS INITIATOR RESPONDER RETRIES RNR_RETRIES TOS ACK_TIMEOUT
 *
 * A server prints "listening PORT", and later "established". A connected client waits for the word
 * "go" before it sends. Both ends then print "transcript: ...", with what they saw.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition), exit(1)))

enum { TIMEOUT_MS = 45000, TEXT_SIZE = 16 };

struct scenario {
	char role[8], ip[64], port[8];
	int rejects;
	struct rdma_conn_param params;
	uint8_t tos, ack_timeout;
};

/* All in one region. `where` is how the client tells the server of `text`. */
static struct {
	struct {
		uint64_t address, key;
	} where;
	char text[TEXT_SIZE], reply[TEXT_SIZE];
} memory;

static char transcript[2048];
static struct rdma_event_channel *channel;

__attribute__((format(printf, 1, 2))) static void note(const char *format, ...)
{
	size_t used = strlen(transcript);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(transcript + used, sizeof(transcript) - used, format, arguments);
	va_end(arguments);
}

/* The last value that librdmacm gave each attribute. Drivers report too few of them back. */
static struct ibv_qp_attr applied;
static int applied_mask;

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	int (*real)(struct ibv_qp *, struct ibv_qp_attr *, int) = dlsym(RTLD_NEXT, "ibv_modify_qp");

#define KEEP(bit, field) applied.field = mask & (bit) ? attr->field : applied.field
	KEEP(IBV_QP_STATE, qp_state);
	KEEP(IBV_QP_ACCESS_FLAGS, qp_access_flags);
	KEEP(IBV_QP_PKEY_INDEX, pkey_index);
	KEEP(IBV_QP_PORT, port_num);
	KEEP(IBV_QP_AV, ah_attr);
	KEEP(IBV_QP_PATH_MTU, path_mtu);
	KEEP(IBV_QP_TIMEOUT, timeout);
	KEEP(IBV_QP_RETRY_CNT, retry_cnt);
	KEEP(IBV_QP_RNR_RETRY, rnr_retry);
	KEEP(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
	KEEP(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
	KEEP(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	applied_mask |= mask;
	return real(qp, attr, mask);
}

static void note_attributes(void)
{
	const struct ibv_ah_attr *av = &applied.ah_attr;
	char gid[INET6_ADDRSTRLEN];

	note("mask %#x state %d access %u pkey %d port %d mtu %d; ", applied_mask, applied.qp_state,
	     applied.qp_access_flags, applied.pkey_index, applied.port_num, applied.path_mtu);
	note("timeout %d retries %d rnr %d rnr-timer %d initiator %d responder %d; ", applied.timeout,
	     applied.retry_cnt, applied.rnr_retry, applied.min_rnr_timer, applied.max_rd_atomic,
	     applied.max_dest_rd_atomic);
	note("to %s global %d source %d hops %d class %d sl %d rate %d; ",
	     inet_ntop(AF_INET6, &av->grh.dgid, gid, sizeof(gid)), av->is_global, av->grh.sgid_index,
	     av->grh.hop_limit, av->grh.traffic_class, av->sl, av->static_rate);
}

static void note_data(const char *what, const struct rdma_conn_param *conn)
{
	note("%s %d \"%.*s\"; ", what, conn->private_data_len, conn->private_data_len,
	     conn->private_data ? (const char *)conn->private_data : "");
}

static struct rdma_cm_event *next_event(void)
{
	struct rdma_cm_event *event;

	CHECK(!rdma_get_cm_event(channel, &event));
	return event;
}

static void expect(enum rdma_cm_event_type kind)
{
	struct rdma_cm_event *event = next_event();

	CHECK(event->event == kind);
	rdma_ack_cm_event(event);
}

static struct rdma_cm_id *create_id(struct scenario *scenario)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	if (scenario->tos)
		CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &scenario->tos, 1));
	if (scenario->ack_timeout)
		CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &scenario->ack_timeout, 1));
	return id;
}

static struct ibv_mr *create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = { .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_mr *region;

	CHECK(!rdma_create_qp(id, NULL, &init));
	CHECK(region = ibv_reg_mr(id->pd, &memory, sizeof(memory), access));
	return region;
}

static void complete(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &completion)))
		usleep(1000);
	CHECK(count == 1 && completion.status == IBV_WC_SUCCESS);
}

static void destroy(struct rdma_cm_id *id, struct ibv_mr *region)
{
	rdma_destroy_qp(id);
	CHECK(!ibv_dereg_mr(region));
	CHECK(!rdma_destroy_id(id));
}

static void set_private_data(struct scenario *scenario, const char *text)
{
	scenario->params.private_data = text;
	scenario->params.private_data_len = strlen(text);
}

static void talk_to_server(struct rdma_cm_id *id, struct ibv_mr *region)
{
	char word[8];

	CHECK(scanf("%7s", word) == 1 && !strcmp(word, "go"));
	note_attributes();
	memory.where.address = htobe64((uintptr_t)memory.text);
	memory.where.key = htobe64(region->rkey);
	CHECK(!rdma_post_send(id, NULL, &memory.where, sizeof(memory.where), region, 0));
	complete(id->send_cq);
	complete(id->recv_cq);
	note("holds \"%.16s\"; got \"%.16s\"; ", memory.text, memory.reply);

	CHECK(!rdma_disconnect(id));
	expect(RDMA_CM_EVENT_DISCONNECTED);
	note("disconnected");
}

static void run_client(struct scenario *scenario, struct sockaddr *address)
{
	struct rdma_cm_id *id = create_id(scenario);
	struct rdma_cm_event *event;
	struct ibv_mr *region;

	CHECK(!rdma_resolve_addr(id, NULL, address, TIMEOUT_MS));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, TIMEOUT_MS));
	expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
	region = create_qp(id);
	strcpy(memory.text, "client's memory");
	CHECK(!rdma_post_recv(id, NULL, memory.reply, TEXT_SIZE, region));

	set_private_data(scenario, "from the client");
	if (rdma_connect(id, &scenario->params)) {
		note("failed with errno %d", errno);
	} else if ((event = next_event())->event == RDMA_CM_EVENT_ESTABLISHED) {
		note_data("response", &event->param.conn);
		rdma_ack_cm_event(event);
		talk_to_server(id, region);
	} else {
		note("event %d status %d; ", event->event, event->status);
		note_data("rejection", &event->param.conn);
		rdma_ack_cm_event(event);
	}
	destroy(id, region);
}

static void talk_to_client(struct rdma_cm_id *id, struct ibv_mr *region, bool reads)
{
	uint64_t address;
	uint32_t key;

	complete(id->recv_cq);
	address = be64toh(memory.where.address);
	key = be64toh(memory.where.key);
	if (reads) {
		CHECK(!rdma_post_read(id, NULL, memory.text, TEXT_SIZE, region, 0, address, key));
		complete(id->send_cq);
		note("read \"%.16s\"; ", memory.text);
	}
	strcpy(memory.text, "server's memory");
	CHECK(!rdma_post_write(id, NULL, memory.text, TEXT_SIZE, region, 0, address, key));
	complete(id->send_cq);
	/* The client may disconnect before this send completes. */
	strcpy(memory.reply, "written");
	CHECK(!rdma_post_send(id, NULL, memory.reply, TEXT_SIZE, region, 0));

	expect(RDMA_CM_EVENT_DISCONNECTED);
	note("disconnected");
}

static void run_server(struct scenario *scenario, struct sockaddr *address)
{
	struct rdma_cm_id *listener = create_id(scenario), *id;
	struct rdma_cm_event *event;
	struct rdma_conn_param *offer;
	struct ibv_mr *region;

	CHECK(!rdma_bind_addr(listener, address));
	CHECK(!rdma_listen(listener, 1));
	printf("listening %d\n", be16toh(rdma_get_src_port(listener)));

	event = next_event();
	CHECK(event->event == RDMA_CM_EVENT_CONNECT_REQUEST);
	id = event->id;
	offer = &event->param.conn;
	note_data("request", offer);
	note("offers initiator %d responder %d retries %d rnr %d flow %d srq %d; ", offer->initiator_depth,
	     offer->responder_resources, offer->retry_count, offer->rnr_retry_count, offer->flow_control,
	     offer->srq);
	rdma_ack_cm_event(event);

	if (scenario->rejects) {
		CHECK(!rdma_reject(id, "busy", 4));
		CHECK(!rdma_destroy_id(id));
	} else {
		region = create_qp(id);
		CHECK(!rdma_post_recv(id, NULL, &memory.where, sizeof(memory.where), region));
		set_private_data(scenario, "from the server");
		CHECK(!rdma_accept(id, &scenario->params));
		expect(RDMA_CM_EVENT_ESTABLISHED);
		puts("established");
		note_attributes();
		talk_to_client(id, region, scenario->params.initiator_depth);
		destroy(id, region);
	}
	CHECK(!rdma_destroy_id(listener));
}

int main(void)
{
	const struct addrinfo numeric = { .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV };
	struct scenario scenario = { .params.flow_control = 1 };
	struct rdma_conn_param *params = &scenario.params;
	struct addrinfo *address;

	setlinebuf(stdout);
	CHECK(channel = rdma_create_event_channel());
	while (scanf("%7s %63s %7s %d %hhu %hhu %hhu %hhu %hhu %hhu", scenario.role, scenario.ip, scenario.port,
		     &scenario.rejects, &params->initiator_depth, &params->responder_resources,
		     &params->retry_count, &params->rnr_retry_count, &scenario.tos, &scenario.ack_timeout) == 10) {
		transcript[0] = applied_mask = 0;
		memset(&applied, 0, sizeof(applied));
		memset(&memory, 0, sizeof(memory));

		CHECK(!getaddrinfo(scenario.ip, scenario.port, &numeric, &address));
		(strcmp(scenario.role, "server") ? run_client : run_server)(&scenario, address->ai_addr);
		freeaddrinfo(address);
		printf("transcript: %s\n", transcript);
	}
	return 0;
}
