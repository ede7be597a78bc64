/* The connections to a server, and unary calls on them. A call goes by the direct protocol if it
 * can, and otherwise through gRPC. Only the files of this folder know either. They know nothing of
 * the order of calls, and no call is made with the lock held. A reply goes to *out, which may be
 * NULL, and is freed with wire_free. */
#pragma once

#include "client/src/base/state.h"
#include "common/rpc/client.h"

/* gRPC has three connections, so that copies hold up neither quick calls nor renewals. */
enum channel { CHANNEL_CONTROL, CHANNEL_BULK, CHANNEL_RENEWAL, CHANNEL_COUNT };

/* Describes a unary call. */
#define UNARY(rpc, request, timeout) \
    ((struct rpc_unary){path_##rpc, (request), PB_TYPE(rpc##_response), (timeout)})

/* `host_name` is what the server's certificate must name. Nothing connects before the first call.
 * `on_silence` is as in struct rpc_peer, and gets the server. Destroy them even after a failure. */
gpupool_error *channels_create(struct server *server, const char *host_name,
                               void (*on_silence)(void *server, uint64_t silent_for));
void channels_destroy(struct server *server);
/* Closes the connections once their calls have ended. A later call makes a new one. */
void channels_hang_up(struct server *server);

/* For a server that was away and answers again: the next call tries the direct protocol. */
void channels_note_return(struct server *server);

/* Sends a call just once. The attempt tells what became of it. */
gpupool_error *channel_call_once(struct server *server, enum channel channel,
                                 const struct rpc_unary *call, uint64_t deadline,
                                 struct rpc_attempt *attempt, void *out);

/* How the next copy would go. It connects if it has to. */
gpupool_transport channels_find_transport(struct server *server);

/* ---- For this folder's own files ---- */

struct direct_pool *channels_direct_pool(const struct server *server);
struct rpc_channel *channels_grpc(const struct server *server, enum channel channel);
const struct rpc_peer *channels_peer(const struct server *server);
/* With the lock held, as the server's address changes. Calls to the old one then fail. */
void channels_follow(struct server *server, const struct address *address);

/* With a request the server streams, and without one the client. */
gpupool_error *channel_open_stream(struct server *server, enum channel channel, const char *path,
                                   const void *request, struct rpc_attempt *attempt,
                                   struct rpc_stream **out);
