/* MemoryService: names. */
#include <stdlib.h>

#include "common/text.h"
#include "server/device/clock.h"
#include "server/service/check.h"
#include "server/service/encode.h"
#include "server/service/map_socket.h"
#include "server/service/reply.h"

/* An OpenName that waits. It holds no thread, and is tried again after each seal and each tick. */
struct opener {
    struct rpc_call *call;
    uint64_t lease_id, deadline;
    int mode;
    char name[MAX_NAME_BYTES + 1];
    TAILQ_ENTRY(opener) in_service;
};

static gpupool_error *check_name(const char *name)
{
    return *name ? check_text("the name", name, MAX_NAME_BYTES)
                 : error_new(STATUS_INVALID_ARGUMENT, "the name is empty");
}

static gpupool_error *open_name(struct service *service, struct device *device,
                                const struct opener *opener, struct reply *reply)
{
    bool may_create = opener->mode == OPEN_MODE(CREATE);
    struct lease *lease = NULL;
    struct name *name = NULL;
    TRY(lease_require(&device->books, viewer_of(opener->call), opener->lease_id, &lease));
    /* While the server drains, nobody could write it. */
    if (opener->mode > OPEN_MODE(FAIL) && !name_find(lease->share, opener->name))
        TRY(service_require_running(service));
    TRY(name_open(&device->books, lease, opener->name, may_create, &name));

    for (size_t i = 0; i < name->count; i++) {
        PbAllocation item = encode_held(device, name->allocations[i], &lease->id);
        PbOpenNameResponse part = pb_open_name_response();
        part.n_allocations = 1;
        part.allocations = (PbAllocation *[]){&item};
        reply_add(reply, &part);
    }
    PbOpenNameResponse rest = pb_open_name_response();
    if (!(rest.writer = name->writer != NULL))
        rest.metadata = (ProtobufCBinaryData){name->metadata_bytes, name_metadata(name)};
    reply_add(reply, &rest);
    return NULL;
}

/* True if the call has been answered. */
static bool try_to_open(struct service *service, const struct opener *opener)
{
    struct device *device = service_device_of(service, opener->lease_id);
    struct reply reply = {0};
    /* One that has gone must not become the writer. */
    if (rpc_call_is_cancelled(opener->call)) {
        rpc_call_reply(opener->call, error_new(STATUS_CANCELLED, "the call was cancelled"), NULL);
        return true;
    }
    uint64_t now = device_lock(device)->now;
    gpupool_error *error = open_name(service, device, opener, &reply);
    device_unlock(device);

    if (error_is(error, STATUS_NOT_FOUND) && now < opener->deadline) {
        error_free(error);
        if (!service->is_stopping)
            return false;
        error = service_require_running(service);
    }
    reply_send(opener->call, error, &reply);
    return true;
}

void openers_update(struct service *service)
{
    uv_mutex_lock(&service->openers_lock);
    for (struct opener *opener = TAILQ_FIRST(&service->openers), *next; opener; opener = next) {
        next = TAILQ_NEXT(opener, in_service);
        if (try_to_open(service, opener)) {
            TAILQ_REMOVE(&service->openers, opener, in_service);
            free(opener);
        }
    }
    uv_mutex_unlock(&service->openers_lock);
}

static gpupool_error *decode_open(const PbOpenNameRequest *request, struct opener *out)
{
    uint64_t max_wait = PB_NANOSECONDS(request->max_wait);
    TRY(check_name(request->name));
    if ((uint32_t)request->mode > OPEN_MODE(CREATE))
        return error_new(STATUS_INVALID_ARGUMENT, "there is no mode number %d", (int)request->mode);
    if (max_wait == UINT64_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the max_wait is negative or too long");
    out->lease_id = request->lease_id;
    out->mode = (int)request->mode;
    memcpy(out->name, request->name, strlen(request->name));
    out->deadline = request->mode <= OPEN_MODE(FAIL) ? 0
                    : max_wait                       ? add_ceiling(lease_clock_now(), max_wait)
                                                     : UINT64_MAX;
    return NULL;
}

void handle_open_name(struct rpc_call *call, const void *message)
{
    struct service *service = rpc_call_context(call);
    struct opener *opener = calloc(1, sizeof *opener);
    gpupool_error *error = opener ? decode_open(message, opener) : error_no_memory();
    if (error) {
        rpc_call_reply(call, error, NULL);
        free(opener);
        return;
    }
    opener->call = call;
    rpc_call_drop_request(call);
    uv_mutex_lock(&service->openers_lock);
    if (try_to_open(service, opener))
        free(opener);
    else
        TAILQ_INSERT_TAIL(&service->openers, opener, in_service);
    uv_mutex_unlock(&service->openers_lock);
}

static gpupool_error *seal(struct books *books, const struct tenant *viewer,
                           const PbSealNameRequest *request)
{
    struct name_contents contents = {
        .allocation_ids = request->allocation_ids,
        .count = request->n_allocation_ids,
        .metadata = request->metadata.data,
        .metadata_bytes = request->metadata.len,
        .linger = request->linger ? PB_NANOSECONDS(request->linger) : DEFAULT_LINGER,
        .is_kept = request->keep,
    };
    struct lease *lease = NULL;
    TRY(check_name(request->name));
    TRY(check_count("allocation ids", contents.count, MAX_BATCH_ITEMS));
    TRY(check_count("bytes of metadata", contents.metadata_bytes, MAX_METADATA_BYTES));
    if (contents.linger == UINT64_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the linger is negative or too long");
    TRY(lease_require(books, viewer, request->lease_id, &lease));
    return name_seal(books, lease, request->name, &contents);
}

void handle_seal_name(struct rpc_call *call, const void *message)
{
    const PbSealNameRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct device *device = service_device_of(service, request->lease_id);
    gpupool_error *error = seal(device_lock(device), viewer_of(call), request);
    device_unlock(device);
    /* Before the writer hears, so that a name with no linger reaches those who waited for it. */
    if (!error)
        openers_update(service);
    PbSealNameResponse reply = pb_seal_name_response();
    rpc_call_reply(call, error, &reply);
}

static void abandon(struct device *device, const struct tenant *viewer,
                    const PbDeleteNameRequest *request)
{
    struct books *books = device_lock(device);
    struct lease *lease = lease_find(books, viewer, request->writer_lease_id);
    struct name *name = lease ? name_find(lease->share, request->name) : NULL;
    if (name && name->writer == lease)
        name_delete(books, name);
    device_unlock(device);
}

static gpupool_error *delete_name(struct rpc_call *call, const PbDeleteNameRequest *request)
{
    struct service *service = rpc_call_context(call);
    struct device *device = NULL;
    struct tenant *tenant = NULL;
    TRY(check_name(request->name));
    if (request->writer_lease_id) {
        abandon(service_device_of(service, request->writer_lease_id), viewer_of(call), request);
        return NULL;
    }
    TRY(service_find(service, request->device, &device));
    TRY(service_find_tenant(call, request->tenant, &tenant));

    struct books *books = device_lock(device);
    struct name *name = name_find(share_find(books, tenant), request->name);
    if (name)
        name_delete(books, name);
    device_unlock(device);
    return name ? NULL
                : error_new(STATUS_NOT_FOUND, "there is no name \"%s\" on device %u",
                            text_escaped(request->name).text, device->config.index);
}

void handle_delete_name(struct rpc_call *call, const void *message)
{
    struct service *service = rpc_call_context(call);
    map_sockets_sweep(service->map_sockets);
    gpupool_error *error = delete_name(call, message);
    openers_update(service);
    PbDeleteNameResponse reply = pb_delete_name_response();
    rpc_call_reply(call, error, &reply);
}

static void add_name(struct reply *reply, const struct device *device, const struct name *name)
{
    struct labels_view labels;
    PbTimestamp created_at = pb_timestamp(name->created_at);
    PbDuration linger = pb_duration(name->linger);
    PbDuration expires_in = pb_duration(subtract_floor(name->deadline, device->books.now));
    PbName item = pb_name();
    item.id = name->id;
    item.name = (char *)name->text;
    item.device = device_uuid(device);
    item.tenant = name->share->tenant->name;
    item.sealed = !name->writer;
    item.writer_lease_id = name->writer_id;
    VIEW_LABELS(&labels, name->labels, &item);
    item.created_at = &created_at;
    item.allocation_count = name->count;
    item.metadata_bytes = name->metadata_bytes;
    item.keep = name->is_kept;
    item.linger = &linger;
    item.expires_in = name->is_lingering ? &expires_in : NULL;
    for (size_t i = 0; i < name->count; i++) {
        const struct allocation *allocation = name->allocations[i];
        item.size_bytes += allocation->spec.size_bytes;
        item.active_bytes += spec_active_bytes(&allocation->spec, device->backend->granule_bytes);
        item.holder_count = max_u64(item.holder_count, allocation->sharing->hold_count);
    }
    PbListNamesResponse part = pb_list_names_response();
    part.n_names = 1;
    part.names = (PbName *[]){&item};
    reply_add(reply, &part);
}

static void list_names(struct page *page, struct device *device, const void *request)
{
    (void)request;
    for (const struct name *name;
         (name = name_after(&device->books, page->viewer, page->last_id)) &&
         page_takes(page, name->id);) {
        add_name(&page->reply, device, name);
        /* Adding up its allocations holds the lock too. */
        page->room = subtract_floor(page->room, name->count / 64);
    }
}

void handle_list_names(struct rpc_call *call, const void *message)
{
    const PbListNamesRequest *request = message;
    PbListNamesResponse rest = pb_list_names_response();
    SERVE_PAGE(call, request, list_names, rest);
}
