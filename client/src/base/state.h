/* The structs that all of the library shares. A client has servers, a server has leases, and a
 * lease has blocks, one for each device pointer.
 *
 * "The lock" always means the client's one mutex. It is never held during a call to a server or to
 * the CUDA driver. Each group of fields below names the file that writes it, and what guards it. */
#pragma once

#include <gpupool/gpupool.h>
#include <pthread.h>
#include <sys/queue.h>

#include "client/src/base/pointers.h"
#include "common/address.h"
#include "common/limits.h"
#include "common/threads.h"

/* A thread of one server, which starts when it first has work. The lock guards it. */
struct background {
    pthread_t thread;
    pthread_cond_t wake;
    uint64_t wakes_at; /* When its latest wait ends at the latest. */
    bool is_started;   /* It has not been joined since. */
    bool has_ended;
};

/* An id of 0 is no session. */
struct session {
    uint64_t id, epoch;
};

enum { MAX_IDLE_SESSIONS = 256, MAX_WAITING_FREES = 256 };

struct idle_sessions {
    struct session items[MAX_IDLE_SESSIONS];
    size_t count;
    uint64_t unsupported_until; /* The server has no sessions, and is not asked before then. */
};

/* They are all of one lease. */
struct waiting_frees {
    uint64_t lease_id, ids[MAX_WAITING_FREES];
    size_t count;
    uint64_t done_count; /* All that have ever left the list. */
    uint64_t last_added_at, due_at;
};

/* A daemon at one address. One of a dns: entry that has a vault may move to another. */
struct server {
    /* fleet/servers.c. These never change. */
    gpupool_client *client;
    const struct dns_name *dns_name; /* The dns: entry that it is an address of, if any. */
    size_t entry;                    /* Its position, or that entry's, in the client's list. */
    uint64_t serial;                 /* No other server of this client ever has the same. */

    /* base/addresses.c, under the lock. The atomic may be read without it, and what it has pointed
     * to lasts as long as the server. */
    const struct address *_Atomic address;
    SLIST_HEAD(, kept_address) addresses;

    /* What its daemon said last, or else `gpupool run`. Whoever hears it sets it, without the lock.
     */
    _Atomic uint64_t instance_id;
    _Atomic bool has_vault;

    /* calls/transport/retry.c, without the lock. These are kept only if it has a vault. */
    _Atomic uint64_t gap_began_at; /* When a call first missed it, or 0 if it has answered since. */
    _Atomic uint64_t missed_at;    /* When a call last did. */

    /* calls/transport/moves.c. NULL unless it is of a dns: entry. It has its own mutex. */
    struct search *search;

    /* calls/transport/channels.c. The pointer never changes, and each channel has its own mutex. */
    struct channels *channels;

    /* calls/sessions.c, under the lock. */
    struct idle_sessions sessions;

    /* calls/changes.c, under the lock. The atomic may be read without it. */
    TAILQ_HEAD(, change) changes;
    pthread_cond_t changes_progressed; /* One has stopped running, or has been settled. */
    _Atomic uint64_t ended_frees;      /* How many calls that free have left the list. */

    /* calls/frees.c, under the lock. The atomic may be read without it. */
    struct waiting_frees frees;
    _Atomic bool has_frees;

    /* calls/cleanup.c, under the lock. */
    struct background cleanup_thread;

    /* calls/renew.c, under the lock. */
    struct background renewal_thread;
    uint64_t least_renewal_timeout; /* What a renewal may need, if it has to connect first. */

    /* memory/leases.c, under the lock. */
    LIST_HEAD(, gpupool_lease) leases;

    /* memory/transfer_thread.c, under the lock. */
    STAILQ_HEAD(, transfer_job) transfer_jobs; /* The first is under way. */
    struct background transfer_thread;

    /* fleet/dns_names.c and calls/transport/moves.c, under the lock. */
    bool has_left; /* Its dns: entry no longer has this address. */

    /* fleet/fanout.c and cache/survey.c, under the lock. */
    size_t fanout_count; /* The fan-outs that point to it. The cache's survey counts as one. */

    /* fleet/ordinals.c, under the lock. */
    bool has_ordinal; /* It has had one, so pointers to this struct may be anywhere. */
    bool has_answered;
    gpupool_error *last_error; /* Why it last gave no list of devices. */
};

struct gpupool_client {
    /* api/client.c. Only is_closing ever changes, under the lock. It may be read without. */
    pthread_mutex_t lock;
    uint64_t timeout, ttl;
    struct own_labels *labels;
    struct credentials *credentials;
    bool may_go_direct, may_spin;
    _Atomic bool is_closing;

    /* base/pointers.c, under the lock. */
    struct pointers pointers;

    /* memory/mapping.c, without the lock. */
    _Atomic uint64_t retained_gpus; /* A bit for each CUDA ordinal whose context it keeps. */

    /* fleet/servers.c, under the lock. */
    struct server **servers; /* Those that have left too. */
    size_t server_count;
    uint64_t servers_version; /* It grows whenever servers may have come or gone. */

    /* fleet/server_list.c. It never changes. */
    bool has_jobs_servers; /* Its list is the environment's, which `gpupool run` sets. */

    /* fleet/dns_names.c. The list never changes, and the lock guards each entry's look-up. */
    struct dns_name *dns_names;
    size_t dns_name_count;

    /* fleet/ordinals.c, under the lock. */
    struct known_device *devices;
    size_t device_count;

    /* cache/batch.c. The pointer never changes. */
    struct cache *cache;
};

struct gpupool_lease {
    /* memory/leases.c. Only in_server ever changes, under the lock. */
    struct server *server;
    size_t device; /* The ordinal. */
    uint64_t id, instance_id, ttl;
    LIST_ENTRY(gpupool_lease) in_server;

    /* Under the lock. Whoever first learns that the lease has ended sets it, for good. */
    gpupool_error *loss;

    /* calls/renew.c, under the lock. */
    uint64_t renewed_at, renew_at;

    /* memory/blocks.c, base/claims.c and base/drafts.c, one each, under the lock. */
    LIST_HEAD(, block) blocks;
    LIST_HEAD(, claim) claims;
    LIST_HEAD(, draft) drafts;

    char key[]; /* It never changes. Unless it is empty, the lease outlasts its handle. */
};

/* Whether this thread holds the lock. It is for invariants only. A forked child, whose thread has
 * another id, never inherits the lock as its own: no callback of the program runs under it. */
static inline bool client_is_locked(const gpupool_client *client)
{
    return holds_mutex(&client->lock);
}

static inline void client_lock(gpupool_client *client)
{
    INVARIANT(!client_is_locked(client));
    pthread_mutex_lock(&client->lock);
}

static inline void client_unlock(gpupool_client *client)
{
    INVARIANT(client_is_locked(client));
    pthread_mutex_unlock(&client->lock);
}

/* Drops the lock while it waits. */
static inline void client_wait(gpupool_client *client, pthread_cond_t *condition, uint64_t until)
{
    INVARIANT(client_is_locked(client));
    condition_wait(condition, &client->lock, until);
}

static inline void server_note_daemon(struct server *server, uint64_t instance_id, bool has_vault)
{
    server->instance_id = instance_id;
    server->has_vault = has_vault;
}

/* For a reply that unpacked but cannot be right. */
static inline gpupool_error *bad_reply(const struct server *server, const char *fault)
{
    return error_new(STATUS_PROTOCOL_ERROR, "%s: the server's reply %s", server->address->text,
                     fault);
}
