#include "client/src/calls/transport/direct/pool.h"

#include <string.h>

#include "client/src/calls/transport/direct/dial.h"

/* So that something in between which answers nothing but gRPC costs little. */
#define LONGEST_DIAL (2 * SECOND)
/* After each failure it waits twice as long before it tries again. */
#define FIRST_PAUSE (100 * MILLISECOND)
#define LONGEST_PAUSE (5 * MINUTE)

void direct_pool_init(struct direct_pool *pool, const struct rpc_peer *peer, bool is_on,
                      bool may_spin)
{
    *pool = (struct direct_pool){.peer = peer,
                                 .is_on = is_on,
                                 .may_spin = may_spin,
                                 .may_send_token = may_send_token_to(peer)};
    pthread_mutex_init(&pool->lock, NULL);
}

void direct_pool_destroy(struct direct_pool *pool)
{
    direct_pool_close_idle(pool);
    INVARIANT(pool->count == 0);
    pthread_mutex_destroy(&pool->lock);
}

/* NULL if there is none. */
static struct direct_connection *take_idle(struct direct_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct direct_connection *connection = pool->idle_count ? pool->idle[--pool->idle_count] : NULL;
    pthread_mutex_unlock(&pool->lock);
    return connection;
}

void direct_pool_give(struct direct_pool *pool, struct direct_connection *connection)
{
    pthread_mutex_lock(&pool->lock);
    INVARIANT(pool->idle_count < pool->count);
    pool->idle[pool->idle_count++] = connection;
    pthread_mutex_unlock(&pool->lock);
}

void direct_pool_drop(struct direct_pool *pool, struct direct_connection *connection)
{
    direct_connection_free(connection);
    pthread_mutex_lock(&pool->lock);
    SUBTRACT(pool->count, 1);
    pthread_mutex_unlock(&pool->lock);
}

void direct_pool_close_idle(struct direct_pool *pool)
{
    for (struct direct_connection *idle = take_idle(pool); idle; idle = take_idle(pool))
        direct_pool_drop(pool, idle);
}

/* ---- New connections ---- */

static bool begin_dial(struct direct_pool *pool, uint64_t now)
{
    pthread_mutex_lock(&pool->lock);
    bool may_dial = now >= pool->paused_until && pool->count < MAX_POOLED_CONNECTIONS;
    if (may_dial)
        pool->count++;
    pthread_mutex_unlock(&pool->lock);
    return may_dial;
}

static void end_dial(struct direct_pool *pool, enum dial_result result)
{
    uint64_t now = monotonic_ns();
    pthread_mutex_lock(&pool->lock);
    if (result != DIAL_CONNECTED)
        SUBTRACT(pool->count, 1);
    pool->is_only_grpc = result == DIAL_ONLY_GRPC;
    /* Where nothing listens, gRPC would do no better, and trying costs little. */
    if (result == DIAL_CONNECTED || result == DIAL_NOBODY)
        pool->pause = 0;
    else if (result == DIAL_ONLY_GRPC)
        pool->pause = LONGEST_PAUSE;
    else if (now >= pool->paused_until) /* Threads that fail together count as one failure. */
        pool->pause = min_u64(max_u64(2 * pool->pause, FIRST_PAUSE), LONGEST_PAUSE);
    pool->paused_until = now + pool->pause;
    pthread_mutex_unlock(&pool->lock);
}

void direct_pool_end_pause(struct direct_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    if (!pool->is_only_grpc) {
        pool->pause = 0;
        pool->paused_until = 0;
    }
    pthread_mutex_unlock(&pool->lock);
}

static struct direct_connection *dial(struct direct_pool *pool, const char *token,
                                      uint64_t deadline)
{
    uint64_t now = monotonic_ns(), time = min_u64(subtract_floor(deadline, now) / 2, LONGEST_DIAL);
    struct direct_connection *connection = NULL;
    if (!begin_dial(pool, now))
        return NULL;
    end_dial(pool, direct_dial(pool->peer, token, now + time, &connection));
    if (connection)
        connection->spin.is_allowed = pool->may_spin;
    return connection;
}

/* A connection shows its token just once, so a new token needs a new connection. */
static bool is_outdated(const struct direct_connection *connection, const char *token)
{
    return connection->address != connection->peer->address ||
           (token && strcmp(connection->token, token) != 0);
}

struct direct_connection *direct_pool_take(struct direct_pool *pool, enum direct_call call,
                                           uint64_t deadline)
{
    if (!pool->is_on)
        return NULL;
    char token[MAX_TOKEN_BYTES + 1];
    bool has_token = pool->may_send_token && credentials_copy_token(pool->peer->credentials, token);

    struct direct_connection *connection = take_idle(pool);
    while (connection && is_outdated(connection, has_token ? token : NULL)) {
        direct_pool_drop(pool, connection);
        connection = take_idle(pool);
    }
    if (!connection)
        connection = dial(pool, has_token ? token : NULL, deadline);
    if (!connection || connection->served_calls >> call & 1)
        return connection;
    direct_pool_give(pool, connection);
    return NULL;
}
