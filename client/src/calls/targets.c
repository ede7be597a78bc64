#include "client/src/calls/targets.h"

#include <string.h>

/* ---- The targets of each request ---- */

/* An id of 0 is none. */
static struct ids one(const uint64_t *id)
{
    if (*id == 0)
        return (struct ids){0};
    return (struct ids){(uint64_t *)id, 1};
}

static struct targets targets_of_ranges(const PbRange *first, const PbRange *second,
                                        struct targets_storage *storage)
{
    *storage = (struct targets_storage){{first->lease_id, second->lease_id},
                                        {first->allocation_id, second->allocation_id}};
    return (struct targets){EFFECT_BYTES, {storage->leases, 2}, {storage->allocations, 2}, NULL};
}

static struct targets targets_of_memory_call(const void *message, struct targets_storage *storage)
{
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)message)->descriptor;
    if (type == PB_TYPE(allocate_request)) {
        const PbAllocateRequest *request = message;
        struct ids frees = {request->free_allocation_ids, request->n_free_allocation_ids};
        return (struct targets){EFFECT_ALLOCATE, one(&request->lease_id), frees, NULL};
    }
    if (type == PB_TYPE(hold_request)) {
        const PbHoldRequest *request = message;
        struct ids held = {request->allocation_ids, request->n_allocation_ids};
        return (struct targets){EFFECT_HOLD, one(&request->lease_id), held, NULL};
    }
    if (type == PB_TYPE(free_request)) {
        const PbFreeRequest *request = message;
        struct ids freed = {request->allocation_ids, request->n_allocation_ids};
        return (struct targets){EFFECT_FREE, one(&request->lease_id), freed, NULL};
    }
    if (type == PB_TYPE(fill_request)) {
        const PbFillRequest *request = message;
        return targets_of_ranges(request->range, request->range, storage);
    }
    if (type == PB_TYPE(copy_request)) {
        const PbCopyRequest *request = message;
        return targets_of_ranges(request->target, request->source, storage);
    }
    if (type == PB_TYPE(create_map_ticket_request)) {
        const PbCreateMapTicketRequest *request = message;
        if (request->wrap)
            return (struct targets){EFFECT_WRAP, .leases = one(&request->lease_id)};
        return (struct targets){EFFECT_MAP, one(&request->lease_id), one(&request->allocation_id),
                                NULL};
    }
    return (struct targets){.effect = EFFECT_NONE};
}

static struct targets targets_of_name_call(const void *message)
{
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)message)->descriptor;
    if (type == PB_TYPE(open_name_request)) {
        const PbOpenNameRequest *request = message;
        return (struct targets){EFFECT_OPEN, one(&request->lease_id), .name = request->name};
    }
    if (type == PB_TYPE(seal_name_request)) {
        const PbSealNameRequest *request = message;
        struct ids sealed = {request->allocation_ids, request->n_allocation_ids};
        return (struct targets){EFFECT_SEAL, one(&request->lease_id), sealed, request->name};
    }
    if (type == PB_TYPE(delete_name_request)) {
        const PbDeleteNameRequest *request = message;
        enum effect effect = request->writer_lease_id ? EFFECT_ABANDON : EFFECT_DELETE;
        return (struct targets){effect, one(&request->writer_lease_id), .name = request->name};
    }
    return (struct targets){.effect = EFFECT_NONE};
}

/* A renewal is left out. One that comes late finds its lease ended, or renews a live one. */
static struct targets targets_of_other_call(const void *message)
{
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)message)->descriptor;
    if (type == PB_TYPE(acquire_lease_request)) {
        const PbAcquireLeaseRequest *request = message;
        return (struct targets){EFFECT_ACQUIRE, .leases = one(&request->parent_lease_id)};
    }
    if (type == PB_TYPE(release_lease_request)) {
        const PbReleaseLeaseRequest *request = message;
        return (struct targets){EFFECT_RELEASE, .leases = one(&request->lease_id)};
    }
    if (type == PB_TYPE(revoke_lease_request)) {
        const PbRevokeLeaseRequest *request = message;
        return (struct targets){EFFECT_REVOKE, .leases = one(&request->lease_id)};
    }
    if (type == PB_TYPE(trim_pool_request) || type == PB_TYPE(reset_peak_stats_request) ||
        type == PB_TYPE(drain_request))
        return (struct targets){.effect = EFFECT_POOL};
    return (struct targets){.effect = EFFECT_NONE};
}

struct targets targets_of(const void *request, struct targets_storage *storage)
{
    struct targets targets = targets_of_memory_call(request, storage);
    if (targets.effect == EFFECT_NONE)
        targets = targets_of_name_call(request);
    if (targets.effect == EFFECT_NONE)
        targets = targets_of_other_call(request);
    return targets;
}

/* ---- What follows from them ---- */

static bool ends_lease(const struct targets *targets)
{
    return targets->effect == EFFECT_RELEASE || targets->effect == EFFECT_REVOKE;
}

bool targets_overlap(const struct targets *earlier, const struct targets *later)
{
    if (ids_overlap(earlier->allocations, later->allocations))
        return true;
    if (earlier->name && later->name && strcmp(earlier->name, later->name) == 0)
        return true;
    if (earlier->effect == EFFECT_POOL && later->effect == EFFECT_POOL)
        return true;
    /* Until it is answered, nobody knows which allocations an open makes its lease hold. */
    bool may_hold_what_is_freed = earlier->effect == EFFECT_OPEN && later->effect == EFFECT_FREE;
    return (ends_lease(earlier) || ends_lease(later) || may_hold_what_is_freed) &&
           ids_overlap(earlier->leases, later->leases);
}

bool targets_include_frees(const struct targets *targets)
{
    return targets->effect == EFFECT_FREE ||
           (targets->effect == EFFECT_ALLOCATE && targets->allocations.count > 0);
}

bool effect_changes(enum effect effect)
{
    return effect != EFFECT_NONE && effect != EFFECT_MAP;
}

bool effect_creates(enum effect effect)
{
    return effect == EFFECT_ACQUIRE || effect == EFFECT_ALLOCATE || effect == EFFECT_WRAP ||
           effect == EFFECT_HOLD || effect == EFFECT_OPEN;
}

bool effect_gives_up(enum effect effect)
{
    return effect == EFFECT_FREE || effect == EFFECT_ABANDON || effect == EFFECT_RELEASE;
}

bool effect_can_undo(enum effect effect)
{
    switch (effect) {
    case EFFECT_BYTES:
    case EFFECT_FREE:
    case EFFECT_SEAL:
    case EFFECT_ABANDON:
    case EFFECT_DELETE:
        return true;
    default:
        return false;
    }
}

bool effect_could_undo(enum effect earlier, enum effect later)
{
    switch (later) {
    case EFFECT_MAP:
    case EFFECT_BYTES:
    case EFFECT_HOLD:
    case EFFECT_OPEN:
        return effect_can_undo(earlier);
    case EFFECT_SEAL:
        return effect_can_undo(earlier) && earlier != EFFECT_SEAL;
    default:
        return false;
    }
}
