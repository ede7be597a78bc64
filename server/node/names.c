#include "server/node/names.h"

#include <stdlib.h>

#include "common/text.h"
#include "server/base/clock.h"
#include "server/base/field_checks.h"

/* A wait is looked at again only after a change or a tick, so one this short is no wait at all. */
#define NEGLIGIBLE_WAIT MILLISECOND

/* Adding up so many of a name's allocations holds the lock for as long as listing one name does. */
enum { ALLOCATIONS_PER_ITEM = 64 };

static gpupool_error *check_name(const char *name)
{
    if (!*name)
        return error_new(STATUS_INVALID_ARGUMENT, "the name is empty");
    return check_text("the name", name, MAX_NAME_BYTES);
}

/* ---- OpenName ---- */

struct open_call {
    struct name_waiter waiter;
    struct caller caller;
    const struct tenant *tenant; /* The lease's, once that has been found. */
    uint64_t lease_id, deadline;
    enum open_mode mode;
    struct open_visitors visitors;
    char name[MAX_NAME_BYTES + 1];
};

static bool may_wait(enum open_mode mode)
{
    return mode == OPEN_OR_WAIT || mode == OPEN_OR_CREATE;
}

static gpupool_error *open_name(struct open_call *call, struct device *device, struct reply *reply)
{
    const struct caller *caller = &call->caller;
    struct lease *lease = NULL;
    struct name *name = NULL;
    INVARIANT(holds_mutex(&device->lock));
    TRY(lease_require(&device->ledger, caller_scope(caller), call->lease_id, &lease));
    call->tenant = lease->account->tenant;
    /* While the node drains, nobody could write it. */
    if (may_wait(call->mode) && !name_find(lease->account, call->name))
        TRY(node_require_running(caller->node));
    TRY(name_open(&device->ledger, lease, call->name, call->mode == OPEN_OR_CREATE, &name));
    allocation_note_origin(&device->ledger, lease, name->allocations, name->count, caller->origin);

    for (size_t i = 0; i < name->count; i++) {
        struct allocation_info info = describe_allocation(device, name->allocations[i], &lease->id);
        call->visitors.add_allocation(reply, &info);
    }
    struct iovec metadata = {0};
    if (!name->writer)
        metadata = (struct iovec){name_metadata(name), name->metadata_bytes};
    call->visitors.add_outcome(reply, name->writer != NULL, metadata);
    return NULL;
}

/* True if the call has been answered. */
static bool try_to_open(struct name_waiter *waiter)
{
    struct open_call *call = CONTAINER_OF(waiter, struct open_call, waiter);
    struct node *node = call->caller.node;
    struct device *device = node_device_of(node, call->lease_id);
    struct reply reply = {0};
    INVARIANT(!holds_mutex(&node->name_waiters.lock));
    /* One that has gone must not become the writer. */
    gpupool_error *error = caller_check_cancelled(&call->caller);
    if (error) {
        caller_finish(&call->caller, error, NULL);
        return true;
    }
    /* Many tries may follow each other, and must not shut others out of the device. */
    device_reenter(device);
    uint64_t now = device->ledger.now;
    error = open_name(call, device, &reply);
    device_leave(device);

    if (error_is(error, STATUS_NOT_FOUND) && now < call->deadline) {
        error_free(error);
        if (!node->is_stopping)
            return false;
        error = node_require_running(node);
    }
    caller_finish(&call->caller, error, &reply);
    return true;
}

static uint64_t deadline_of(enum open_mode mode, uint64_t max_wait)
{
    if (!may_wait(mode))
        return 0;
    if (max_wait == 0)
        return UINT64_MAX;
    if (max_wait <= NEGLIGIBLE_WAIT)
        return 0;
    return add_ceiling(lease_clock_now(), max_wait);
}

static gpupool_error *open_call_new(const struct caller *caller, const struct open_request *request,
                                    struct open_call **out)
{
    TRY(check_name(request->name));
    if (request->mode > OPEN_OR_CREATE)
        return error_new(STATUS_INVALID_ARGUMENT, "there is no mode number %d", (int)request->mode);
    if (request->max_wait == UINT64_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the max_wait is negative or too long");
    struct open_call *call = malloc(sizeof *call);
    if (!call)
        return error_no_memory();
    *call = (struct open_call){.waiter.try_again = try_to_open,
                               .caller = *caller,
                               .lease_id = request->lease_id,
                               .deadline = deadline_of(request->mode, request->max_wait),
                               .mode = request->mode,
                               .visitors = request->visitors};
    text_copy(call->name, sizeof call->name, request->name);
    *out = call;
    return NULL;
}

void node_open_name(const struct caller *caller, const struct open_request *request)
{
    struct open_call *call = NULL;
    gpupool_error *error = open_call_new(caller, request, &call);
    if (error) {
        caller_finish(caller, error, NULL);
        return;
    }
    caller_drop_request(caller);
    if (try_to_open(&call->waiter)) {
        free(call);
        return;
    }
    error = name_waiters_add(&caller->node->name_waiters, call->tenant, &call->waiter);
    if (error) {
        caller_finish(caller, error, NULL);
        free(call);
    }
}

/* ---- SealName ---- */

static gpupool_error *check_contents(const char *name, const struct name_contents *contents)
{
    TRY(check_name(name));
    TRY(check_count("allocation ids", contents->count, MAX_BATCH_ITEMS));
    TRY(check_count("bytes of metadata", contents->metadata_bytes, MAX_METADATA_BYTES));
    if (contents->linger == UINT64_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the linger is negative or too long");
    return NULL;
}

static gpupool_error *seal_in_ledger(const struct caller *caller, struct ledger *ledger,
                                     struct lease *lease, const char *text,
                                     const struct name_contents *contents)
{
    struct call_key key = caller_key(caller);
    struct receipt *receipt = NULL;
    TRY(receipt_prepare(ledger, &key, &receipt));
    gpupool_error *error = name_seal(ledger, lease, text, contents);
    if (error)
        receipt_discard(receipt);
    else
        receipt_issue(ledger, receipt, (struct iovec){0});
    return error;
}

static gpupool_error *seal(const struct caller *caller, const struct seal_request *request,
                           const struct tenant **out_owner)
{
    struct name_contents contents = request->contents;
    if (!request->has_linger)
        contents.linger = DEFAULT_LINGER;
    TRY(check_contents(request->name, &contents));

    struct device *device = node_device_of(caller->node, request->lease_id);
    struct lease *lease = NULL;
    struct ledger *ledger = device_enter(device);
    gpupool_error *error = lease_require(ledger, caller_scope(caller), request->lease_id, &lease);
    if (!error) {
        *out_owner = lease->account->tenant;
        error = seal_in_ledger(caller, ledger, lease, request->name, &contents);
    }
    device_leave(device);
    return error;
}

void node_seal_name(const struct caller *caller, const struct seal_request *request)
{
    const struct tenant *owner = NULL;
    gpupool_error *error = seal(caller, request, &owner);
    caller_drop_request(caller);
    if (error)
        caller_finish(caller, error, NULL);
    else
        name_waiters_finish_seal(&caller->node->name_waiters, owner, caller);
}

/* ---- DeleteName ---- */

static void delete_if_writer(const struct caller *caller, uint64_t lease_id, const char *text)
{
    struct device *device = node_device_of(caller->node, lease_id);
    struct ledger *ledger = device_enter(device);
    struct lease *lease = lease_find(ledger, caller_scope(caller), lease_id);
    if (lease) {
        struct name *name = name_find(lease->account, text);
        if (name && name->writer == lease)
            name_delete(ledger, name);
    }
    device_leave(device);
}

static gpupool_error *delete_from_ledger(const struct caller *caller, struct ledger *ledger,
                                         const struct tenant *tenant,
                                         const struct delete_request *request)
{
    struct name *name = name_find(account_find(ledger, tenant), request->name);
    if (!name)
        return error_new(STATUS_NOT_FOUND, "there is no name \"%s\" on device %u",
                         text_escaped(request->name).text, ledger->config.device_index);
    if (request->only_if_unused && !name_is_unused(name))
        return error_new(STATUS_WRONG_STATE, "the name \"%s\" is in use on device %u",
                         text_escaped(request->name).text, ledger->config.device_index);
    struct call_key key = caller_key(caller);
    struct receipt *receipt = NULL;
    TRY(receipt_prepare(ledger, &key, &receipt));
    name_delete(ledger, name);
    receipt_issue(ledger, receipt, (struct iovec){0});
    return NULL;
}

static gpupool_error *delete_name(const struct caller *caller, const struct delete_request *request)
{
    struct device *device = NULL;
    struct tenant *tenant = NULL;
    TRY(check_name(request->name));
    if (request->writer_lease_id) {
        delete_if_writer(caller, request->writer_lease_id, request->name);
        return NULL;
    }
    TRY(node_find_device(caller, request->device, &device));
    TRY(node_find_tenant(caller, request->tenant, &tenant));

    gpupool_error *error = delete_from_ledger(caller, device_enter(device), tenant, request);
    device_leave(device);
    return error;
}

gpupool_error *node_delete_name(const struct caller *caller, const struct delete_request *request)
{
    node_end_closed_mappings(caller->node);
    gpupool_error *error = delete_name(caller, request);
    name_waiters_retry(&caller->node->name_waiters);
    return error;
}

/* ---- ListNames ---- */

struct name_listing {
    struct listing listing;
    const char *text;
    name_visitor *add_name;
};

static struct name_info describe_name(const struct device *device, const struct name *name)
{
    INVARIANT(holds_mutex(&device->lock));
    struct name_info info = {
        .id = name->id,
        .writer_lease_id = name->writer_id,
        .text = name->text,
        .device = device->backend->properties.uuid,
        .tenant = name->account->tenant->name,
        .labels = name->labels,
        .created_at = name->created_at,
        .linger = name->linger,
        .expires_in = subtract_floor(name->deadline, device->ledger.now),
        .allocation_count = name->count,
        .active_bytes = name_active_bytes(name),
        .metadata_bytes = name->metadata_bytes,
        .is_sealed = !name->writer,
        .is_kept = name->is_kept,
        .is_evictable = name->is_evictable,
        .is_lingering = name->is_lingering,
    };
    for (size_t i = 0; i < name->count; i++) {
        const struct allocation *allocation = name->allocations[i];
        info.size_bytes += allocation->spec.size_bytes;
        info.holder_count = max_u64(info.holder_count, allocation->shared_owners->hold_count);
    }
    return info;
}

/* An admin sees one for each tenant that has the text. */
static const struct name *next_name(const struct page *page, struct ledger *ledger,
                                    const char *text)
{
    if (!*text)
        return name_after(ledger, page->scope, page->last_id);
    const struct name *first = NULL;
    FOR_EACH_ACCOUNT (account, ledger, page->scope) {
        const struct name *name = name_find(account, text);
        if (name && name->id > page->last_id && (!first || name->id < first->id))
            first = name;
    }
    return first;
}

static void fill_page(struct page *page, struct device *device, const struct listing *listing)
{
    const struct name_listing *own = CONTAINER_OF(listing, struct name_listing, listing);
    for (;;) {
        const struct name *name = next_name(page, &device->ledger, own->text);
        if (!name || !page_takes(page, name->id))
            return;
        struct name_info info = describe_name(device, name);
        own->add_name(&page->reply, &info);
        page->room = subtract_floor(page->room, name->count / ALLOCATIONS_PER_ITEM);
    }
}

void node_list_names(const struct caller *caller, struct page_request page, const char *text,
                     name_visitor *add_name)
{
    struct name_listing own = {{.request = page, .fill = fill_page}, text, add_name};
    gpupool_error *error = check_text("the name", text, MAX_NAME_BYTES);
    if (error)
        caller_finish(caller, error, NULL);
    else
        page_serve(caller, &own.listing, sizeof own);
}
