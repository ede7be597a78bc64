/* What a call does, and to which memory, name and leases. Calls whose targets overlap must keep
 * their order. */
#pragma once

#include "client/src/base/ids.h"

enum effect {
    EFFECT_NONE,
    EFFECT_MAP,   /* It changes nothing itself, but lets this process write. */
    EFFECT_BYTES, /* A write, a fill or a copy. */
    EFFECT_ALLOCATE,
    EFFECT_WRAP, /* The call only gets the ticket, but what that wraps has the call's origin. */
    EFFECT_HOLD,
    EFFECT_FREE,
    EFFECT_OPEN,
    EFFECT_SEAL,
    EFFECT_ABANDON,
    EFFECT_DELETE,
    EFFECT_ACQUIRE,
    EFFECT_RELEASE,
    EFFECT_REVOKE,
    EFFECT_POOL, /* A trim, a reset of the peaks, or a drain. */
};

/* It owns none of what it points to. */
struct targets {
    enum effect effect;
    struct ids leases;
    struct ids allocations; /* Of an Allocate, the frees that it carries. */
    const char *name;       /* Or NULL. */
};

/* For the ids that a request does not have side by side. */
struct targets_storage {
    uint64_t leases[2], allocations[2];
};

/* The targets of a unary call. They point into the request and the storage. An RPC that changes
 * something needs a case in here, or it is not kept in order. */
struct targets targets_of(const void *request, struct targets_storage *storage);

/* The earlier one's ids are sorted. */
bool targets_overlap(const struct targets *earlier, const struct targets *later);
/* Whether it is a Free, or an Allocate that carries frees. */
bool targets_include_frees(const struct targets *targets);

/* Whether the call changes anything on the server. */
bool effect_changes(enum effect effect);
/* Whether it may make a lease, a block, a hold or a name, and so needs room. */
bool effect_creates(enum effect effect);
/* Whether all that it does is to give something up. Its caller has no handle left to try again
 * with, so the library does that. */
bool effect_gives_up(enum effect effect);
/* Whether arriving late could undo some later call; and whether it could undo this one. */
bool effect_can_undo(enum effect effect);
bool effect_could_undo(enum effect earlier, enum effect later);
