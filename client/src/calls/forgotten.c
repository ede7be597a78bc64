#include "client/src/calls/forgotten.h"

#include <string.h>

/* ---- Allocations ---- */

struct matching {
    const struct server *server;
    const PbAllocateRequest *request;
    uint64_t *ids; /* One for each spec, and 0 until it is found. */
    size_t found_count;
};

/* The specs of one of the library's requests differ only in their sizes. */
static gpupool_error *match_page(const PbListAllocationsResponse *page, void *state)
{
    struct matching *matching = state;
    const PbAllocateRequest *request = matching->request;
    for (size_t i = 0; i < page->n_allocations; i++) {
        const PbAllocation *allocation = page->allocations[i];
        size_t at = 0;
        while (at < request->n_specs &&
               (matching->ids[at] || request->specs[at]->size_bytes != allocation->size_bytes))
            at++;
        if (at == request->n_specs)
            return bad_reply(matching->server, "lists an allocation that was not asked for");
        matching->ids[at] = allocation->id;
        matching->found_count++;
    }
    return NULL;
}

gpupool_error *forgotten_find_allocated(const struct call_context *context, struct session session,
                                        const PbAllocateRequest *request, PbAllocateResponse **out,
                                        bool *out_is_found)
{
    INVARIANT(request->brief);
    size_t id_bytes = request->n_specs * sizeof(uint64_t);
    PbAllocateResponse *reply = wire_new(sizeof *reply + id_bytes);
    if (!reply)
        return error_no_memory();
    *reply = pb_allocate_response();
    reply->allocation_ids = memset(reply + 1, 0, id_bytes);
    reply->n_allocation_ids = request->n_specs;

    struct matching matching = {context->server, request, reply->allocation_ids, 0};
    gpupool_error *error =
        session_list_made(context, session, request->lease_id, match_page, &matching);
    /* The call made all or none, so only a lease that has ended meanwhile shows some. */
    *out_is_found = !error && matching.found_count == request->n_specs;
    if (*out_is_found)
        *out = reply;
    else
        wire_free(reply);
    return error;
}

/* ---- Holds and drafts ---- */

gpupool_error *forgotten_set_aside(struct server *server, struct change *change)
{
    struct change *aside = NULL;
    TRY(change_begin(server, &change->targets, &aside));
    aside->session = change->session;
    aside->is_in_doubt = true;
    aside->forgotten = change->forgotten;
    change->forgotten = aside;
    return NULL;
}

void forgotten_leave(struct server *server, struct change *change, bool has_succeeded)
{
    while (change->forgotten) {
        struct change *aside = change->forgotten;
        change->forgotten = aside->forgotten;
        aside->forgotten = NULL;
        /* Any draft is the caller's now. A hold that it took over has a new origin. */
        if (has_succeeded)
            aside->targets = (struct targets){EFFECT_HOLD, .leases = aside->targets.leases};
        change_leave(server, aside);
    }
}
