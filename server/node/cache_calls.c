#include "server/node/cache_calls.h"

#include "server/node/slow_calls.h"

/* ---- FindKeys and DeleteKeys ---- */

struct keys_call {
    enum cache_verb verb;
    struct keys_request request;
    flags_visitor *add_flags;
};

static void serve_keys(const struct caller *caller, const void *arguments)
{
    const struct keys_call *call = arguments;
    struct cache_batch batch;
    struct reply reply = {0};
    gpupool_error *error = cache_keys_open(&batch, caller, call->verb, &call->request);
    if (!error) {
        cache_keys_tell(&batch, call->add_flags, &reply);
        cache_keys_close(&batch);
    }
    caller_finish(caller, error, &reply);
}

void node_act_on_keys(const struct caller *caller, enum cache_verb verb,
                      const struct keys_request *request, flags_visitor *add_flags)
{
    INVARIANT(verb == CACHE_FIND || verb == CACHE_DELETE);
    struct keys_call call = {verb, *request, add_flags};
    /* One with too many keys is refused at once, so that it keeps no memory in the queue. */
    if (request->key_count <= MAX_UNQUEUED_KEYS || request->key_count > MAX_CACHE_KEYS)
        serve_keys(caller, &call);
    else
        slow_call_submit(caller, caller->node->devices[0], serve_keys, &call, sizeof call);
}

/* ---- ListNamespaces ---- */

struct namespace_listing {
    struct listing listing;
    namespace_visitor *add_namespace;
};

static void fill_page(struct page *page, struct device *device, const struct listing *listing)
{
    const struct namespace_listing *own = CONTAINER_OF(listing, struct namespace_listing, listing);
    for (;;) {
        const struct cache_namespace *next =
            namespace_after(&device->ledger, page->scope, page->last_id);
        if (!next || !page_takes(page, next->id))
            return;
        struct namespace_info info = {.name = next->name,
                                      .tenant = next->owner->account->tenant->name,
                                      .device = device->backend->properties.uuid,
                                      .entry_count = next->table.entry_count,
                                      .size_bytes = next->value_bytes};
        if (info.entry_count)
            own->add_namespace(&page->reply, &info);
    }
}

void node_list_namespaces(const struct caller *caller, struct page_request page,
                          namespace_visitor *add_namespace)
{
    struct namespace_listing own = {{.request = page, .fill = fill_page}, add_namespace};
    page_serve(caller, &own.listing, sizeof own);
}

/* ---- ClearNamespace ---- */

gpupool_error *node_clear_namespace(const struct caller *caller, const char *name_space,
                                    const char *tenant, struct namespace_info *out)
{
    struct tenant *owner = NULL;
    TRY(cache_check_namespace(name_space));
    TRY(node_find_tenant(caller, tenant, &owner));
    *out = (struct namespace_info){0};
    for (size_t i = 0; i < caller->node->device_count; i++) {
        struct ledger *ledger = device_enter(caller->node->devices[i]);
        struct cache_namespace *found =
            namespace_find(tenant_cache_find(ledger, owner), name_space);
        if (found) {
            out->entry_count += found->table.entry_count;
            out->size_bytes += found->value_bytes;
            namespace_clear(ledger, found);
        }
        device_leave(caller->node->devices[i]);
    }
    return NULL;
}
