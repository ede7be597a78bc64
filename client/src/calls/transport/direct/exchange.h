/* One call on a borrowed connection, from its CALL frame to its ANSWER. */
#pragma once

#include "client/src/calls/transport/direct/pool.h"

struct exchange {
    struct direct_pool *pool;
    struct direct_connection *connection;
    struct rpc_attempt *attempt;
    struct frame frame; /* The latest that has come. */
    size_t frame_bytes; /* How much of the next has. */
};

/* False if the call must go through gRPC. A deadline of 0 gives each wait the whole timeout. */
bool exchange_begin(struct exchange *exchange, struct direct_pool *pool, enum direct_call call,
                    uint64_t timeout, uint64_t deadline, struct rpc_attempt *attempt);

/* Sends the CALL frame, but not the request. This and the next are false if the connection fails.
 */
bool exchange_send_call(struct exchange *exchange, struct frame frame);
bool exchange_receive_frame(struct exchange *exchange);
/* Receives frames up to the first that is not PROGRESS. */
bool exchange_await_answer(struct exchange *exchange);
/* Without waiting: whether a frame other than PROGRESS has come. It is still to be received. */
bool exchange_has_answer(struct exchange *exchange);

/* Sends the CALL frame and a message of the frame's size. A failure ends the exchange. */
gpupool_error *exchange_send_request(struct exchange *exchange, struct frame frame,
                                     const void *request, bool is_last);

/* Makes a message of a reply's bytes. */
typedef gpupool_error *reply_decoder(const void *bytes, size_t size,
                                     const ProtobufCMessageDescriptor *type, void *out);

/* Each exchange ends with one of these three. The first expects the ANSWER in `frame`, and with an
 * `out` decodes its reply. The second is for a connection that has failed. The third gives the call
 * up with the caller's own error, which it takes. */
gpupool_error *exchange_finish(struct exchange *exchange, reply_decoder *decode,
                               const ProtobufCMessageDescriptor *type, void *out);
gpupool_error *exchange_fail(struct exchange *exchange);
gpupool_error *exchange_abandon(struct exchange *exchange, gpupool_error *error);
