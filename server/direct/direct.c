#include "server/direct/direct.h"

#include <errno.h>
#include <stdlib.h>

#include "common/threads.h"
#include "server/direct/loop.h"

enum { MAX_LOOPS = 8 };
/* After the grace: for a loop's next tick, and for the cancelled calls to end. */
#define CANCEL_WAIT (2 * SECOND)

struct direct {
    struct direct_context context;
    struct loop loops[MAX_LOOPS];
    size_t loop_count;
    size_t next_loop; /* For the acceptor's thread. */
};

/* In turn, so that the connections of one large copy are served side by side. */
static int serve(void *context, struct connection_table *table, struct connection *connection)
{
    struct direct *direct = context;
    struct loop *loop = &direct->loops[direct->next_loop];
    direct->next_loop = (direct->next_loop + 1) % direct->loop_count;
    return loop_add(loop, table, connection) ? 0 : ENOMEM;
}

static void wake_loops(struct direct *direct)
{
    for (size_t i = 0; i < direct->loop_count; i++)
        inbox_wake(&direct->loops[i].inbox);
}

static void review(void *context)
{
    struct direct *direct = context;
    direct->context.review_count++;
    wake_loops(direct);
}

gpupool_error *direct_start(struct node *node, struct rpc_server_config *config,
                            struct direct **out)
{
    struct direct *direct = calloc(1, sizeof *direct);
    *out = direct;
    if (!direct)
        return error_no_memory();
    direct->context.node = node;
    direct->context.counters = config->connections;
    direct->context.report_connection = config->report_connection;
    TRY(spin_read_setting(&direct->context.may_spin));
    size_t wanted = min_u64(processor_count(), MAX_LOOPS);
    for (; direct->loop_count < wanted; direct->loop_count++)
        TRY(loop_start(&direct->loops[direct->loop_count], &direct->context));
    config->direct = (struct rpc_direct_hook){.context = direct, .serve = serve, .review = review};
    return NULL;
}

void direct_begin_stop(struct direct *direct, uint64_t grace)
{
    if (!direct)
        return;
    direct->context.stop_deadline = monotonic_ns() + grace;
    wake_loops(direct);
}

bool direct_await_stop(struct direct *direct)
{
    for (size_t i = 0; direct && i < direct->loop_count; i++)
        if (!loop_join(&direct->loops[i], direct->context.stop_deadline + CANCEL_WAIT))
            return false;
    return true;
}

void direct_free(struct direct *direct)
{
    for (size_t i = 0; direct && i < direct->loop_count; i++)
        loop_destroy(&direct->loops[i]);
    free(direct);
}
