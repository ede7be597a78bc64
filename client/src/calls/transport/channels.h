/* The connections to a server, and unary calls on them. A call goes by the direct protocol if it
 * can, and otherwise through gRPC. Only the files of this folder know either. They know nothing of
 * the order of calls, and no call is made with the lock held. A reply goes to *out, which may be
 * NULL, and is freed with wire_free. */
#pragma once

#include "client/src/base/state.h"
#include "common/rpc/client.h"

/* gRPC has three connections, so that copies hold up neither quick calls nor renewals. */
enum channel { CHANNEL_CONTROL, CHANNEL_BULK, CHANNEL_RENEWAL, CHANNEL_COUNT };

/* Of a call that is safe to repeat. After a restart the first may meet a dead direct connection,
 * and the second, if it gets no new one, a dead one of gRPC's. */
enum { MAX_SAFE_ATTEMPTS = 3 };

/* Describes a unary call. */
#define UNARY(rpc, request, timeout) \
    ((struct rpc_unary){path_##rpc, (request), PB_TYPE(rpc##_response), (timeout)})

/* `host_name` is what the server's certificate must name. Nothing connects before the first call.
 * Destroy them even after a failure. */
gpupool_error *channels_create(struct server *server, const char *host_name);
void channels_destroy(struct server *server);
/* Closes the connections once their calls have ended. A later call makes a new one. */
void channels_hang_up(struct server *server);

/* For a call that is safe to repeat: it is sent again if its connection turns out to be broken. */
gpupool_error *channel_call(struct server *server, enum channel channel,
                            const struct rpc_unary *call, uint64_t deadline, void *out);
/* Sends a call just once. The attempt tells what became of it. */
gpupool_error *channel_call_once(struct server *server, enum channel channel,
                                 const struct rpc_unary *call, uint64_t deadline,
                                 struct rpc_attempt *attempt, void *out);

/* How the next copy would go. It connects if it has to. */
gpupool_transport channels_find_transport(struct server *server);

/* channel_call in steps, on gRPC's control channel, so that one thread can wait for many servers.
 */
struct pending_call {
    struct rpc_stream *stream; /* NULL unless it is under way. */
    const struct rpc_unary *call;
};

/* The call and its request must last until the end. Without host memory the result is not under
 * way, and ending it gives that error. */
struct pending_call pending_call_begin(struct server *server, const struct rpc_unary *call,
                                       uint64_t deadline);
/* Waits no longer than `until`, and says whether the call is answered or out of time. */
bool pending_call_wait(const struct pending_call *pending, uint64_t until);
gpupool_error *pending_call_end(struct pending_call *pending, void *out);

static inline bool pending_call_is_under_way(const struct pending_call *pending)
{
    return pending->stream != NULL;
}

/* ---- For this folder's own files ---- */

struct direct_pool *channels_direct_pool(const struct server *server);

/* With a request the server streams, and without one the client. */
gpupool_error *channel_open_stream(struct server *server, enum channel channel, const char *path,
                                   const void *request, struct rpc_attempt *attempt,
                                   struct rpc_stream **out);
