#include "server/node/allocations.h"

#include <stdlib.h>

#include "server/base/field_checks.h"
#include "server/node/dedup.h"
#include "server/node/slow_calls.h"

/* ---- Free ---- */

static gpupool_error *free_allocations(const struct caller *caller, struct allocation_ids batch)
{
    TRY(check_count("allocation ids", batch.count, MAX_BATCH_ITEMS));
    if (batch.count) {
        node_end_closed_mappings(caller->node);
        device_free(node_device_of(caller->node, batch.lease_id), caller_scope(caller),
                    batch.lease_id, batch.ids, batch.count);
    }
    return NULL;
}

static void serve_free(const struct caller *caller, const void *arguments)
{
    const struct allocation_ids *batch = arguments;
    caller_finish(caller, free_allocations(caller, *batch), NULL);
}

void node_free(const struct caller *caller, const struct allocation_ids *request)
{
    slow_call_submit_if_large(caller, node_device_of(caller->node, request->lease_id),
                              request->count, serve_free, request, sizeof *request);
}

/* ---- Allocate ---- */

struct allocate_call {
    struct dedup_call dedup;
    struct allocate_job job;
    struct allocate_request request;
    struct allocation_spec specs[]; /* The ids follow. */
};

static void digest_arguments(struct dedup_call *dedup, SHA256_CTX *digest)
{
    const struct allocate_request *request =
        &CONTAINER_OF(dedup, struct allocate_call, dedup)->request;
    digest_number(digest, request->lease_id);
    digest_number(digest, request->is_brief);
    digest_number(digest, request->free_count);
    for (size_t i = 0; i < request->free_count; i++)
        digest_number(digest, request->free_ids[i]);
    for (size_t i = 0; i < request->spec_count; i++) {
        struct spec_request spec = request->read_spec(request->specs, i);
        digest_number(digest, spec.size_bytes);
        digest_number(digest, spec.alignment);
        digest_number(digest, spec.element_size);
        digest_number(digest, spec.heap_number);
        digest_number(digest, spec.is_mappable);
        digest_text(digest, spec.label);
        digest_text(digest, spec.element_type);
    }
}

static size_t id_bytes(const struct allocate_call *call)
{
    return call->request.spec_count * sizeof *call->job.ids;
}

static void add_allocated(const struct allocate_call *call, const uint64_t *ids,
                          struct reply *reply)
{
    const struct allocate_request *request = &call->request;
    if (request->is_brief) {
        request->add_ids(reply, ids, request->spec_count);
        return;
    }
    for (size_t i = 0; i < request->spec_count; i++) {
        struct allocation_info info =
            describe_spec(call->job.device, ids[i], &call->specs[i], &request->lease_id);
        request->add_allocation(reply, &info);
    }
}

/* The memo has only the ids, since a repeat brings all the rest. */
static void answer_without_running(struct dedup_call *dedup, gpupool_error *error, const void *memo,
                                   size_t memo_bytes)
{
    struct allocate_call *call = CONTAINER_OF(dedup, struct allocate_call, dedup);
    struct reply reply = {0};
    INVARIANT(error || memo_bytes == id_bytes(call));
    if (!error)
        add_allocated(call, memo, &reply);
    caller_finish(&dedup->caller, error, &reply);
    free(call);
}

static void on_allocated(struct job *job, gpupool_error *error)
{
    struct allocate_call *call = CONTAINER_OF(job, struct allocate_call, job.job);
    struct reply reply = {0};
    INVARIANT(!holds_mutex(&call->job.device->lock));
    if (!error) {
        add_allocated(call, call->job.ids, &reply);
        error = dedup_commit(&call->dedup, &reply, call->job.ids, id_bytes(call));
        if (error)
            device_free(call->job.device, ALL_TENANTS, call->request.lease_id, call->job.ids,
                        call->request.spec_count);
    }
    dedup_finish(&call->dedup, error, &reply);
    alloc_batch_destroy(&call->job.batch);
    free(call);
}

/* The caller frees *out, after a failure too. */
static gpupool_error *allocate_call_new(const struct caller *caller,
                                        const struct allocate_request *request,
                                        struct allocate_call **out)
{
    size_t count = request->spec_count;
    if (count == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "the request has no specs");
    TRY(check_count("specs", count, MAX_BATCH_ITEMS));
    struct allocate_call *call =
        calloc(1, sizeof *call + count * (sizeof *call->specs + sizeof *call->job.ids));
    if (!call)
        return error_no_memory();
    *out = call;
    call->dedup.caller = *caller;
    call->dedup.digest_arguments = digest_arguments;
    call->dedup.answer_without_running = answer_without_running;
    call->request = *request;
    call->job.job = (struct job){.in_queue.tenant = caller->tenant, .done = on_allocated};
    call->job.device = node_device_of(caller->node, request->lease_id);
    call->dedup.device = call->job.device;
    call->job.ids = (uint64_t *)&call->specs[count];
    for (size_t i = 0; i < count; i++) {
        struct spec_request spec = request->read_spec(request->specs, i);
        TRY(spec_from_request(&spec, &call->specs[i]));
    }
    return NULL;
}

static gpupool_error *prepare_batch(struct allocate_call *call)
{
    const struct caller *caller = &call->dedup.caller;
    TRY(node_require_running(caller->node));
    TRY(alloc_batch_init(&call->job.batch, caller_scope(caller), call->request.lease_id,
                         call->specs, call->request.spec_count));
    call->job.batch.origin = caller->origin;
    call->job.batch.call = dedup_call_key(&call->dedup);
    return NULL;
}

static void serve_allocate(const struct caller *caller, const void *arguments)
{
    const struct allocate_request *request = arguments;
    struct allocation_ids to_free = {request->lease_id, request->free_ids, request->free_count};
    struct allocate_call *call = NULL;
    gpupool_error *error = free_allocations(caller, to_free);
    if (!error)
        error = allocate_call_new(caller, request, &call);
    if (error) {
        free(call);
        caller_finish(caller, error, NULL);
        return;
    }
    if (!dedup_begin(&call->dedup, request->request_id))
        return;

    error = prepare_batch(call);
    if (error)
        on_allocated(&call->job.job, error);
    else
        device_allocate(&call->job);
}

void node_allocate(const struct caller *caller, const struct allocate_request *request)
{
    slow_call_submit_if_large(caller, node_device_of(caller->node, request->lease_id),
                              request->spec_count + request->free_count, serve_allocate, request,
                              sizeof *request);
}

/* ---- Hold ---- */

struct hold_call {
    struct allocation_ids batch;
    allocation_visitor *add_allocation;
};

static gpupool_error *hold(const struct caller *caller, struct device *device,
                           const struct hold_call *call, struct reply *reply)
{
    const struct allocation_ids *batch = &call->batch;
    struct allocation *allocations[MAX_BATCH_ITEMS];
    struct lease *lease = NULL;
    INVARIANT(holds_mutex(&device->lock));
    TRY(check_count("allocation ids", batch->count, MAX_BATCH_ITEMS));
    TRY(lease_require(&device->ledger, caller_scope(caller), batch->lease_id, &lease));
    for (size_t i = 0; i < batch->count; i++)
        TRY(allocation_require_holdable(lease, batch->ids[i], &allocations[i]));
    TRY(lease_hold(&device->ledger, lease, allocations, batch->count));
    allocation_note_origin(&device->ledger, lease, allocations, batch->count, caller->origin);

    for (size_t i = 0; i < batch->count; i++) {
        struct allocation_info info = describe_allocation(device, allocations[i], &lease->id);
        call->add_allocation(reply, &info);
    }
    return NULL;
}

static void serve_hold(const struct caller *caller, const void *arguments)
{
    const struct hold_call *call = arguments;
    struct device *device = node_device_of(caller->node, call->batch.lease_id);
    struct reply reply = {0};
    device_enter(device);
    gpupool_error *error = hold(caller, device, call, &reply);
    device_leave(device);
    caller_finish(caller, error, &reply);
}

void node_hold(const struct caller *caller, const struct allocation_ids *request,
               allocation_visitor *add_allocation)
{
    struct hold_call call = {*request, add_allocation};
    slow_call_submit_if_large(caller, node_device_of(caller->node, request->lease_id),
                              request->count, serve_hold, &call, sizeof call);
}

/* ---- ListAllocations ---- */

struct allocation_listing {
    struct listing listing;
    struct allocation_query query;
};

static void describe_owners(const struct shared_owners *owners, uint64_t lease_ids[LISTED_HOLDERS],
                            struct listed_allocation *out)
{
    out->is_orphaned = owners->is_orphaned;
    if (owners->name)
        out->name = owners->name->text;
    out->mapping_count = owners->mapping_count;
    out->allocation.lease_count = 0;
    for (const struct hold *hold = LIST_FIRST(&owners->holds);
         hold && out->allocation.lease_count < LISTED_HOLDERS; hold = LIST_NEXT(hold, in_owners))
        lease_ids[out->allocation.lease_count++] = hold->lease->id;
    for (const struct mapping *mapping = LIST_FIRST(&owners->mappings);
         mapping && out->listed_mapping_count < LISTED_MAPPINGS;
         mapping = LIST_NEXT(mapping, in_owners))
        out->mappings[out->listed_mapping_count++] = describe_mapping(mapping);
}

static void add_listed(struct reply *reply, const struct device *device,
                       const struct allocation *allocation, const struct allocation_query *query)
{
    uint64_t lease_ids[LISTED_HOLDERS];
    lease_ids[0] = allocation->lease ? allocation->lease->id : 0;
    struct listed_allocation listed = {
        .allocation = describe_allocation(device, allocation, lease_ids),
        .tenant = allocation_account(allocation)->tenant->name,
        .name = "",
    };
    if (allocation->shared_owners)
        describe_owners(allocation->shared_owners, lease_ids, &listed);
    query->add_allocation(reply, &listed);
}

static const struct allocation *next_allocation(const struct page *page, struct ledger *ledger,
                                                struct lease *lease)
{
    if (lease)
        return allocation_after_in(lease, page->last_id);
    return allocation_after(ledger, page->scope, page->last_id);
}

static void fill_page(struct page *page, struct device *device, const struct listing *listing)
{
    const struct allocation_query *query =
        &CONTAINER_OF(listing, struct allocation_listing, listing)->query;
    struct lease *lease = lease_find(&device->ledger, page->scope, query->lease_id);
    if (query->lease_id && !lease)
        return;
    for (;;) {
        const struct allocation *allocation = next_allocation(page, &device->ledger, lease);
        if (!allocation || !page_takes(page, allocation->id))
            return;
        if (allocation_is_live(allocation) &&
            (lease || allocation_is_in_scope(allocation, page->scope)) &&
            (!query->origin.session_id || allocation_has_origin(lease, allocation, query->origin)))
            add_listed(&page->reply, device, allocation, query);
    }
}

static gpupool_error *check_query(const struct caller *caller, const struct allocation_query *query)
{
    if (!query->lease_id && query->origin.session_id)
        return error_new(STATUS_INVALID_ARGUMENT, "a session_id needs a lease_id");
    if (!query->lease_id)
        return NULL;
    struct device *device = node_device_of(caller->node, query->lease_id);
    struct lease *lease;
    gpupool_error *error =
        lease_require(device_enter(device), caller_scope(caller), query->lease_id, &lease);
    device_leave(device);
    return error;
}

void node_list_allocations(const struct caller *caller, struct page_request page,
                           struct allocation_query query)
{
    struct allocation_listing own = {{.request = page, .fill = fill_page}, query};
    gpupool_error *error = check_query(caller, &query);
    if (error)
        caller_finish(caller, error, NULL);
    else
        page_serve(caller, &own.listing, sizeof own);
}
