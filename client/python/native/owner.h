/* Counted ownership of the library's objects. Nothing here needs Python or the GIL, so PyTorch may
 * let go of memory on any thread, and after the interpreter has gone.
 *
 * Each owner holds a reference to its parent, so objects are destroyed from the leaves up:
 *
 *     client --+-- watch
 *              +-- lease --+-- block -- range -- range ...
 *                          +-- slot
 */
#pragma once

#include <gpupool/gpupool.h>
#include <stdatomic.h>
#include <stdbool.h>

enum owner_kind {
    OWNER_CLIENT,
    OWNER_WATCH,
    OWNER_LEASE,
    OWNER_BLOCK,
    OWNER_RANGE, /* Some of its parent's bytes. It has nothing of its own to destroy. */
    OWNER_SLOT,  /* Its object is a number below SLOT_COUNT, by which its lease can be found. */
};

/* PyTorch passes an allocator no context, so allocator.c has a function for each slot. */
enum { SLOT_COUNT = 64 };

struct owner {
    atomic_size_t references;
    enum owner_kind kind;
    void *object;
    struct owner *parent;
    struct owner *parent_lease;    /* For a child lease, whose parent is the client. */
    atomic_bool is_left_to_parent; /* Destroying the parent destroys the object, in one call. */
    struct owner *next_garbage;
};

/* Takes over the object, and retains the other two, which may be NULL. The caller gets the one
 * reference, or NULL if there is no memory. */
struct owner *owner_new(enum owner_kind kind, void *object, struct owner *parent,
                        struct owner *parent_lease);

/* Both take NULL. The last release destroys the object, which may call its server. */
struct owner *owner_retain(struct owner *owner);
void owner_release(struct owner *owner);

/* Releases a reference unless it is the last one, and says whether it did. It never blocks. */
bool owner_release_unless_last(struct owner *owner);

/* A new reference to the lease of a slot, or NULL if the slot has no owner now. */
struct owner *owner_retain_slot_lease(size_t slot);

/* A release by a destructor, which may run at any moment. Unmapping a GPU's memory would spoil the
 * capture of a CUDA graph, so such a block is kept as garbage, with its lease. */
void owner_discard(struct owner *owner);
bool owners_have_garbage(void);
void owners_free_garbage(void);
