/* A provider whose completions point to their queue pair, on a device that takes its time to flush. */

#include <time.h>

enum { FLUSH_MICROSECONDS = 1000 };

/* The completions of work that was posted in the error state, which soft devices do not always flush. */
static struct late {
    struct ibv_cq *cq;
    struct ibv_wc completion;
    uint64_t due;
} late[64];

/* The latest queue pairs that were destroyed or reset. */
static struct destroyed {
    struct ibv_cq *cq;
    uint32_t number;
    bool had_late_work;
} destroyed[256];
static size_t destroyed_count;

static uint64_t microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000ull + now.tv_nsec / 1000;
}

static int flush_later(struct queue_pair *qp, struct ibv_cq *cq, uint64_t id)
{
    struct ibv_wc completion = { .wr_id = id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->raw->qp_num };
    pthread_mutex_lock(&lock);
    qp->has_late_work = true;
    struct late *place = late;
    while (place < late + COUNT(late) && place->cq)
        place++;
    if (place < late + COUNT(late))
        *place = (struct late){ cq, completion, microseconds() + FLUSH_MICROSECONDS };
    pthread_mutex_unlock(&lock);
    return place < late + COUNT(late) ? 0 : -ENOMEM;
}

static void note_end(struct queue_pair *qp)
{
    struct ibv_qp *raw = qp->raw;
    pthread_mutex_lock(&lock);
    destroyed[destroyed_count++ % COUNT(destroyed)] = (struct destroyed){ raw->send_cq, raw->qp_num, qp->has_late_work };
    destroyed[destroyed_count++ % COUNT(destroyed)] = (struct destroyed){ raw->recv_cq, raw->qp_num, qp->has_late_work };
    qp->has_late_work = false;
    pthread_mutex_unlock(&lock);
}

/* A number comes back after a reset, and on Soft-iWARP at once after a destroy. */
static void note_use(struct ibv_qp *qp)
{
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < COUNT(destroyed); at++)
        if (destroyed[at].number == qp->qp_num)
            destroyed[at].cq = NULL;
    pthread_mutex_unlock(&lock);
}

static void forget_leftovers(struct ibv_cq *cq)
{
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < COUNT(late); at++)
        if (late[at].cq == cq)
            late[at].cq = NULL;
    for (size_t at = 0; at < COUNT(destroyed); at++)
        if (destroyed[at].cq == cq)
            destroyed[at].cq = NULL;
    pthread_mutex_unlock(&lock);
}

/* Adds late completions to the `count` of the soft device, checks them all, and gives their number.
 *
 * An adapter flushes in order. Here late work can overtake the soft device's flush, so only its own completion counts. */
static int poll_leftovers(struct ibv_cq *cq, int count, int room, struct ibv_wc *completions)
{
    int first_late = count;
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < COUNT(late) && count < room; at++)
        if (late[at].cq == cq && late[at].due <= microseconds())
            completions[count++] = late[at].completion, late[at].cq = NULL;
    for (int each = 0; each < count; each++)
        for (size_t at = 0; at < COUNT(destroyed); at++)
            if (destroyed[at].cq == cq && destroyed[at].number == completions[each].qp_num &&
                (each >= first_late || !destroyed[at].had_late_work))
                misbehave("a completion is polled after its queue pair was destroyed or reset");
    pthread_mutex_unlock(&lock);
    return count;
}
