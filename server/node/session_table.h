/* The sessions that a node remembers, and how it forgets them. sessions.h has their operations. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "common/limits.h"
#include "common/tree.h"
#include "server/node/caller.h"

/* Of each tenant's idle sessions, with the replies that they keep. The longest idle give way. */
#define MAX_SESSION_BYTES (64 * MIB)

/* A reply in the form in which its adapter sent it, so that keeping it costs no copy. */
struct kept_reply {
    const struct kept_reply_ops *ops; /* NULL if there is no reply. */
    void *handle;
    size_t size;
};

struct kept_reply_ops {
    void *(*share)(void *handle); /* The same bytes, for another owner. */
    gpupool_error *(*read)(void *handle, void *target);
    void (*release)(void *handle);
};

struct kept_reply kept_reply_share(struct kept_reply reply);
void kept_reply_clear(struct kept_reply *reply);

struct session {
    uint64_t id;
    uint64_t epoch; /* The highest that a call or a fence has had. */
    struct tenant_sessions *owner;
    uint64_t guest_id; /* Of the guest that opened it, or 0. */
    RB_ENTRY(session) by_id;

    bool is_running;      /* It has a call. Otherwise it is idle. */
    struct caller caller; /* Of the latest call that was let in. */
    SLIST_HEAD(, waiting_fence) fences;

    struct kept_reply reply; /* Of that call, if it succeeded and its epoch is still the highest. */
    uint64_t idle_since;
    TAILQ_ENTRY(session) in_idle;
};

struct tenant_sessions {
    struct session_table *table;
    const struct tenant *tenant;
    TAILQ_HEAD(, session) idle; /* The longest idle comes first. */
    uint64_t idle_bytes;
    SLIST_ENTRY(tenant_sessions) in_table;
};

struct session_counters {
    uint64_t sessions;
    uint64_t fenced_calls;     /* Kept out, or cancelled by a fence. */
    uint64_t evicted_sessions; /* For the limit, not for their age. */
};

struct session_table {
    uv_mutex_t lock;
    RB_HEAD(sessions_by_id, session) by_id;
    SLIST_HEAD(, tenant_sessions) owners;
    struct session_counters counters;
};

void session_table_init(struct session_table *table);
/* No call may be in progress. */
void session_table_destroy(struct session_table *table);

/* Adds an idle session, and gives its id. */
gpupool_error *session_table_add(struct session_table *table, const struct caller *caller,
                                 uint64_t *out_id);
/* Forgets the sessions that have been idle for longer than any lease lives without a renewal. */
void session_table_expire(struct session_table *table, uint64_t now);
struct session_counters session_table_read_counters(struct session_table *table);

/* ---- With the table's lock held ---- */

/* NULL if there is none in the scope. */
struct session *session_find(struct session_table *table, struct scope scope, uint64_t id);
/* Only an idle session can be forgotten. One that leaves that state loses its reply. */
void session_become_idle(struct session *session);
void session_leave_idle(struct session *session);
