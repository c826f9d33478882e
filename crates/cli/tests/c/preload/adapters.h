/* How each adapter differs from a soft device, from the source of rdma-core's providers and of the kernel's
 * drivers. A limit that only firmware knows is left at 0, and stays the soft device's. */

#include <errno.h>
#include <stdbool.h>

enum inlining {
    REFUSES_MORE, /* EINVAL beyond the limit */
    GRANTS_LESS,  /* lowers the size to the limit, and succeeds */
    IGNORES_FLAG, /* echoes any size, and sends from the element's key all the same */
};

enum resetting {
    FROM_ANY_STATE,
    FROM_ERROR_ONLY,
    NOT_AT_ALL,    /* EINVAL */
    LEAVES_BROKEN, /* succeeds, and the next connection misbehaves */
};

enum ece { NO_ECE, QUERY_ONLY, FULL_ECE };
enum querying { ANSWERS, ANSWERS_ZEROS, UNSUPPORTED };

/* What the kernel's events say of the peer's read depths. */
enum depths {
    AS_SOFT_DEVICE,
    REPLY_SWAPPED,     /* relative to siw */
    REQUEST_OWN_IRD,   /* its own most, and no outbound depth */
    NEVER_NEGOTIATED,  /* its own most in a request, and zeros in a reply */
};

struct adapter {
    const char *name;
    unsigned driver; /* enum rdma_driver_id */
    bool is_iwarp;

    int queue_depth, send_ranges, receive_ranges, read_ranges, read_depth;
    bool lacks_atomics, lacks_shared_queues, lacks_datagrams, lacks_multicast, has_dmabuf;

    unsigned inline_limit;
    enum inlining inlining;
    unsigned least_inline_grant;
    /* Queue depths come back as the next power of two. */
    bool rounds_depths;
    int least_completions;
    /* The errno of any failure to make a completion queue. */
    int completion_queue_errno;

    enum resetting resetting;
    enum ece ece;
    enum querying querying;
    enum depths depths;
    /* The kernel finds another P_Key index once it knows the path. */
    bool has_partitions;

    /* What a post returns once this end has moved to the error state, and once the peer has closed. */
    int post_in_error, post_after_close;
    bool refuses_solicited_arming, refuses_atomic_access;
    /* Its handshake's own read has key 1 at both ends. To be safe, no other read may name that key. */
    bool reserves_key_1;

    bool corrupts_data, refuses_queue_pairs;
};

/* mlx5_calc_send_wqe: an element of 512 bytes, less headers. mlx5_calc_sq_size rounds both up. */
#define MLX5 .driver = 1, .inline_limit = 476, .least_inline_grant = 28, .rounds_depths = true, .has_dmabuf = true

/* irdma_ucreate_qp checks the inline size. irdma_query_device reports no atomics and no shared queues before
 * the third generation. irdma_modify_qp_roce and irdma_modify_qp have no way back to the reset state. */
#define IRDMA .driver = 9, .lacks_atomics = true, .lacks_shared_queues = true, .resetting = NOT_AT_ALL, \
              .has_dmabuf = true
/* irdma_sc_dev_init and icrdma_init_hw */
#define E810 IRDMA, .inline_limit = 101, .read_depth = 127

/* qelr_ctx_ops has no address handles. */
#define QEDR .driver = 11, .lacks_datagrams = true, .lacks_multicast = true

static const struct adapter ADAPTERS[] = {
    { "mlx5", MLX5, .ece = FULL_ECE },
    /* mlx5_query_ece always succeeds, and mlx5_set_ece gives EOPNOTSUPP unless the firmware has ECE. */
    { "mlx5_without_ece", MLX5, .ece = QUERY_ONLY },
    /* create_qp_ex takes 1024 inline bytes, and mlx4_set_sq_sizes rounds up. On InfiniBand, cma_ib_init_qp_attr
     * goes by the interface's partition and cm_init_qp_init_attr by the path's. */
    { "mlx4", .driver = 2, .inline_limit = 1024, .least_inline_grant = 28, .rounds_depths = true,
      .has_partitions = true },
    /* BNXT_RE_MAX_INLINE_SIZE; bnxt_re_query_device; bnxt_re_modify_qp keeps the rings' epochs in a reset. */
    { "bnxt_re", .driver = 6, .inline_limit = 96, .read_depth = 126, .lacks_multicast = true, .has_dmabuf = true,
      .resetting = LEAVES_BROKEN },
    { "irdma_e810_roce", E810 },
    /* irdma_send_cm_event */
    { "irdma_e810_iwarp", E810, .is_iwarp = true, .depths = REQUEST_OWN_IRD },
    /* i40iw_init_hw */
    { "irdma_x722", IRDMA, .is_iwarp = true, .depths = REQUEST_OWN_IRD, .inline_limit = 48, .send_ranges = 3,
      .receive_ranges = 3, .read_ranges = 1, .read_depth = 63 },
    /* c4iw_query_device; c4iw_create_qp grants T4_MAX_SEND_INLINE whatever is asked; c4iw_ib_query_qp;
     * connect_reply_upcall; c4iw_post_send and c4iw_post_receive test t4_wq_in_error, which a close sets;
     * poll_cq. */
    { "cxgb4", .driver = 4, .is_iwarp = true, .receive_ranges = 4, .read_ranges = 1, .read_depth = 32,
      .inline_limit = 280, .least_inline_grant = 280, .querying = ANSWERS_ZEROS, .depths = REPLY_SWAPPED,
      .post_in_error = EINVAL, .post_after_close = EINVAL, .reserves_key_1 = true, .resetting = LEAVES_BROKEN },
    /* ROCE_REQ_MAX_INLINE_DATA_SIZE; qelr_update_qp_state */
    { "qedr_roce", QEDR, .inline_limit = 256, .resetting = FROM_ERROR_ONLY },
    /* qed_iwarp_init_devinfo */
    { "qedr_iwarp", QEDR, .is_iwarp = true, .inline_limit = 128, .read_depth = 32, .resetting = LEAVES_BROKEN },
    /* erdma_query_device and erdma_qp_validate_cap; erdma_create_cq; erdma_post_send and erdma_post_recv;
     * erdma_modify_qp; erdma_cm_upcall */
    { "erdma", .driver = 19, .is_iwarp = true, .queue_depth = 8192, .send_ranges = 6, .receive_ranges = 1,
      .read_ranges = 1, .read_depth = 128, .inline_limit = 96, .lacks_shared_queues = true, .least_completions = 64,
      .completion_queue_errno = EIO, .post_in_error = -EIO, .resetting = LEAVES_BROKEN,
      .depths = NEVER_NEGOTIATED },
    /* get_max_inline_data lowers the size to the device's, which firmware sets: 32 stands for a small one. */
    { "hns", .driver = 12, .inline_limit = 32, .inlining = GRANTS_LESS, .rounds_depths = true,
      .lacks_multicast = true },
    /* mana_ib_post_send_request; mana_ib_post_send and mana_ib_post_recv; mana_arm_cq; mana_ib_query_device;
     * mana_ib_reg_user_mr; mana_ctx_ops has no query_qp, shared queues or address handles. */
    { "mana", .driver = 20, .inlining = IGNORES_FLAG, .post_in_error = EINVAL, .refuses_solicited_arming = true,
      .refuses_atomic_access = true, .lacks_atomics = true, .querying = UNSUPPORTED, .lacks_shared_queues = true,
      .lacks_datagrams = true, .lacks_multicast = true, .has_dmabuf = true },
    /* ionic_ctx_ops has no shared queues or multicast. */
    { "ionic", .driver = 21, .lacks_shared_queues = true, .lacks_multicast = true,
      .has_dmabuf = true },

    /* No adapters: a driver of the future with the worst of the above, and two that selftest must catch. */
    { "unknown", .driver = 1000, .inlining = IGNORES_FLAG, .resetting = LEAVES_BROKEN, .ece = QUERY_ONLY },
    { "corrupting", .driver = 14, .corrupts_data = true },
    { "refusing", .driver = 14, .refuses_queue_pairs = true },
};
