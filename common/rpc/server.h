/* A gRPC server. Handlers and their callbacks run on its threads and must not block.
 *
 * A handler owns its call until it finishes it, which it does exactly once and from any thread. It
 * has at most one receive or send under way, and does not finish during a send. A receive that it
 * leaves under way still has its callback, which must then leave the call alone.
 *
 * listener/ accepts the connections and ends their TLS, and server/ serves them with gRPC. */
#pragma once

#include "common/address.h"
#include "common/rpc/buffer.h"

struct connection;
struct connection_table;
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

/* What the guard found out about a caller. */
struct rpc_pass {
    void *holder;      /* Its tenant, or NULL without an identity. The server only compares it. */
    uint64_t notes[3]; /* For the guard's own use. */
};

/* Decides who gets in. Its functions are called from any thread, under any lock. */
struct rpc_guard {
    void *context;
    /* Before the request is read. It fills in the pass even as it refuses. */
    gpupool_error *(*admit)(void *context, const struct rpc_call *call, struct rpc_pass *out);
    /* Whether an admitted call may go on. */
    gpupool_error *(*review)(void *context, const struct rpc_call *call);
    /* An admitted call is over. */
    void (*release)(void *context, const struct rpc_call *call);
    /* Told of each error that a call of a known method is answered with. */
    void (*note_error)(void *context, const struct rpc_call *call, const gpupool_error *error);
};

/* PEM texts. A client's certificate is asked for if there is a CA, and must then be from it; but a
 * client without one gets as far as the guard, which can tell it what is missing. */
struct rpc_tls {
    const char *certificate, *key, *client_ca;
};

/* Whether a client could connect to a server with this chain and key, if it trusted their CA. */
gpupool_error *rpc_tls_try(const char *certificate, const char *key);

/* The server keeps it up to date. */
struct rpc_connections {
    _Atomic uint64_t open;
    _Atomic uint64_t refused; /* For a failed handshake, silence, or a tenant over its share. */
    _Atomic uint64_t shed;    /* Closed to make room for another. */
    _Atomic bool is_failing;  /* The process lacks what it takes to serve a new one. */

    /* Whoever serves the direct protocol keeps these. Its connections count in `open` too. */
    _Atomic uint64_t open_direct, rings;
    _Atomic uint64_t direct_calls;
    _Atomic uint64_t bad_frames; /* Each has cost its sender the connection. */
};

/* Takes the connections that speak the direct protocol, from the thread that accepts them. */
struct rpc_direct_hook {
    void *context;
    /* It takes the connection, which stays in the table, and gives 0. Or else it gives an errno. */
    int (*serve)(void *context, struct connection_table *table, struct connection *connection);
    /* Runs at the end of rpc_server_review. */
    void (*review)(void *context);
};

struct rpc_server_config {
    const struct rpc_method *methods;
    size_t method_count;
    void *context;
    uint64_t (*clock)(void); /* What a stalled peer's time is measured on. */
    /* Told of each call of a known method as it finishes, with the time since it arrived. */
    void (*observe)(void *context, size_t method_index, enum status status, uint64_t elapsed);
    struct rpc_guard guard;
    /* If set, it may still refuse a call that the guard let in, before the request is read. */
    gpupool_error *(*begin)(struct rpc_call *call);
    struct rpc_direct_hook direct;
    struct rpc_connections *connections;
    /* Told why a connection is not served, from any thread and under any lock. */
    void (*report_connection)(const char *event, const char *reason, const char *peer);
};

/* Gives `report` the errors that gRPC 1.51 would print to stderr itself. Those of newer releases
 * are dropped. */
void rpc_divert_log(void (*report)(const char *message));

gpupool_error *rpc_server_new(const struct rpc_server_config *config, struct rpc_server **out);

/* Before the start, it puts TLS on the TCP listeners. Later it replaces the texts for new
 * connections; a client CA can then be changed, but neither added nor, with NULL, removed. */
gpupool_error *rpc_server_set_tls(struct rpc_server *server, const struct rpc_tls *tls);

/* From now on not every caller is trusted, so the server bounds what each sends. It soon closes the
 * connections on which it cannot. */
void rpc_server_set_guarded(struct rpc_server *server);

/* What all connections together may take. Each tenant has a share, and so have all the callers
 * without an identity together. */
void rpc_server_set_room(struct rpc_server *server, size_t descriptors, uint64_t buffer_bytes);

enum { RPC_MAX_LISTENERS = 64 };

/* Before the start. The socket is non-blocking, listens, and stays the caller's. dup3 may put
 * another of the same family in its place at any time. */
void rpc_server_listen(struct rpc_server *server, int fd);

gpupool_error *rpc_server_start(struct rpc_server *server);

/* To be called regularly. Cancels calls that have waited on their peer for longer than `limit`. */
void rpc_server_tend(struct rpc_server *server, uint64_t limit);

/* Asks the guard about every call in progress, and cuts off those that it refuses. */
void rpc_server_review(struct rpc_server *server);

/* After this the listeners may be closed. */
void rpc_server_stop_accepting(struct rpc_server *server);

/* Refuses new calls, gives the others `grace` to finish and then cancels them. False if some still
 * do not end, as with a driver that hangs; the server can then not be freed. */
bool rpc_server_stop(struct rpc_server *server, uint64_t grace);

void rpc_server_free(struct rpc_server *server);

void *rpc_call_context(const struct rpc_call *call);

const struct rpc_method *rpc_call_method(const struct rpc_call *call);
struct rpc_pass rpc_call_pass(const struct rpc_call *call);

/* From the peer, so without a NUL at the end and perhaps with one inside. */
struct rpc_text {
    const char *bytes;
    size_t size;
};

/* The first with that key, which lasts as long as the call. Its bytes are NULL if there is none. */
struct rpc_text rpc_call_header(const struct rpc_call *call, const char *key);

/* HOST:PORT, or "unix". */
void rpc_call_peer(const struct rpc_call *call, char out[ADDRESS_BYTES]);

enum rpc_security { RPC_PLAIN, RPC_TLS, RPC_TLS_WITH_CERTIFICATE };

/* Also shows `visit` the common name and each alternative name of a verified client certificate. */
enum rpc_security rpc_call_security(const struct rpc_call *call,
                                    void (*visit)(void *state, struct rpc_text name), void *state);

/* Frees the handler's request early, for a call that will wait: a request may be megabytes. */
void rpc_call_drop_request(struct rpc_call *call);

/* Or else adds the request's memory to `*total` until the call is over, and gives the new total. */
uint64_t rpc_call_count_request(struct rpc_call *call, _Atomic uint64_t *total);

/* Whether the peer has gone, so that nobody will see the answer. */
bool rpc_call_is_cancelled(const struct rpc_call *call);

/* Hurries a call that is not yet finished to its end, as if its peer had gone. */
void rpc_call_cancel(struct rpc_call *call);

/* Has the handler's result shown to `on_finish` before it is sent, even if the peer has gone. The
 * reply is no message after an error. */
void rpc_call_on_finish(struct rpc_call *call,
                        void (*on_finish)(void *state, const gpupool_error *error,
                                          struct rpc_buffer reply),
                        void *state);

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
    struct rpc_buffer last = {0};
    if (!error && reply)
        last = rpc_buffer_pack(reply);
    rpc_call_finish(call, error, last);
}
