#include "client/python/native/owner.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/invariant.h"

static struct owner *_Atomic garbage;

/* The slot's owner holds the reference to each of these leases. */
static pthread_mutex_t slot_lock = PTHREAD_MUTEX_INITIALIZER;
static struct owner *slot_leases[SLOT_COUNT];

static bool is_kind(const struct owner *owner, enum owner_kind kind)
{
    return owner && owner->kind == kind;
}

static bool may_be_parent(const struct owner *parent, enum owner_kind child)
{
    switch (child) {
    case OWNER_CLIENT:
        return !parent;
    case OWNER_WATCH:
    case OWNER_LEASE:
        return is_kind(parent, OWNER_CLIENT);
    case OWNER_BLOCK:
    case OWNER_SLOT:
        return is_kind(parent, OWNER_LEASE);
    case OWNER_RANGE:
        return is_kind(parent, OWNER_BLOCK) || is_kind(parent, OWNER_RANGE);
    }
    return false;
}

static void set_slot_lease(const struct owner *slot, struct owner *lease)
{
    uintptr_t index = (uintptr_t)slot->object;
    INVARIANT(index < SLOT_COUNT);
    pthread_mutex_lock(&slot_lock);
    slot_leases[index] = lease;
    pthread_mutex_unlock(&slot_lock);
}

struct owner *owner_retain_slot_lease(size_t slot)
{
    pthread_mutex_lock(&slot_lock);
    struct owner *lease = owner_retain(slot_leases[slot]);
    pthread_mutex_unlock(&slot_lock);
    return lease;
}

struct owner *owner_new(enum owner_kind kind, void *object, struct owner *parent,
                        struct owner *parent_lease)
{
    INVARIANT(may_be_parent(parent, kind));
    INVARIANT(!parent_lease || (kind == OWNER_LEASE && is_kind(parent_lease, OWNER_LEASE)));
    struct owner *owner = malloc(sizeof *owner);
    if (!owner)
        return NULL;
    *owner = (struct owner){.references = 1,
                            .kind = kind,
                            .object = object,
                            .parent = owner_retain(parent),
                            .parent_lease = owner_retain(parent_lease)};
    if (kind == OWNER_SLOT)
        set_slot_lease(owner, parent);
    return owner;
}

struct owner *owner_retain(struct owner *owner)
{
    if (!owner)
        return NULL;
    INVARIANT(owner->references > 0);
    atomic_fetch_add(&owner->references, 1);
    return owner;
}

static gpupool_client *client_of_block(const struct owner *block)
{
    return block->parent->parent->object;
}

/* An error means only that the server has not been told yet. The library goes on trying, and the
 * lease's TTL settles it in the end. */
static void destroy_object(const struct owner *owner)
{
    INVARIANT(owner->references == 0);
    switch (owner->kind) {
    case OWNER_CLIENT:
        gpupool_disconnect(owner->object);
        break;
    case OWNER_WATCH:
        gpupool_watch_close(owner->object);
        break;
    case OWNER_LEASE:
        if (gpupool_lease_key(owner->object))
            gpupool_error_free(gpupool_lease_detach(owner->object));
        else if (!owner->is_left_to_parent)
            gpupool_error_free(gpupool_lease_release(owner->object));
        break;
    case OWNER_BLOCK:
        /* A lease with a key does not end, so it cannot take its blocks with it. */
        if (!owner->is_left_to_parent || gpupool_lease_key(owner->parent->object))
            gpupool_error_free(gpupool_free(client_of_block(owner), owner->object));
        break;
    case OWNER_SLOT:
        set_slot_lease(owner, NULL);
        break;
    case OWNER_RANGE:
        break;
    }
}

static bool is_mapped_for_gpu(const struct owner *owner)
{
    if (owner->kind != OWNER_BLOCK || !owner->object)
        return false;
    gpupool_pointer_info info = {.struct_size = sizeof info, .cuda_ordinal = -1};
    gpupool_error_free(gpupool_get_pointer_info(client_of_block(owner), owner->object, &info));
    return info.cuda_ordinal >= 0;
}

/* The list has the one reference. An exchange that fails puts the new head in next_garbage. */
static void keep_as_garbage(struct owner *owner)
{
    owner->references = 1;
    owner->next_garbage = garbage;
    while (!atomic_compare_exchange_weak(&garbage, &owner->next_garbage, owner))
        continue;
}

static void release(struct owner *owner, bool may_wait_for_gpu)
{
    if (!owner)
        return;
    size_t before = atomic_fetch_sub(&owner->references, 1);
    INVARIANT(before > 0);
    if (before > 1)
        return;
    if (!may_wait_for_gpu && is_mapped_for_gpu(owner)) {
        keep_as_garbage(owner);
        return;
    }
    destroy_object(owner);
    release(owner->parent_lease, may_wait_for_gpu);
    release(owner->parent, may_wait_for_gpu);
    free(owner);
}

void owner_release(struct owner *owner)
{
    release(owner, true);
}

bool owner_release_unless_last(struct owner *owner)
{
    size_t count = atomic_load(&owner->references);
    while (count > 1)
        if (atomic_compare_exchange_weak(&owner->references, &count, count - 1))
            return true;
    INVARIANT(count == 1);
    return false;
}

void owner_discard(struct owner *owner)
{
    release(owner, false);
}

bool owners_have_garbage(void)
{
    return garbage != NULL;
}

void owners_free_garbage(void)
{
    struct owner *owner = atomic_exchange(&garbage, NULL);
    while (owner) {
        INVARIANT(owner->kind == OWNER_BLOCK && owner->references == 1);
        struct owner *next = owner->next_garbage;
        owner_release(owner);
        owner = next;
    }
}
