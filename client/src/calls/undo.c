#include "client/src/calls/undo.h"

#include "client/src/base/claims.h"
#include "client/src/base/drafts.h"

gpupool_error *undo_begin_free(gpupool_lease *lease, struct ids ids, struct change **out)
{
    INVARIANT(client_is_locked(lease->server->client));
    INVARIANT(ids.count <= MAX_BATCH_ITEMS);
    bool has_block[MAX_BATCH_ITEMS] = {false};
    const struct block *block;
    ids_sort(ids);
    LIST_FOREACH (block, &lease->blocks, in_lease) {
        const uint64_t *found = ids_find(ids, block->allocation_id);
        if (found)
            has_block[found - ids.items] = true;
    }
    struct targets targets = {EFFECT_FREE, {&lease->id, 1}, {ids.items, 0}, NULL};
    for (size_t i = 0; i < ids.count; i++)
        if (!has_block[i] && !claims_have(lease, ids.items[i]))
            ids.items[targets.allocations.count++] = ids.items[i];
    *out = NULL;
    if (!targets.allocations.count)
        return NULL;
    return change_begin(lease->server, &targets, out);
}

static gpupool_error *owe(struct server *server, const struct targets *targets)
{
    struct change *change = NULL;
    TRY(change_begin(server, targets, &change));
    change_leave(server, change);
    return NULL;
}

static gpupool_error *owe_free(gpupool_lease *lease, struct ids ids)
{
    struct change *change = NULL;
    TRY(undo_begin_free(lease, ids, &change));
    if (change)
        change_leave(lease->server, change);
    return NULL;
}

static gpupool_error *owe_free_of_allocations(gpupool_lease *lease,
                                              PbAllocation *const *allocations, size_t count)
{
    uint64_t items[MAX_BATCH_ITEMS];
    return owe_free(lease, ids_of_allocations(allocations, count, items));
}

static gpupool_error *undo_acquire(struct server *server, const PbAcquireLeaseResponse *reply)
{
    /* One with a key may be older than the call, and whoever has the key can find it again. */
    if (!reply->lease || !reply->lease->id || *reply->lease->key)
        return NULL;
    return owe(server, &(struct targets){EFFECT_RELEASE, .leases = {&reply->lease->id, 1}});
}

static gpupool_error *undo_draft(gpupool_lease *lease, const char *name)
{
    if (drafts_have(lease, name))
        return NULL;
    return owe(lease->server, &(struct targets){EFFECT_ABANDON, {&lease->id, 1}, .name = name});
}

static gpupool_error *undo_open(gpupool_lease *lease, const char *name,
                                const PbOpenNameResponse *reply)
{
    if (reply->writer)
        return undo_draft(lease, name);
    return owe_free_of_allocations(lease, reply->allocations, reply->n_allocations);
}

static gpupool_lease *find_lease(const struct server *server, const struct targets *targets)
{
    INVARIANT(client_is_locked(server->client));
    gpupool_lease *lease;
    LIST_FOREACH (lease, &server->leases, in_server)
        if (!lease->loss && ids_find(targets->leases, lease->id))
            return lease;
    return NULL;
}

gpupool_error *undo_reply(struct server *server, const struct targets *targets, const void *reply)
{
    if (targets->effect == EFFECT_ACQUIRE)
        return undo_acquire(server, reply);
    /* A lease that has been released takes all that it holds with it. */
    gpupool_lease *lease = find_lease(server, targets);
    if (!lease)
        return NULL;
    if (targets->effect == EFFECT_OPEN)
        return undo_open(lease, targets->name, reply);
    if (targets->effect == EFFECT_HOLD) {
        const PbHoldResponse *held = reply;
        return owe_free_of_allocations(lease, held->allocations, held->n_allocations);
    }
    INVARIANT(targets->effect == EFFECT_ALLOCATE);
    const PbAllocateResponse *allocated = reply;
    return owe_free(lease, (struct ids){allocated->allocation_ids,
                                        min_u64(allocated->n_allocation_ids, MAX_BATCH_ITEMS)});
}

/* NULL for a call that creates nothing. */
static const ProtobufCMessageDescriptor *reply_type_of(enum effect effect)
{
    switch (effect) {
    case EFFECT_ACQUIRE:
        return PB_TYPE(acquire_lease_response);
    case EFFECT_ALLOCATE:
        return PB_TYPE(allocate_response);
    case EFFECT_HOLD:
        return PB_TYPE(hold_response);
    case EFFECT_OPEN:
        return PB_TYPE(open_name_response);
    default:
        return NULL;
    }
}

gpupool_error *undo_packed_reply(struct server *server, const struct targets *targets,
                                 ProtobufCBinaryData packed)
{
    const ProtobufCMessageDescriptor *type = reply_type_of(targets->effect);
    void *reply = NULL;
    if (!type)
        return NULL;
    TRY(wire_unpack_flat(packed.data, packed.len, type, &reply));
    gpupool_error *error = undo_reply(server, targets, reply);
    wire_free(reply);
    return error;
}

struct listed_lease {
    struct server *server;
    uint64_t id;
};

/* The lease may be released whenever the lock is dropped, so each page looks for it anew. */
static gpupool_error *owe_free_of_page(const PbListAllocationsResponse *page, void *state)
{
    struct listed_lease *listed = state;
    gpupool_lease *lease =
        find_lease(listed->server, &(struct targets){.leases = {&listed->id, 1}});
    if (!lease)
        return NULL;
    return owe_free_of_allocations(lease, page->allocations, page->n_allocations);
}

gpupool_error *undo_forgotten(const struct call_context *context, const struct targets *targets,
                              struct session session)
{
    /* A lease that nobody renews runs out by itself. */
    if (!effect_creates(targets->effect) || targets->effect == EFFECT_ACQUIRE)
        return NULL;
    gpupool_lease *lease = find_lease(context->server, targets);
    if (!lease)
        return NULL;
    if (targets->effect == EFFECT_OPEN)
        TRY(undo_draft(lease, targets->name));

    struct listed_lease listed = {context->server, lease->id};
    return session_list_made(context, session, listed.id, owe_free_of_page, &listed);
}
