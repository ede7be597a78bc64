/* Blocking gRPC calls. Any number of threads may share a channel; a stream belongs to one. */
#pragma once

#include "common/limits.h"
#include "common/rpc/buffer.h"
#include "common/rpc/credentials.h"

/* A server, and how to speak to it. It outlives its channels, as does all that it points to. */
struct rpc_peer {
    const struct address *_Atomic address; /* It changes if the server moves. */
    const char *host_name; /* What its certificate must name, unless the credentials say. */
    struct credentials *credentials;
    /* NULL unless the server may move. A call that hears nothing calls it once in each
     * SILENCE_TURN, and fails with UNAVAILABLE if the address is then no longer its own. */
    void (*on_silence)(void *context, uint64_t silent_for);
    void *context;
};

#define SILENCE_TURN (50 * MILLISECOND)

/* When a wait for the server has to look up next. The flag is as in struct rpc_attempt. */
uint64_t peer_end_of_turn(const struct rpc_peer *peer, const _Atomic bool *is_given_up,
                          uint64_t deadline);
/* For a call to that address which has heard nothing since that time. */
bool peer_has_left(const struct rpc_peer *peer, const struct address *address,
                   uint64_t silent_since);
#define PEER_HAS_LEFT "the server has moved to another address"
#define CALL_GIVEN_UP "the call was cancelled"

/* The name that the server's certificate must have. */
const char *expected_server_name(const struct rpc_peer *peer);
/* False if the token would cross a network in clear text. */
bool may_send_token_to(const struct rpc_peer *peer);

/* One connection to a server. It is made when first needed, and made anew after any failure of the
 * transport, so there is never a backoff to sit out. */
struct rpc_channel;
struct rpc_stream;

/* Starts gRPC, once. FORKED in the child of a process that had, where gRPC would hang. */
gpupool_error *rpc_enter(void);
bool rpc_is_forked(void);

gpupool_error *rpc_channel_new(const struct rpc_peer *peer, struct rpc_channel **out);
void rpc_channel_free(struct rpc_channel *channel);

/* Closes the connection once its calls have ended. A later call makes a new one. */
void rpc_channel_hang_up(struct rpc_channel *channel);

struct rpc_unary {
    const char *path;
    const void *request;
    const ProtobufCMessageDescriptor *reply_type;
    uint64_t timeout;
};

/* One sending of a call or a stream. The caller sets the first four, and the end the rest. */
struct rpc_attempt {
    uint64_t session_id, epoch; /* Both are 0 outside a session. */
    bool is_part;               /* Of a copy that another call counts as a transfer. */
    /* Or NULL. Once it is set, a wait for the server ends within SILENCE_TURN, with CANCELLED. The
     * call may take effect all the same. */
    const _Atomic bool *is_given_up;
    bool may_have_arrived;   /* False only if it surely never left. */
    bool is_answered;        /* The result is the daemon's own, not gRPC's or a proxy's. */
    enum status answer;      /* If it is. */
    bool is_worth_repeating; /* Its connection was at fault, and a new one may do better. */
    size_t reply_bytes;
};

/* Sends a call just once. A part of its timeout may have been spent already. The reply goes to
 * *out, which may be NULL, for wire_free. */
gpupool_error *rpc_call_once(struct rpc_channel *channel, const struct rpc_unary *call,
                             uint64_t deadline, struct rpc_attempt *attempt, void *out);

/* A call in two steps, so that one thread can wait for many servers at once. It is outside any
 * session. The call and its request last until the end. A NULL stream means no host memory, and may
 * be passed on to the end. */
struct rpc_stream *rpc_call_begin(struct rpc_channel *channel, const struct rpc_unary *call,
                                  uint64_t deadline);
gpupool_error *rpc_call_end(struct rpc_stream *stream, const struct rpc_unary *call,
                            struct rpc_attempt *attempt, void *out);

/* Waits no longer than `until`, and says whether the call is answered or out of time. */
bool rpc_call_wait(struct rpc_stream *stream, uint64_t until);

/* With a request the server streams, and without one the client does. `patience` is how long any
 * one step may take. The attempt, which may be NULL, lasts as long as the stream. */
gpupool_error *rpc_stream_open(struct rpc_channel *channel, const char *path, const void *request,
                               uint64_t patience, struct rpc_attempt *attempt,
                               struct rpc_stream **out);

/* Each is false once the stream has ended; closing it tells why. A send takes the message and
 * returns while it is still on its way. */
bool rpc_stream_send(struct rpc_stream *stream, struct rpc_buffer message);
bool rpc_stream_receive(struct rpc_stream *stream, struct rpc_buffer *out);

/* Like a receive, but one that may come to nothing by `deadline` and be tried again. */
enum rpc_poll { RPC_POLL_MESSAGE, RPC_POLL_QUIET, RPC_POLL_ENDED };
enum rpc_poll rpc_stream_poll(struct rpc_stream *stream, uint64_t deadline, struct rpc_buffer *out);

/* Waits for the status and, if a type is given, the reply. It frees the stream. */
gpupool_error *rpc_stream_close(struct rpc_stream *stream,
                                const ProtobufCMessageDescriptor *reply_type, void *out);

/* Frees a stream that has not ended. */
void rpc_stream_cancel(struct rpc_stream *stream);
