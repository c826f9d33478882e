/*
 * With librdmacm, this program never ends. deadlock.rs takes the same steps, and does.
 *
 *     cc deadlock.c -o deadlock -lrdmacm && ./deadlock 192.0.2.1
 *
 * rdma_destroy_id waits until every event of the id is acknowledged. Here the waiting thread holds
 * the event itself. In a larger program, it holds a lock that the event's thread needs.
 */
#include <arpa/inet.h>
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	struct sockaddr_in peer = { .sin_family = AF_INET, .sin_port = htons(7471) };
	struct rdma_event_channel *channel;
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	if (argc != 2 || inet_pton(AF_INET, argv[1], &peer.sin_addr) != 1)
		errx(2, "give the IPv4 address of an RDMA device");
	setlinebuf(stdout);

	if (!(channel = rdma_create_event_channel()) || rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ||
	    rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 2000) || rdma_get_cm_event(channel, &event))
		err(1, "cannot resolve %s", argv[1]);

	printf("holding %s, destroying its id\n", rdma_event_str(event->event));
	rdma_destroy_id(id);
	rdma_ack_cm_event(event);
	puts("done");
	return 0;
}
