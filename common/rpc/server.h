/* A gRPC server. Handlers and their callbacks run on its threads and must not block.
 *
 * A handler owns its call until it finishes it, which it does exactly once and from any thread. It
 * has at most one receive or send under way, and does not finish while one is. */
#pragma once

#include "common/address.h"
#include "common/rpc/buffer.h"

struct rpc_server;
struct rpc_call;

enum rpc_kind {
    RPC_UNARY,
    RPC_STREAM, /* It counts against MAX_STREAMS. */
    RPC_WATCH,  /* That too, and its reader may take as long as it likes. */
};

struct rpc_method {
    const char *path;
    /* If set, the first message is unpacked for the handler, and lasts until it finishes. */
    const ProtobufCMessageDescriptor *request_type;
    void (*handle)(struct rpc_call *call, const void *request);
    enum rpc_kind kind;
};

struct rpc_server_config {
    const struct rpc_method *methods;
    size_t method_count;
    void *context;
    uint64_t (*clock)(void); /* What a stalled peer's time is measured on. */
    /* Told of each call of a known method as it finishes, with the time since it arrived. */
    void (*observe)(void *context, size_t method_index, enum status status, uint64_t elapsed);
};

gpupool_error *rpc_server_new(const struct rpc_server_config *config, struct rpc_server **out);

/* Before the start. A TCP port of 0 becomes the port that was picked. */
gpupool_error *rpc_server_listen(struct rpc_server *server, struct address *address);

gpupool_error *rpc_server_start(struct rpc_server *server);

/* Cancels the calls that have waited on their peer for longer than `limit`. */
void rpc_server_cancel_stalled(struct rpc_server *server, uint64_t limit);

/* Refuses new calls, gives the others `grace` to finish and then cancels them. False if some still
 * do not end, as with a peer that is stopped; the server can then not be freed. */
bool rpc_server_stop(struct rpc_server *server, uint64_t grace);

void rpc_server_free(struct rpc_server *server);

void *rpc_call_context(const struct rpc_call *call);

/* Whether the peer has gone, so that nobody will see the answer. */
bool rpc_call_is_cancelled(const struct rpc_call *call);

/* The callback takes the message. No message means that the peer has finished or gone. */
void rpc_call_receive(struct rpc_call *call,
                      void (*on_message)(void *state, struct rpc_buffer message), void *state);

/* Takes the message. */
void rpc_call_send(struct rpc_call *call, struct rpc_buffer message,
                   void (*on_sent)(void *state, bool is_sent), void *state);

/* Takes the error, or else the last message, if there is one. */
void rpc_call_finish(struct rpc_call *call, gpupool_error *error, struct rpc_buffer last);

/* Finishes with the error, or else with the reply, which may be NULL. */
static inline void rpc_call_reply(struct rpc_call *call, gpupool_error *error, const void *reply)
{
    rpc_call_finish(call, error, error || !reply ? (struct rpc_buffer){0} : rpc_buffer_pack(reply));
}
