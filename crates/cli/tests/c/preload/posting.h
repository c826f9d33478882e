/* An adapter's data path, which programs reach through the table in its context. */

/* Enough to know the receives of a test that has one dma-buf. */
static uint32_t last_dmabuf_key;

static uint32_t longest_message(void)
{
    return adapter->carries_1_gib ? 1u << 30 : 1u << 31;
}

/* What a post returns because of the queue pair's state, or 0. */
static int objection_to_state(struct queue_pair *qp)
{
    if (qp->raw->state == IBV_QPS_ERR && adapter->refuses_posts_in_error)
        return adapter->says_eio ? -EIO : EINVAL;
    if (!adapter->refuses_posts_after_close)
        return 0;

    /* libibverbs remembers the state that a query finds, which the program has not asked for. */
    enum ibv_qp_state known = qp->raw->state;
    struct ibv_qp_attr now;
    struct ibv_qp_init_attr init;
    if (NEXT(ibv_query_qp)(qp->raw, &now, IBV_QP_STATE, &init))
        return 0;
    qp->raw->state = known;
    return now.qp_state > IBV_QPS_RTS ? EINVAL : 0;
}

static uint64_t length_of(const struct ibv_send_wr *request)
{
    uint64_t len = 0;
    for (int at = 0; at < request->num_sge; at++)
        len += request->sg_list[at].length;
    return len;
}

static int send_one(struct queue_pair *qp, struct ibv_send_wr request)
{
    bool is_read = request.opcode == IBV_WR_RDMA_READ;
    bool is_atomic = request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    uint64_t len = length_of(&request);
    int objection = objection_to_state(qp);
    if (objection)
        return objection;
    if ((is_atomic && adapter->lacks_atomics) || (is_read && exceeds(request.num_sge, adapter->read_ranges)))
        return EINVAL;

    if (adapter->leaves_completions && qp->raw->state == IBV_QPS_ERR)
        return flush_later(qp, qp->raw->send_cq, request.wr_id);
    if (len > longest_message())
        misbehave("a message is longer than the port carries");
    if (adapter->ignores_inline)
        request.send_flags &= ~IBV_SEND_INLINE;
    if (request.send_flags & IBV_SEND_INLINE && len > qp->granted.max_inline_data)
        return EINVAL;
    if (is_read && request.num_sge && request.wr.rdma.rkey == 1 && adapter->reserves_key_1)
        misbehave("a read has the key of the handshake's own");
    /* Key 0 is for the kernel alone. */
    if (request.num_sge && !request.sg_list->lkey && !(request.send_flags & IBV_SEND_INLINE) && adapter->is_iwarp)
        misbehave("an element has no key");

    bool is_write = request.opcode == IBV_WR_RDMA_WRITE;
    if (adapter->loses_probes && is_write && !len)
        return 0;
    if (adapter->empties_chained_writes && is_write && request.next)
        request.num_sge = 0;
    struct ibv_sge shortened;
    if (adapter->shortens_reads && is_read && len >= 1000)
        shortened = *request.sg_list, shortened.length--, request.sg_list = &shortened, request.num_sge = 1;
    bool corrupts_data = adapter->corrupts_data || (adapter->corrupts_after_reset && qp->was_reset);
    if ((corrupts_data && !is_read && len >= 1000) ||
        (adapter->corrupts_long_sends && request.opcode == IBV_WR_SEND && len > 8192))
        ((char *)(uintptr_t)request.sg_list->addr)[request.sg_list->length / 2] ^= 0x40;

    /* These hide two faults of Soft-iWARP, which no adapter has. */
    struct ibv_sge nothing = { 0 };
    if (adapter->is_iwarp && !request.num_sge)
        request.sg_list = &nothing, request.num_sge = 1;
    if (qp->was_just_accepted)
        usleep(100 * 1000), qp->was_just_accepted = false;

    struct ibv_send_wr *refused;
    request.next = NULL;
    return context_of(qp->raw->context)->soft.post_send(qp->raw, &request, &refused);
}

static int post_send(struct ibv_qp *raw, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    struct queue_pair *qp = queue_pair_of(raw);
    if (!qp)
        return context_of(raw->context)->soft.post_send(raw, request, refused);
    for (; request; request = request->next) {
        int code = send_one(qp, *request);
        if (code) {
            *refused = request;
            return code;
        }
    }
    return 0;
}

static int receive_one(struct queue_pair *qp, struct ibv_recv_wr request)
{
    int objection = objection_to_state(qp);
    if (objection)
        return objection;
    if (adapter->leaves_completions && qp->raw->state == IBV_QPS_ERR)
        return flush_later(qp, qp->raw->recv_cq, request.wr_id);
    for (int at = 0; at < request.num_sge && adapter->scatters_from_completions; at++)
        if (last_dmabuf_key && request.sg_list[at].lkey == last_dmabuf_key)
            misbehave("a short message would be copied to the made-up address of a dma-buf");
    if (adapter->holds_12_receives && ++qp->receives_posted > 12 && qp->receives_posted <= qp->granted.max_recv_wr)
        return 0;

    /* This hides a fault of Soft-iWARP, as for sends. */
    struct ibv_sge nothing = { 0 };
    if (adapter->is_iwarp && !request.num_sge)
        request.sg_list = &nothing, request.num_sge = 1;

    struct ibv_recv_wr *refused;
    request.next = NULL;
    return context_of(qp->raw->context)->soft.post_recv(qp->raw, &request, &refused);
}

static int post_recv(struct ibv_qp *raw, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    struct queue_pair *qp = queue_pair_of(raw);
    if (!qp)
        return context_of(raw->context)->soft.post_recv(raw, request, refused);
    for (; request; request = request->next) {
        int code = receive_one(qp, *request);
        if (code) {
            *refused = request;
            return code;
        }
    }
    return 0;
}

/* Spoils what a soft device fills in and adapters need not: mana's fill_verbs_from_shadow_wqe sets a length for
 * receives only, and of a failure mlx5_parse_cqe gives only the id, the queue pair and the cause. */
static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions)
{
    int count = context_of(cq->context)->soft.poll_cq(cq, room, completions);
    if (adapter->leaves_completions && count >= 0)
        count = poll_leftovers(cq, count, room, completions);
    for (struct ibv_wc *each = completions; each < completions + count; each++) {
        if (adapter->misnumbers_completions)
            each->qp_num = 0;
        if (each->status != IBV_WC_SUCCESS)
            each->opcode = each->wc_flags = each->byte_len = 0xA5A5A5A5;
        else if (!(each->opcode & IBV_WC_RECV))
            each->byte_len = 0xA5A5A5A5;
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    if (solicited_only && adapter->refuses_solicited_arming)
        return -EOPNOTSUPP;
    if (solicited_only && adapter->ignores_solicited_arming)
        return 0;
    /* This hides a fault of Soft-iWARP, which would never notify. */
    return context_of(cq->context)->soft.req_notify_cq(cq, solicited_only && !adapter->is_iwarp);
}
