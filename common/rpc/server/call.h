/* One call on the server, from the request for it to its status.
 *
 * A call is requested from gRPC ahead of time. Once a client's call fills it, it finds its
 * connection and its method, the guard admits it, and its handler gets it. All that it does on the
 * network is a batch of gRPC's operations, whose tag one of the server's threads then completes. */
#pragma once

#include "common/rpc/server/http2_connection.h"

/* What gRPC hands back when a batch is done. */
struct tag {
    void (*done)(struct tag *tag, bool succeeded);
};

/* A tag passes between threads inside gRPC, where TSan cannot see it. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define TAG_GIVEN(tag) __tsan_release(tag)
#define TAG_TAKEN(tag) __tsan_acquire(tag)
#else
#define TAG_GIVEN(tag) (void)(tag)
#define TAG_TAKEN(tag) (void)(tag)
#endif

/* All of a server's calls, with those that are only requested so far. */
struct call_set {
    const struct rpc_server_config *config;
    struct http2_connections *connections;
    grpc_server *grpc;
    grpc_completion_queue *queue;
    _Atomic size_t requested_count;
    _Atomic uint64_t review_count; /* How many reviews of all calls have begun. */

    uv_mutex_t lock;
    uv_cond_t changed;
    LIST_HEAD(, rpc_call) calls;
    size_t count; /* Also those that have left the list and are being freed. */
    bool is_stopping;
};

struct rpc_call {
    struct call_set *set;
    LIST_ENTRY(rpc_call) in_set;
    _Atomic unsigned references; /* The handler's, and one for each batch. */
    struct tag accepted, closed, received, sent, finished, interrupted;

    /* Fixed once it has begun. */
    grpc_call *grpc;
    grpc_call_details details;
    grpc_metadata_array metadata;
    uint64_t arrived_at;
    const struct rpc_method *method; /* NULL if it is unknown. */
    struct rpc_pass pass;
    struct http2_connection *http2; /* NULL if that was closed already. */
    uint32_t stream_id;             /* It has a meaning only on a relayed connection. */
    bool is_in_connection;
    LIST_ENTRY(rpc_call) in_connection; /* Under the connection table's lock. */

    /* For any thread. */
    _Atomic bool is_admitted, is_cancelled, awaits_close, awaits_message;
    _Atomic uint64_t waiting_since; /* 0 unless it waits on its peer, or has been cut off. */
    gpupool_error *_Atomic refusal; /* Why it was cut off, which becomes its status. */

    /* For the handler. */
    void *request;
    _Atomic uint64_t *counted_in;
    size_t counted_bytes;
    bool has_sent_metadata, is_finished;
    void (*on_message)(void *state, struct rpc_buffer message);
    void (*on_sent)(void *state, bool is_sent);
    void *state;
    void (*on_finish)(void *state, const gpupool_error *error, struct rpc_buffer reply);
    void *finish_state;

    /* For gRPC, while a batch is under way. */
    struct rpc_buffer incoming, outgoing;
    grpc_metadata trailer;
    int was_cancelled;
};

/* Asks gRPC for further calls, unless enough are requested or the server is stopping. */
void call_set_request_more(struct call_set *set);

/* For these two the caller has a reference to the call, or holds the lock of a list that it is in.
 */

/* Cuts an admitted call off if the guard no longer allows it. */
void call_review(struct rpc_call *call);

/* Takes the error, and with NULL does nothing. The handler finds the call cancelled, and once it
 * has finished the peer gets this error. */
void call_cut_off(struct rpc_call *call, gpupool_error *error);

gpupool_error *call_too_large(size_t message_bytes);
