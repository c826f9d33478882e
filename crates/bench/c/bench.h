/* What the C workloads share. Like the Rust ones, each prints lines of a name and a number. */
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s:%d: %s: %s\n", __FILE__, __LINE__, #condition, strerror(errno)); \
			exit(1); \
		} \
	} while (0)

enum { ROUNDS = 3, TIMEOUT_MS = 60000, QUEUE_DEPTH = 16 };

static inline double microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* Runs a round to warm up, and then times each of the others. */
static inline void time_rounds(void (*round)(int count), int count)
{
	round(count);
	for (int i = 0; i < ROUNDS; i++) {
		double start = microseconds();

		round(count);
		printf("time %f\n", (microseconds() - start) / count);
	}
}

/* With port 0. */
static inline struct sockaddr_in parse_address(const char *text)
{
	struct addrinfo hints = { .ai_family = AF_INET, .ai_flags = AI_NUMERICHOST }, *found;

	CHECK(!getaddrinfo(text, NULL, &hints, &found));
	struct sockaddr_in address = *(struct sockaddr_in *)found->ai_addr;
	freeaddrinfo(found);
	return address;
}
