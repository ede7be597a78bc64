/* In the place of the acceptor and of server/direct/loop.c: the daemon's ends of the connections.
 * Their turns run on the fuzzer's thread, but only when a loop would have had a reason for one. So
 * a wake-up that the daemon loses shows as a call that is never answered. */
#pragma once

#include "server/direct/peer.h"
#include "tests/fuzz/rig.h"

struct slot {
    struct peer *peer; /* NULL once the daemon has let it go. */
    bool is_due;
    size_t failing_malloc; /* Which of its turns' next ones fails, counted from 1. 0 is none. */
    bool has_lacked_memory;
};

/* Within rig_open and rig_close. The second requires that nothing is left of any connection. */
void slots_open(void);
void slots_close(void);

/* Gives the client's socket. Unless `is_unix`, the daemon takes the connection for one of TCP's. */
int slot_connect(struct slot *slot, bool is_unix, bool has_small_buffer);

/* False if it has no reason for a turn. What the turn gives a device is done when this returns, but
 * the peer only learns that in its next. */
bool slot_take_turn(struct slot *slot);

/* After each, all peers are due. */
void slots_note_reload(void);
void slots_begin_stop(void);

bool slots_are_stopping(void);
