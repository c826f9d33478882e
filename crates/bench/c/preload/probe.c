/*
 * Preloaded into a workload, this counts its calls to the kernel and prints the totals at exit. If
 * PROBE_DELAY_US is set, creating and modifying a queue pair sleep that long, as on an adapter
 * whose firmware does the work. It sits below libibverbs, so it sees C and Rust programs alike.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../bench.h"

static _Atomic long cm_writes, modifies, delays, delayed_us;
static long delay_us;
static struct stat cm;

/* The clock of an idle guest follows the host's, and a busy host would stretch every delay. */
static void *never_idle(void *unused)
{
	CHECK(!sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){ 0 }));
	for (;;)
		__asm__ volatile(".rept 200; nop; .endr");
	return unused;
}

__attribute__((constructor)) static void start(void)
{
	const char *delay = getenv("PROBE_DELAY_US");
	pthread_t spinner;

	delay_us = delay ? atol(delay) : 0;
	CHECK(!stat("/dev/infiniband/rdma_cm", &cm));
	if (delay_us)
		CHECK(!prctl(PR_SET_TIMERSLACK, 1) && !pthread_create(&spinner, NULL, never_idle, NULL));
}

__attribute__((destructor)) static void report(void)
{
	printf("cm_writes %ld\nmodifies %ld\n", cm_writes, modifies);
	if (delays)
		printf("delay %ld\n", delayed_us / delays);
}

static void count_write(int fd)
{
	struct stat file;

	cm_writes += !delay_us && !fstat(fd, &file) && S_ISCHR(file.st_mode) && file.st_rdev == cm.st_rdev;
}

ssize_t write(int fd, const void *bytes, size_t length)
{
	count_write(fd);
	return syscall(SYS_write, fd, bytes, length);
}

ssize_t writev(int fd, const struct iovec *vectors, int count)
{
	count_write(fd);
	return syscall(SYS_writev, fd, vectors, count);
}

/* Whether the request carries this command of the older, write-based interface. */
static bool invokes(const struct ib_uverbs_ioctl_hdr *request, unsigned command)
{
	if (request->object_id != UVERBS_OBJECT_DEVICE || request->method_id != UVERBS_METHOD_INVOKE_WRITE)
		return false;
	for (int i = 0; i < request->num_attrs; i++) {
		if (request->attrs[i].attr_id == UVERBS_ATTR_WRITE_CMD)
			return (request->attrs[i].data & IB_USER_VERBS_CMD_COMMAND_MASK) == command;
	}
	return false;
}

static void observe(const struct ib_uverbs_ioctl_hdr *request)
{
	bool is_modify = invokes(request, IB_USER_VERBS_CMD_MODIFY_QP);
	bool is_create = invokes(request, IB_USER_VERBS_CMD_CREATE_QP) ||
			 (request->object_id == UVERBS_OBJECT_QP && request->method_id == UVERBS_METHOD_QP_CREATE);

	modifies += is_modify;
	if (delay_us && (is_modify || is_create)) {
		double start = microseconds();

		usleep(delay_us);
		delayed_us += (long)(microseconds() - start);
		delays++;
	}
}

int ioctl(int fd, unsigned long code, ...)
{
	va_list arguments;

	va_start(arguments, code);
	void *argument = va_arg(arguments, void *);
	va_end(arguments);
	if (code == RDMA_VERBS_IOCTL)
		observe(argument);
	return syscall(SYS_ioctl, fd, code, argument);
}
