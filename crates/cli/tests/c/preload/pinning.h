/* The memory that mlx5 locks for its queues. Registering as much makes the kernel count it, and hold it to the limit. */

static struct pin {
    const void *queue;
    struct ibv_mr *mr;
} pins[2048];

/* create_cq */
static size_t completion_queue_len(int entries)
{
    return (size_t)power_of_two_from(entries + 1) * 64;
}

/* mlx5_calc_sq_size and mlx5_calc_rq_size. _sq_overhead leaves room to bind a memory window in each send. */
static size_t queue_pair_len(const struct ibv_qp_cap *cap)
{
    uint32_t ranges = 16 * cap->max_send_sge, data = 4 + cap->max_inline_data;
    uint32_t send_len = (192 + (ranges > data ? ranges : data) + 63) / 64 * 64;
    return power_of_two_from(cap->max_send_wr * send_len) +
           power_of_two_from(cap->max_recv_wr) * power_of_two_from(16 * cap->max_recv_sge);
}

static struct pin *pin_of(const void *queue)
{
    for (size_t at = 0; at < COUNT(pins); at++)
        if (pins[at].queue == queue)
            return &pins[at];
    return NULL;
}

/* Tells whether the limit allows it. */
static bool pin(struct ibv_context *raw, const void *queue, size_t len)
{
    struct context *context = context_of(raw);
    if (!context || !context->pinning)
        return true;
    void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr = (ibv_reg_mr)(context->pinning, memory, len, IBV_ACCESS_LOCAL_WRITE);
    if (!mr)
        return munmap(memory, len), false;
    pthread_mutex_lock(&lock);
    *pin_of(NULL) = (struct pin){ queue, mr };
    pthread_mutex_unlock(&lock);
    return true;
}

static void unpin(const void *queue)
{
    pthread_mutex_lock(&lock);
    struct pin *pin = pin_of(queue);
    struct ibv_mr *mr = pin ? pin->mr : NULL;
    if (pin)
        pin->queue = NULL;
    pthread_mutex_unlock(&lock);
    if (mr) {
        struct ibv_mr was = *mr;
        ibv_dereg_mr(mr);
        munmap(was.addr, was.length);
    }
}
