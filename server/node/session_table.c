#include "server/node/session_table.h"

#include <stdlib.h>

#include "common/random.h"
#include "server/base/clock.h"

/* What a session, and an adapter's wrapping of a reply, take in host memory. */
enum { SESSION_BYTES = 512 };

static int compare_sessions(const struct session *a, const struct session *b)
{
    return compare_u64(a->id, b->id);
}

TREE_DEFINE(sessions_by_id, session, by_id, compare_sessions)

struct kept_reply kept_reply_share(struct kept_reply reply)
{
    if (reply.ops)
        reply.handle = reply.ops->share(reply.handle);
    return reply;
}

void kept_reply_clear(struct kept_reply *reply)
{
    if (reply->ops)
        reply->ops->release(reply->handle);
    *reply = (struct kept_reply){0};
}

static uint64_t bytes_of(const struct session *session)
{
    return SESSION_BYTES + session->reply.size;
}

void session_leave_idle(struct session *session)
{
    INVARIANT(holds_mutex(&session->owner->table->lock));
    INVARIANT(!session->is_running);
    TAILQ_REMOVE(&session->owner->idle, session, in_idle);
    SUBTRACT(session->owner->idle_bytes, bytes_of(session));
    kept_reply_clear(&session->reply);
}

/* Its late calls stay out, since a call is let in only by a session that is known. */
static void forget(struct session *session)
{
    struct session_table *table = session->owner->table;
    session_leave_idle(session);
    RB_REMOVE(sessions_by_id, &table->by_id, session);
    SUBTRACT(table->counters.sessions, 1);
    free(session);
}

void session_become_idle(struct session *session)
{
    struct tenant_sessions *owner = session->owner;
    INVARIANT(holds_mutex(&owner->table->lock));
    INVARIANT(!session->is_running && SLIST_EMPTY(&session->fences));
    struct session *oldest = TAILQ_FIRST(&owner->idle);
    while (oldest && owner->idle_bytes + bytes_of(session) > MAX_SESSION_BYTES) {
        struct session *next = TAILQ_NEXT(oldest, in_idle);
        forget(oldest);
        owner->table->counters.evicted_sessions++;
        oldest = next;
    }
    session->idle_since = lease_clock_now();
    TAILQ_INSERT_TAIL(&owner->idle, session, in_idle);
    owner->idle_bytes += bytes_of(session);
}

struct session *session_find(struct session_table *table, struct scope scope, uint64_t id)
{
    INVARIANT(holds_mutex(&table->lock));
    struct session key;
    key.id = id;
    struct session *session = RB_FIND(sessions_by_id, &table->by_id, &key);
    if (!session || !scope_reaches(scope, session->owner->tenant, session->guest_id))
        return NULL;
    return session;
}

/* NULL without memory. */
static struct tenant_sessions *owner_for(struct session_table *table, const struct tenant *tenant)
{
    struct tenant_sessions *owner;
    SLIST_FOREACH (owner, &table->owners, in_table)
        if (owner->tenant == tenant)
            return owner;
    owner = malloc(sizeof *owner);
    if (!owner)
        return NULL;
    *owner = (struct tenant_sessions){.table = table, .tenant = tenant};
    TAILQ_INIT(&owner->idle);
    SLIST_INSERT_HEAD(&table->owners, owner, in_table);
    return owner;
}

static gpupool_error *add(struct session_table *table, const struct caller *caller,
                          uint64_t *out_id)
{
    struct tenant_sessions *owner = owner_for(table, caller->tenant);
    struct session *session = owner ? malloc(sizeof *session) : NULL;
    if (!session)
        return error_no_memory();
    *session = (struct session){.owner = owner, .guest_id = caller->guest.id};
    do
        session->id = random_u64() % (MAX_ID - 1) + 1;
    while (RB_INSERT(sessions_by_id, &table->by_id, session));
    table->counters.sessions++;
    session_become_idle(session);
    *out_id = session->id;
    return NULL;
}

gpupool_error *session_table_add(struct session_table *table, const struct caller *caller,
                                 uint64_t *out_id)
{
    uv_mutex_lock(&table->lock);
    gpupool_error *error = add(table, caller, out_id);
    uv_mutex_unlock(&table->lock);
    return error;
}

void session_table_expire(struct session_table *table, uint64_t now)
{
    struct tenant_sessions *owner;
    uv_mutex_lock(&table->lock);
    SLIST_FOREACH (owner, &table->owners, in_table) {
        struct session *oldest = TAILQ_FIRST(&owner->idle);
        while (oldest && oldest->idle_since + MAX_TTL < now) {
            struct session *next = TAILQ_NEXT(oldest, in_idle);
            forget(oldest);
            oldest = next;
        }
    }
    uv_mutex_unlock(&table->lock);
}

struct session_counters session_table_read_counters(struct session_table *table)
{
    uv_mutex_lock(&table->lock);
    struct session_counters counters = table->counters;
    uv_mutex_unlock(&table->lock);
    return counters;
}

void session_table_init(struct session_table *table)
{
    *table = (struct session_table){0};
    uv_mutex_init(&table->lock);
}

void session_table_destroy(struct session_table *table)
{
    session_table_expire(table, UINT64_MAX);
    INVARIANT(table->counters.sessions == 0);
    while (!SLIST_EMPTY(&table->owners)) {
        struct tenant_sessions *owner = SLIST_FIRST(&table->owners);
        SLIST_REMOVE_HEAD(&table->owners, in_table);
        free(owner);
    }
    uv_mutex_destroy(&table->lock);
}
