/* What makes a peer's call a caller of the node's operations: its transport, its admission, its
 * session and its counters. Only the transport's functions run on other threads than the loop's. */
#pragma once

#include "server/direct/peer.h"

/* The peer as a caller with no call, for asking who it is. */
struct caller peer_as_caller(struct peer *peer);

/* A bit for each direct_call. */
uint64_t calls_served(void);

/* Lets the call of the CALL frame in, whose request has arrived. Whatever the result, the call then
 * needs concluding and ending. */
gpupool_error *peer_begin_call(struct peer *peer);

/* For a call other than a Write or a Read. The peer is signalled once it has its result. */
void peer_run_call(struct peer *peer);
/* Its first step, for a copy whose request is a message. */
gpupool_error *peer_unpack_request(struct peer *peer);

/* After a reload: cuts the call off if it may not go on. */
void peer_review_call(struct peer *peer);

/* Once the call has its result: ends its part in its session, counts it, and readies the ANSWER. */
void peer_conclude_call(struct peer *peer);

/* Once that has gone, or cannot. */
void peer_end_call(struct peer *peer);
