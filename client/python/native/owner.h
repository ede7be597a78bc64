/* Counted ownership of the library's objects. Nothing here needs Python or its lock, so PyTorch may
 * let go of memory on any thread, and after the interpreter has gone. */
#pragma once

#include <gpupool/gpupool.h>
#include <stdatomic.h>
#include <stdbool.h>

enum owner_kind {
    OWNER_CLIENT,
    OWNER_WATCH,
    OWNER_LEASE,
    OWNER_BLOCK,
    OWNER_PART, /* Of its parent. It has nothing of its own to destroy. */
    OWNER_SLOT, /* Of the allocators that PyTorch calls. */
};

struct owner {
    atomic_size_t references;
    enum owner_kind kind;
    void *object;
    struct owner *parent;    /* What contains it. */
    struct owner *needed;    /* A child lease's parent lease. */
    atomic_bool is_deferred; /* The object goes with its parent, which saves a call. */
};

/* Takes over the object, and holds the other two, which may be NULL. NULL without memory. */
struct owner *owner_new(enum owner_kind kind, void *object, struct owner *parent,
                        struct owner *needed);

/* Both take NULL. The last release destroys the object, which may call its server. */
struct owner *owner_retain(struct owner *owner);
void owner_release(struct owner *owner);
