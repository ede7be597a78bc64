/* A peer's first bytes. Only a tenant gets past them, so a stranger costs no more than this. Any
 * other peer is sent to gRPC, which tells it what is wrong. */
#pragma once

#include "server/direct/peer.h"

/* The steps of PHASE_HELLO and PHASE_TOKEN. */
enum step_result hello_receive(struct peer *peer);
enum step_result hello_answer(struct peer *peer);

/* For the peer's first frame, which takes the ring that it was offered or passes it up. */
void hello_settle_ring(struct peer *peer);

/* After a reload: whether its credentials are still those of its tenant. */
bool hello_still_holds(struct peer *peer);

/* Gives back what the peer was charged to its tenant. */
void hello_undo(struct peer *peer);
