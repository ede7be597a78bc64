/* The inside of a client. One mutex guards all that can change, and is never held across a call. */
#pragma once

#include <gpupool/gpupool.h>
#include <pthread.h>
#include <sys/queue.h>

#include "client/src/pointers.h"
#include "common/limits.h"
#include "common/messages.h"
#include "common/rpc/client.h"

/* A thread that starts when it first has work, and waits on the client's mutex. */
struct background {
    pthread_t thread;
    pthread_cond_t wake;
    bool is_running, has_ended;
};

enum { MAX_WAITING_FREES = 256 };

/* Of one lease. */
struct frees {
    uint64_t lease_id, ids[MAX_WAITING_FREES];
    size_t count;
    uint64_t done_count; /* All that have ever left the list. */
};

struct server {
    gpupool_client *client;
    struct address address;
    struct rpc_peer peer;
    const struct fleet_name *name; /* The dns: entry that it is an address of, if any. */
    size_t entry;                  /* Its place, or its name's, in the client's list. */
    uint64_t serial;               /* No other server of this client ever has the same. */
    bool has_left;                 /* Its name no longer has this address. */
    bool has_ordinal;              /* It has had one, so pointers to it may be anywhere. */
    size_t survey_count;           /* The surveys that point to it. */

    /* Three connections, so that copies hold up neither quick calls nor renewals. */
    struct rpc_channel *control, *bulk, *renewal;
    bool has_answered;
    gpupool_error *last_error; /* Why it last gave no list of devices. */

    LIST_HEAD(, gpupool_lease) leases;
    struct background keeper;
    uint64_t keeper_wakes_at;
    uint64_t link_patience; /* What a renewal has been seen to need, with a new connection. */

    STAILQ_HEAD(, chore) chores;
    size_t undo_count;
    struct background janitor;
    uint64_t janitor_wakes_at;

    struct frees frees;
    _Atomic bool has_frees;
    uint64_t freed_at, frees_due_at;

    LIST_HEAD(, unanswered_free) unanswered_frees;
    LIST_HEAD(, attempt) attempts;

    STAILQ_HEAD(, transfer_part) parts; /* The first is under way. */
    struct background courier;
};

struct known_device {
    struct server *server;
    bool is_placeholder; /* It stands for a server that has not answered yet. */
    gpupool_device_properties properties;
};

struct gpupool_client {
    uint64_t timeout, ttl;
    struct own_labels *labels;
    struct credentials *credentials;
    struct fleet_name *names;
    size_t name_count;

    pthread_mutex_t lock;
    struct server **servers; /* Those that have left too. */
    size_t server_count;
    uint64_t roster_version; /* It grows whenever servers may have come or gone. */
    bool is_closing;
    struct known_device *devices;
    size_t device_count;
    struct pointers pointers;
};

struct gpupool_lease {
    struct server *server;
    size_t device; /* The ordinal. */
    uint64_t id, instance_id, ttl;
    uint64_t renewed_at, renew_at;
    gpupool_error *loss;
    LIST_HEAD(, block) blocks;
    LIST_ENTRY(gpupool_lease) in_server;
};

/* ---- client.c ---- */

/* What every public call starts with: not forked, and `handle` and the other arguments given. */
static inline gpupool_error *client_enter(const void *handle, bool has_arguments,
                                          const char *function)
{
    TRY(rpc_enter());
    if (!handle || !has_arguments)
        return error_new(STATUS_INVALID_ARGUMENT, "%s was given NULL for an argument that it needs",
                         function);
    return NULL;
}
#define ENTER(handle, has_arguments) TRY(client_enter(handle, has_arguments, __func__))

static inline void client_lock(gpupool_client *client)
{
    pthread_mutex_lock(&client->lock);
}

static inline void client_unlock(gpupool_client *client)
{
    pthread_mutex_unlock(&client->lock);
}

#define UNARY(rpc, request, timeout) \
    ((struct rpc_unary){path_##rpc, (request), PB_TYPE(rpc##_response), (timeout), NULL})
#define CALL(server, rpc, request, out) \
    server_call(server, &UNARY(rpc, request, (server)->client->timeout), out)
/* After the frees that are waiting. */
gpupool_error *server_call(struct server *server, const struct rpc_unary *call, void *out);

/* For a reply that unpacked but cannot be right. */
static inline gpupool_error *bad_reply(const struct server *server, const char *fault)
{
    return error_new(STATUS_PROTOCOL_ERROR, "%s: the server's reply %s", server->address.text,
                     fault);
}

struct request_id {
    char text[33];
};
struct request_id request_id_new(void);

/* With the lock held. Starting one that runs wakes it. */
gpupool_error *background_start(struct background *background, void *(*run)(void *),
                                void *argument);
/* For its loop: false once the client closes, or the server has left and has no lease. */
bool background_goes_on(struct background *background, const struct server *server);
void background_join(struct background *background);
void background_wait(struct background *background, gpupool_client *client, uint64_t until);

/* ---- structs.c: the struct_size rules ---- */

/* Copies the caller's options, which may be NULL, over a zeroed struct of this library's size. */
gpupool_error *read_options(const void *options, void *out, size_t size);
gpupool_error *check_result(const void *result);
void write_result(void *result, const void *value, size_t size);

/* *size goes in as the buffer's and comes out as the size needed. False if the buffer is short. */
bool write_string(const char *text, char *buffer, size_t *size);

/* ---- identity.c ---- */

/* The options' credentials, and the environment's where they have none. */
gpupool_error *identity_read(const gpupool_options *options, struct credentials **out);

/* ---- labels.c ---- */

/* The library's own labels, and those of GPUPOOL_LABELS. Freed with free(). */
gpupool_error *own_labels_new(struct own_labels **out);

struct label_list {
    size_t count;
    Gpupool__V1__AcquireLeaseRequest__LabelsEntry entries[MAX_LABELS], *list[MAX_LABELS];
};
gpupool_error *labels_merge(const struct own_labels *own, const gpupool_label *given,
                            size_t given_count, struct label_list *out);

/* ---- devices.c ---- */

/* A device as the wire names it. */
struct device_name {
    struct server *server;
    char text[64];
};
gpupool_error *device_resolve(gpupool_client *client, size_t device, struct device_name *out);

/* Whether the ordinal exists. It contacts the servers only if none has been asked yet. */
gpupool_error *device_require(gpupool_client *client, size_t device);

/* ---- farewell.c ---- */

/* Tells the servers that all leases have ended, and marks them lost. The handles stay valid. */
void leases_end_all(gpupool_client *client, uint64_t timeout);

/* ---- leases.c ---- */

/* With the lock held, which it drops while it unmaps. */
void lease_destroy(gpupool_lease *lease);

/* ---- keeper.c ---- */

/* With the lock held: has the keeper renew a lease that is in the server's list. */
gpupool_error *keeper_watch(gpupool_lease *lease);

/* Passes on a call's error. For a lost lease it finds out why, and marks the handle. */
gpupool_error *keeper_explain(struct server *server, const uint64_t *lease_ids, size_t count,
                              gpupool_error *error);

/* ---- frees.c ---- */

gpupool_error *frees_add(struct server *server, uint64_t lease_id, uint64_t allocation_id);
gpupool_error *frees_flush(struct server *server);
/* For a call that carries them: a copy of the list, and that the server has done those. */
void frees_peek(struct server *server, struct frees *out);
void frees_confirm(struct server *server, const struct frees *sent);
/* With the lock held: drops those of a lease that is ending; when the janitor should look next. */
void frees_forget(struct server *server, uint64_t lease_id);
uint64_t frees_next_look(const struct server *server, uint64_t now);

/* ---- transfers.c ---- */

/* With the lock held. */
void transfers_cancel_all(struct server *server);

/* ---- janitor.c ---- */

/* With the lock held. */
gpupool_error *janitor_wake_by(struct server *server, uint64_t time);

/* Makes a call that creates or ends something. If the answer does not come, the janitor repeats
 * the call until it does, and then ends whatever it created. */
gpupool_error *janitor_call(struct server *server, const struct rpc_unary *call, void *out);
/* The same after the frees that are waiting. */
gpupool_error *tidy_call(struct server *server, const struct rpc_unary *call, void *out);
#define TIDY_CALL(server, rpc, request, out) \
    tidy_call(server, &UNARY(rpc, request, (server)->client->timeout), out)

/* Ends what a reply says was created. */
void janitor_undo(struct server *server, const void *request, const void *reply);

void janitor_drop_chores(struct server *server);
