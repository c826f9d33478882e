/* The adapter to imitate. UCMA_ADAPTER has its row of crates/sim/src/adapters.txt, which names the source of each
 * quirk, and perhaps faults behind that. */

#include <errno.h>
#include <stdbool.h>

#define QUIRKS(X) \
    X(lacks_atomics) X(lacks_shared_queues) X(lacks_datagrams) X(lacks_multicast) X(lacks_query) X(has_dmabuf) \
    X(grants_less_inline)        /* lowers the size to the limit, where others give EINVAL */ \
    X(grants_28_inline) X(grants_all_inline) /* even if less is asked for */ \
    X(ignores_inline)            /* echoes any size, and sends from the element's key all the same */ \
    X(rounds_depths)             /* to the next power of two */ \
    X(makes_64_completions)      /* at least */ \
    X(pins_queues)               /* as much memory as mlx5 does */ \
    X(carries_1_gib)             /* in one message */ \
    X(says_eio)                  /* of any failure to make a completion queue, and of a post in the error state */ \
    X(resets_from_error_only) X(refuses_reset) \
    X(breaks_in_reset)           /* succeeds, and the next connection misbehaves */ \
    X(queries_ece) X(sets_ece) X(queries_zeros) \
    X(swaps_reply_depths)        /* relative to siw */ \
    X(requests_own_depth)        /* a request's event has its own most, and no outbound depth */ \
    X(negotiates_no_depths)      /* its own most in a request, and zeros in a reply */ \
    X(has_partitions)            /* the kernel finds another P_Key index once it knows the path */ \
    X(refuses_posts_in_error) X(refuses_posts_after_close) X(refuses_solicited_arming) X(refuses_atomic_access) \
    X(reserves_key_1)            /* for its handshake's own read, at both ends */ \
    X(scatters_from_completions) /* the processor copies a short message to the receive's address */ \
    X(leaves_completions)        /* which point to their queue pair, even once that is destroyed or reset */ \
    X(revokes_rights)            /* of a connected queue pair; the others are taken to keep them */ \
    X(ignores_rights) X(lends_pages) /* as Soft-iWARP itself does */

/* No adapter has these. `ucma selftest` must catch each. */
#define FAULTS(X) \
    X(refuses_queue_pairs) \
    X(corrupts_data)             /* of 1,000 bytes or more, in sends and writes */ \
    X(corrupts_long_sends)       /* of more than 8 KiB */ \
    X(corrupts_after_reset)      /* as corrupts_data */ \
    X(shortens_reads)            /* of 1,000 bytes or more */ \
    X(empties_chained_writes)    /* all but the last of a post */ \
    X(loses_probes)              /* takes an empty write, and does nothing */ \
    X(holds_12_receives)         /* and forgets those that are posted beyond them at first */ \
    X(misnumbers_completions)    /* they name no queue pair */ \
    X(loses_rejection_data) X(loses_disconnects) X(ignores_solicited_arming) \
    X(ignores_error_state) X(keeps_rights) X(outlives_destroy)

#define FIELD(name) bool name;

struct adapter {
    char name[32];
    unsigned driver;
    bool is_iwarp;
    int queue_depth, send_ranges, receive_ranges, read_ranges, read_depth;
    unsigned inline_limit;
    QUIRKS(FIELD)
    FAULTS(FIELD)
};

static bool set_quirk(struct adapter *adapter, const char *word)
{
#define SET(name) \
    if (!strcmp(word, #name)) \
        return adapter->name = true;
    QUIRKS(SET)
    FAULTS(SET)
    return false;
}

static bool parse_adapter(struct adapter *adapter, const char *row)
{
    char word[32];
    int len;
    if (sscanf(row, "%31s %*s %u %31s %d %d %d %d %d %u%n", adapter->name, &adapter->driver, word,
               &adapter->queue_depth, &adapter->send_ranges, &adapter->receive_ranges, &adapter->read_ranges,
               &adapter->read_depth, &adapter->inline_limit, &len) != 9)
        return false;
    adapter->is_iwarp = !strcmp(word, "iwarp");
    for (row += len; sscanf(row, "%31s%n", word, &len) == 1; row += len)
        if (!set_quirk(adapter, word))
            return false;
    return true;
}
