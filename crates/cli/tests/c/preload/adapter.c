/* Makes a soft device answer as the adapter that UCMA_ADAPTER describes: LD_PRELOAD=adapter.so.
 *
 * RoCE adapters take over Soft-RoCE devices, and iWARP ones Soft-iWARP. Where the adapter would refuse a
 * call, so does this. Where it would silently misbehave, this says so and aborts. Calls that are not here
 * go through common code in libibverbs, or the providers agree on them. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "adapters.h"

#define NEXT(function) \
    ({ \
        static __typeof__(function) *next; \
        next ? next : (next = dlsym(RTLD_NEXT, #function)); \
    })
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { PATH_PKEY_INDEX = 3, MELLANOX = 0x15b3, SOFT_IWARP_INLINE = 80, SOFT_ROCE_INLINE = 512 };

static struct adapter chosen;
static const struct adapter *const adapter = &chosen;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* An open device that is being disguised. */
static struct context {
    struct ibv_context *raw;
    struct ibv_context_ops soft;
    struct ibv_cq *cover;
    /* For the memory of queues. */
    struct ibv_pd *pinning;
} contexts[8];

static struct queue_pair {
    struct ibv_qp *raw;
    struct ibv_qp_cap granted;
    uint32_t ece;
    uint16_t pkey_index;
    unsigned receives_posted;
    bool was_reset, was_just_accepted, has_late_work;
} queue_pairs[1024];

static void misbehave(const char *how)
{
    fprintf(stderr, "%s would misbehave: %s\n", adapter->name, how);
    abort();
}

__attribute__((constructor)) static void choose_adapter(void)
{
    const char *row = getenv("UCMA_ADAPTER");
    if (!row || !parse_adapter(&chosen, row)) {
        fprintf(stderr, "UCMA_ADAPTER describes no adapter\n");
        abort();
    }
}

/* A program that looks its functions up in libibverbs gets this library, and through it the real one. */
void *dlopen(const char *file, int flags)
{
    Dl_info self;
    if (file && !strcmp(file, "libibverbs.so.1") && dladdr(contexts, &self))
        file = self.dli_fname;
    return NEXT(dlopen)(file, flags);
}

/* NULL finds a free entry. An entry is written only while nothing else can know its object. */
static struct context *context_of(const struct ibv_context *raw)
{
    for (size_t at = 0; at < COUNT(contexts); at++)
        if (contexts[at].raw == raw)
            return &contexts[at];
    return NULL;
}

static struct queue_pair *queue_pair_of(const struct ibv_qp *raw)
{
    for (size_t at = 0; at < COUNT(queue_pairs); at++)
        if (queue_pairs[at].raw == raw)
            return &queue_pairs[at];
    return NULL;
}

static void note_accept(uint32_t number)
{
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < COUNT(queue_pairs); at++)
        if (queue_pairs[at].raw && queue_pairs[at].raw->qp_num == number)
            queue_pairs[at].was_just_accepted = true;
    pthread_mutex_unlock(&lock);
}

static void *refuse(int cause)
{
    errno = cause;
    return NULL;
}

static bool exceeds(uint32_t value, uint32_t limit)
{
    return limit && value > limit;
}

static void lower(int *value, int limit)
{
    if (limit && *value > limit)
        *value = limit;
}

static uint32_t power_of_two_from(uint32_t value)
{
    return value < 2 ? value : 1u << (32 - __builtin_clz(value - 1));
}

#include "kernel.h"
#include "leftovers.h"
#include "pinning.h"
#include "posting.h"

/* Hides a fault of Soft-iWARP's provider, which no adapter has: a queue must lie across offset 0x90000. */
static struct ibv_cq *cover_bad_offset(struct ibv_context *raw)
{
    struct ibv_cq *filler = NEXT(ibv_create_cq)(raw, 16384, NULL, NULL, 0);
    struct ibv_cq *cover = NEXT(ibv_create_cq)(raw, 2048, NULL, NULL, 0);
    if (filler)
        ibv_destroy_cq(filler);
    return cover;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *raw = NEXT(ibv_open_device)(device);
    if (!raw || (device->transport_type == IBV_TRANSPORT_IWARP) != adapter->is_iwarp)
        return raw;

    struct ibv_cq *cover = adapter->is_iwarp ? cover_bad_offset(raw) : NULL;
    struct ibv_pd *pinning = adapter->pins_queues ? ibv_alloc_pd(raw) : NULL;
    pthread_mutex_lock(&lock);
    *context_of(NULL) = (struct context){ raw, raw->ops, cover, pinning };
    pthread_mutex_unlock(&lock);
    raw->ops.post_send = post_send;
    raw->ops.post_recv = post_recv;
    raw->ops.poll_cq = poll_cq;
    raw->ops.req_notify_cq = req_notify_cq;
    return raw;
}

int ibv_close_device(struct ibv_context *raw)
{
    struct context *context = context_of(raw);
    if (context) {
        if (context->cover)
            ibv_destroy_cq(context->cover);
        if (context->pinning)
            ibv_dealloc_pd(context->pinning);
        context->raw = NULL;
    }
    return NEXT(ibv_close_device)(raw);
}

int ibv_query_device(struct ibv_context *raw, struct ibv_device_attr *limits)
{
    int code = NEXT(ibv_query_device)(raw, limits);
    if (code || !context_of(raw))
        return code;

    snprintf(limits->fw_ver, sizeof limits->fw_ver, "imitated %s", adapter->name);
    limits->vendor_id = 0;
    lower(&limits->max_qp_wr, adapter->queue_depth);
    /* The kernel reports the smaller of the two. */
    lower(&limits->max_sge, adapter->send_ranges);
    lower(&limits->max_sge, adapter->receive_ranges);
    lower(&limits->max_sge_rd, adapter->read_ranges);
    lower(&limits->max_qp_rd_atom, adapter->read_depth);
    lower(&limits->max_qp_init_rd_atom, adapter->read_depth);
    if (adapter->lacks_atomics)
        limits->atomic_cap = IBV_ATOMIC_NONE;
    if (adapter->lacks_shared_queues)
        limits->max_srq = limits->max_srq_wr = limits->max_srq_sge = 0;
    if (adapter->lacks_multicast)
        limits->max_mcast_grp = 0;
    return 0;
}

int(ibv_query_port)(struct ibv_context *raw, uint8_t number, struct _compat_ibv_port_attr *port)
{
    int code = NEXT(ibv_query_port)(raw, number, port);
    /* Soft-RoCE may claim less than it carries. */
    if (!code && context_of(raw))
        ((struct ibv_port_attr *)port)->max_msg_sz = longest_message();
    return code;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *raw, int size, void *own, struct ibv_comp_channel *channel,
                             int vector)
{
    bool is_disguised = context_of(raw);
    if (is_disguised && adapter->makes_64_completions && size < 64)
        size = 64;
    /* An adapter's queue is locked memory, of at least 32 bytes an entry. */
    struct rlimit locked;
    if (is_disguised && !getrlimit(RLIMIT_MEMLOCK, &locked) && (rlim_t)size * 32 > locked.rlim_cur)
        return refuse(adapter->says_eio ? EIO : ENOMEM);
    struct ibv_cq *cq = NEXT(ibv_create_cq)(raw, size, own, channel, vector);
    if (cq && !pin(raw, cq, completion_queue_len(size)))
        return ibv_destroy_cq(cq), refuse(ENOMEM);
    return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    unpin(cq);
    forget_leftovers(cq);
    return NEXT(ibv_destroy_cq)(cq);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    if (context_of(pd->context) && adapter->lacks_shared_queues)
        return refuse(EOPNOTSUPP);
    return NEXT(ibv_create_srq)(pd, init);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *address)
{
    if (context_of(pd->context) && adapter->lacks_datagrams)
        return refuse(EOPNOTSUPP);
    return NEXT(ibv_create_ah)(pd, address);
}

int ibv_attach_mcast(struct ibv_qp *raw, const union ibv_gid *group, uint16_t lid)
{
    if (context_of(raw->context) && adapter->lacks_multicast)
        return EOPNOTSUPP;
    return NEXT(ibv_attach_mcast)(raw, group, lid);
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *memory, size_t len, int access)
{
    if (context_of(pd->context) && adapter->refuses_atomic_access && access & IBV_ACCESS_REMOTE_ATOMIC)
        return refuse(EINVAL);
    return NEXT(ibv_reg_mr)(pd, memory, len, access);
}

/* Any file that can be mapped stands in for a dma-buf. The mapping stays for good. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access)
{
    if (!context_of(pd->context) || !adapter->has_dmabuf)
        return refuse(EOPNOTSUPP);
    /* ib_uverbs_handler_UVERBS_METHOD_REG_DMABUF_MR */
    if ((offset ^ iova) % getpagesize())
        return refuse(EINVAL);
    char *memory = mmap(NULL, offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct ibv_mr *mr = memory == MAP_FAILED ? NULL : ibv_reg_mr_iova2(pd, memory + offset, len, iova, access);
    if (mr)
        last_dmabuf_key = mr->lkey;
    return mr;
}

/* Fills in what the adapter grants, or gives the errno with which it refuses. */
static int grant(struct ibv_qp_cap *cap)
{
    if (exceeds(cap->max_send_wr, adapter->queue_depth) || exceeds(cap->max_recv_wr, adapter->queue_depth) ||
        exceeds(cap->max_send_sge, adapter->send_ranges) || exceeds(cap->max_recv_sge, adapter->receive_ranges))
        return EINVAL;
    if (exceeds(cap->max_inline_data, adapter->inline_limit)) {
        if (!adapter->grants_less_inline)
            return EINVAL;
        cap->max_inline_data = adapter->inline_limit;
    }
    uint32_t least_inline = adapter->grants_all_inline ? adapter->inline_limit : adapter->grants_28_inline ? 28 : 0;
    if (cap->max_inline_data < least_inline)
        cap->max_inline_data = least_inline;
    if (adapter->rounds_depths) {
        cap->max_send_wr = power_of_two_from(cap->max_send_wr);
        cap->max_recv_wr = power_of_two_from(cap->max_recv_wr);
    }
    /* The soft device has to carry it. */
    uint32_t most_inline = adapter->is_iwarp ? SOFT_IWARP_INLINE : SOFT_ROCE_INLINE;
    if (cap->max_inline_data > most_inline)
        cap->max_inline_data = most_inline;
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    if (!context_of(pd->context))
        return NEXT(ibv_create_qp)(pd, init);
    if (adapter->refuses_queue_pairs)
        return refuse(EOVERFLOW); /* irdma_alloc_rsrc */
    if (init->qp_type == IBV_QPT_UD && adapter->lacks_datagrams)
        return refuse(EOPNOTSUPP);
    struct ibv_qp_init_attr soft = *init;
    int cause = grant(&soft.cap);
    if (cause)
        return refuse(cause);

    struct ibv_qp_cap granted = soft.cap;
    struct ibv_qp *raw = NEXT(ibv_create_qp)(pd, &soft);
    if (raw && !pin(pd->context, raw, queue_pair_len(&init->cap)))
        return ibv_destroy_qp(raw), refuse(ENOMEM);
    if (raw) {
        init->cap = granted;
        note_use(raw);
        pthread_mutex_lock(&lock);
        *queue_pair_of(NULL) = (struct queue_pair){ .raw = raw, .granted = granted, .ece = adapter->sets_ece };
        pthread_mutex_unlock(&lock);
    }
    return raw;
}

int ibv_destroy_qp(struct ibv_qp *raw)
{
    if (queue_pair_of(raw) && adapter->leaves_completions)
        note_end(queue_pair_of(raw));
    unpin(raw);
    pthread_mutex_lock(&lock);
    struct queue_pair *qp = queue_pair_of(raw);
    if (qp)
        qp->raw = NULL;
    pthread_mutex_unlock(&lock);
    return adapter->outlives_destroy ? 0 : NEXT(ibv_destroy_qp)(raw);
}

static int check_reset(struct queue_pair *qp)
{
    enum ibv_qp_state from = qp->raw->state;
    if (adapter->refuses_reset || (adapter->resets_from_error_only && from != IBV_QPS_ERR && from != IBV_QPS_RESET))
        return EINVAL;
    if (adapter->leaves_completions)
        note_end(qp);
    qp->was_reset = true;
    return 0;
}

int ibv_modify_qp(struct ibv_qp *raw, struct ibv_qp_attr *attributes, int mask)
{
    struct queue_pair *qp = queue_pair_of(raw);
    if (!qp)
        return NEXT(ibv_modify_qp)(raw, attributes, mask);
    if ((mask & IBV_QP_MAX_QP_RD_ATOMIC && exceeds(attributes->max_rd_atomic, adapter->read_depth)) ||
        (mask & IBV_QP_MAX_DEST_RD_ATOMIC && exceeds(attributes->max_dest_rd_atomic, adapter->read_depth)))
        return EINVAL;

    struct ibv_qp_attr soft = *attributes;
    if (mask & IBV_QP_PKEY_INDEX && adapter->has_partitions) {
        qp->pkey_index = attributes->pkey_index;
        soft.pkey_index = 0;
    }
    enum ibv_qp_state state = mask & IBV_QP_STATE ? attributes->qp_state : IBV_QPS_UNKNOWN;
    if (state == IBV_QPS_RESET && check_reset(qp))
        return EINVAL;
    if (state == IBV_QPS_INIT && qp->was_reset && adapter->breaks_in_reset)
        misbehave("a queue pair is used again after a reset");
    if (state == IBV_QPS_RTR)
        note_use(raw);
    if (state == IBV_QPS_RTR && raw->qp_type == IBV_QPT_RC && adapter->has_partitions &&
        qp->pkey_index != PATH_PKEY_INDEX)
        misbehave("a queue pair is connected in the wrong partition");
    bool keeps_rights = adapter->keeps_rights || !adapter->revokes_rights;
    if ((state == IBV_QPS_ERR && adapter->ignores_error_state) || (mask == IBV_QP_ACCESS_FLAGS && keeps_rights))
        return 0;
    return NEXT(ibv_modify_qp)(raw, &soft, mask);
}

int ibv_query_qp(struct ibv_qp *raw, struct ibv_qp_attr *attributes, int mask, struct ibv_qp_init_attr *init)
{
    struct queue_pair *qp = queue_pair_of(raw);
    if (qp && adapter->lacks_query)
        return EOPNOTSUPP;
    int code = NEXT(ibv_query_qp)(raw, attributes, mask, init);
    if (!code && qp) {
        attributes->cap = init->cap = qp->granted;
        if (adapter->queries_zeros)
            *attributes = (struct ibv_qp_attr){ .qp_state = attributes->qp_state };
    }
    return code;
}

int ibv_query_ece(struct ibv_qp *raw, struct ibv_ece *ece)
{
    struct queue_pair *qp = queue_pair_of(raw);
    if (!qp || !adapter->queries_ece)
        return EOPNOTSUPP;
    *ece = (struct ibv_ece){ .vendor_id = MELLANOX, .options = qp->ece };
    return 0;
}

int ibv_set_ece(struct ibv_qp *raw, struct ibv_ece *ece)
{
    struct queue_pair *qp = queue_pair_of(raw);
    if (qp && adapter->queries_ece && (ece->comp_mask || ece->vendor_id != MELLANOX))
        return errno = EINVAL;
    if (!qp || !adapter->sets_ece)
        return errno = EOPNOTSUPP;
    qp->ece = ece->options;
    return 0;
}
