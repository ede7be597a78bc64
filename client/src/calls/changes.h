/* A server's list of changes: the calls that change something there, and are not over yet.
 *
 * A change is on the list while a thread makes it. It stays there after that in two cases:
 *
 * - It is in doubt: it got no answer, so it may yet take effect.
 * - It is owed: it gives something up, and has not succeeded.
 *
 * This file only keeps the list, and makes no call. ordering.h says what is done about each case.
 * All of it needs the lock. */
#pragma once

#include "client/src/base/state.h"
#include "client/src/calls/targets.h"

struct change {
    struct targets targets; /* Its ids are sorted. */
    struct session session; /* Of the attempt that is in doubt. */
    bool is_running;        /* A thread is making it, and no other may. */
    bool is_in_doubt, is_owed;
    bool is_left_over;        /* Its caller has gone on. */
    struct change *forgotten; /* While it runs: the doubt of an earlier attempt, set aside. */
    TAILQ_ENTRY(change) in_server;
    uint64_t storage[]; /* For the targets. */
};

static inline bool change_can_be_fenced(const struct change *change)
{
    return change->is_in_doubt && change->session.id;
}

/* Puts a running change on the list, with a copy of the targets. */
gpupool_error *change_begin(struct server *server, const struct targets *targets,
                            struct change **out);
/* The server has carried it out. */
void change_note_success(struct server *server, struct change *change);
/* The caller has done with it. It is freed, unless it is owed or its doubt still matters. */
void change_leave(struct server *server, struct change *change);

/* The change that is in doubt in that session and epoch, unless a thread is making it. */
struct change *changes_find_doubt(const struct server *server, struct session session);
/* The first that a call with these targets has to deal with before it is sent. */
struct change *changes_first_in_the_way(const struct server *server, const struct targets *later);
/* The first that may keep room which the program has given up, or has never heard of. */
struct change *changes_first_keeping_room(const struct server *server);
/* The first that could be fenced or made again, and that no thread is making. */
struct change *changes_first_to_clean_up(const struct server *server);

void changes_move_to_end(struct server *server, struct change *change);
/* Another daemon has the address now, so the doubts that no fence can settle no longer matter. */
void changes_drop_old_doubts(struct server *server);
/* Once no thread uses the server. */
void changes_drop_all(struct server *server);
