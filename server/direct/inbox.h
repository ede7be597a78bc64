/* How other threads get a loop to look at a peer. Its lock is the last that any thread takes. */
#pragma once

#include "server/direct/peer.h"

struct inbox {
    uv_mutex_t lock;
    TAILQ_HEAD(, peer) peers;
    int wake_signal; /* An eventfd, or -1. */
};

/* False without a descriptor. It needs destroying either way. */
bool inbox_init(struct inbox *inbox);
void inbox_destroy(struct inbox *inbox);

/* From any thread, under any lock. */
void inbox_wake(struct inbox *inbox);
/* The peer must last until this returns. */
void inbox_add(struct peer *peer);
/* The same, and it sets is_signalled. From then on the peer may be freed at any time. */
void inbox_signal(struct peer *peer);

/* For the loop's thread. The first gives NULL once the inbox is empty. */
struct peer *inbox_take(struct inbox *inbox);
void inbox_forget(struct peer *peer);
/* Between these two, a signal from the loop's own thread need not wake it. */
void inbox_begin_turn(struct peer *peer);
void inbox_end_turn(void);
