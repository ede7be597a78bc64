/* The handler of each RPC, whichever transport has brought its message. It decodes the request,
 * calls one operation of server/node, and encodes what that gives. The files here are named after
 * the services. */
#pragma once

#include "common/messages.h"
#include "server/node/caller.h"

/* The message lasts until the call ends, or drops its request. */
typedef void handler(const struct caller *caller, const void *message);

/* A stream depends on its transport, so server/grpc defines those of Write, Read, PutValues,
 * GetValues and WatchMemoryStats. */
#define HANDLER(service, Rpc, rpc, permission, shape) handler handle_##rpc;
RPC_LIST(HANDLER)

/* Adds a message to a reply. Packed messages of one type, end to end, read as one whose lists are
 * joined, so a reply can be packed an item at a time. */
void reply_add(struct reply *reply, const void *message);

/* Ends the call with the error, which it takes, or else with the message. */
void caller_reply(const struct caller *caller, gpupool_error *error, const void *message);
