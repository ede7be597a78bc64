#include "client/python/native/owner.h"

#include <stdlib.h>

#include "client/python/native/allocator.h"

struct owner *owner_new(enum owner_kind kind, void *object, struct owner *parent,
                        struct owner *needed)
{
    struct owner *owner = malloc(sizeof *owner);
    if (owner)
        *owner = (struct owner){.references = 1,
                                .kind = kind,
                                .object = object,
                                .parent = owner_retain(parent),
                                .needed = owner_retain(needed)};
    return owner;
}

struct owner *owner_retain(struct owner *owner)
{
    if (owner)
        atomic_fetch_add(&owner->references, 1);
    return owner;
}

/* An error means only that the server has not been told yet. The library goes on trying, and the
 * lease's TTL settles it in the end. */
static void destroy_object(const struct owner *owner)
{
    switch (owner->kind) {
    case OWNER_CLIENT:
        gpupool_disconnect(owner->object);
        break;
    case OWNER_WATCH:
        gpupool_watch_close(owner->object);
        break;
    case OWNER_LEASE:
        if (!owner->is_deferred)
            gpupool_error_free(gpupool_lease_release(owner->object));
        break;
    case OWNER_BLOCK:
        if (!owner->is_deferred)
            gpupool_error_free(gpupool_free(owner->parent->parent->object, owner->object));
        break;
    case OWNER_SLOT:
        allocator_unbind(owner->object);
        break;
    case OWNER_PART:
        break;
    }
}

void owner_release(struct owner *owner)
{
    if (!owner || atomic_fetch_sub(&owner->references, 1) > 1)
        return;
    destroy_object(owner);
    owner_release(owner->needed);
    owner_release(owner->parent);
    free(owner);
}
