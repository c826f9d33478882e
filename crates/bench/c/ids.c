/*
 * ids ADDRESS memory COUNT: what librdmacm allocates for an idle id and for an event.
 * ids ADDRESS unfetched COUNT: the time to create, resolve and destroy ids whose events stay queued.
 */
#include <malloc.h>

#include "rdmacm.h"

enum { FIRST_PORT = 2000 };

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);

static long allocations;

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return __libc_calloc(count, size);
}

static double heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();

	return heap.uordblks + heap.hblkhd;
}

static void memory(struct rdma_event_channel *channel, struct rdma_cm_id *listener, int count)
{
	struct sockaddr *server = rdma_get_local_addr(listener);
	struct sockaddr_in source = *(struct sockaddr_in *)server;
	double before = heap_bytes();
	struct rdma_cm_id **ids = calloc(count, sizeof(*ids)), *id;

	for (int i = 0; i < count; i++)
		CHECK(!rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
	double bytes = heap_bytes() - before;

	source.sin_port = 0;
	for (int i = 0; i < count; i++)
		CHECK(!rdma_resolve_addr(ids[i], (struct sockaddr *)&source, server, TIMEOUT_MS));
	allocations = 0;
	for (int i = 0; i < count; i++)
		CHECK(next_event(channel, &id) == RDMA_CM_EVENT_ADDR_RESOLVED);
	printf("idle_id %f\nevent %f\n", bytes / count, (double)allocations / count);
}

static void unfetched(struct rdma_event_channel *channel, struct sockaddr_in source, int count)
{
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct rdma_cm_id **ids = calloc(count, sizeof(*ids)), *last;
	struct sockaddr_in peer = source;
	double start = microseconds();

	for (int i = 0; i < count; i++) {
		source.sin_port = htons(FIRST_PORT + i);
		ids[i] = start_resolving(channel, source, (struct sockaddr *)&peer, NULL);
	}
	/* Addresses resolve in order, so after this one's event all the others are queued. */
	start_resolving(other, peer, (struct sockaddr *)&peer, NULL);
	CHECK(next_event(other, &last) == RDMA_CM_EVENT_ADDR_RESOLVED);
	for (int i = 0; i < count; i++)
		CHECK(!rdma_destroy_id(ids[i]));
	printf("time %f\n", (microseconds() - start) / count);
}

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	struct sockaddr_in address = parse_address(argv[1]);
	struct rdma_event_channel *channel = rdma_create_event_channel();
	/* It also makes librdmacm open the device before anything is measured. */
	struct rdma_cm_id *listener = listen_on(channel, address);

	if (!strcmp(argv[2], "memory"))
		memory(channel, listener, atoi(argv[3]));
	else
		unfetched(channel, address, atoi(argv[3]));
}
