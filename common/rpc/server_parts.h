/* What the files of the server share. For this folder's own files. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>
#include <uv.h>

#include "common/rpc/core.h"
#include "common/rpc/server.h"

enum { MAX_THREADS = 4 };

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

struct rpc_server {
    struct rpc_server_config config;
    grpc_server *grpc;
    grpc_completion_queue *queue;
    uv_thread_t threads[MAX_THREADS];
    size_t thread_count;
    struct tag shutdown_tag;
    _Atomic size_t waiting_accepts;
    _Atomic uint64_t review_count;
    struct server_tls *tls; /* NULL without TLS. */

    uv_mutex_t lock;
    uv_cond_t changed;
    LIST_HEAD(, rpc_call) calls; /* Those still waiting to be accepted too. */
    size_t call_count;
    bool is_stopping, is_shut_down;
};

struct rpc_call {
    struct rpc_server *server;
    LIST_ENTRY(rpc_call) in_server;
    _Atomic unsigned references;    /* The handler's, and one for each batch. */
    _Atomic uint64_t waiting_since; /* 0 unless a batch waits on the peer. */
    struct tag accepted, closed, received, sent, finished;

    grpc_call *grpc;
    grpc_call_details details;
    grpc_metadata_array metadata;
    const struct rpc_method *method;
    uint64_t arrived_at;
    void *request;
    _Atomic uint64_t *counted_in;
    size_t counted_bytes;
    bool has_sent_metadata;
    struct rpc_pass pass;
    _Atomic bool is_admitted, is_cut_off, awaits_close;

    int was_cancelled; /* gRPC's output. */
    _Atomic bool is_cancelled;

    struct rpc_buffer incoming, outgoing;
    grpc_metadata trailer;
    void (*on_message)(void *state, struct rpc_buffer message);
    void (*on_sent)(void *state, bool is_sent);
    void *state;
};

/* ---- server.c ---- */

/* Tops up the requests for new calls. */
void server_await_calls(struct rpc_server *server);

/* ---- server_call.c ---- */

/* A call to be accepted, with the handler's reference, or NULL without memory. */
struct rpc_call *call_new(struct rpc_server *server);
void call_unref(struct rpc_call *call);
/* Once it is accepted: refuses it, or gives it to its handler. */
void call_begin(struct rpc_call *call);
/* Cuts an admitted call off if the guard no longer allows it. */
void call_review(struct rpc_call *call);

/* ---- server_tls.c ---- */

/* For one port, or NULL without memory. */
grpc_server_credentials *server_tls_credentials(struct server_tls *tls);
void server_tls_free(struct server_tls *tls);
