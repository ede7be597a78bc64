/* The handlers of MemoryService, apart from Write and Read. */
#include "server/base/field_checks.h"
#include "server/handlers/decode.h"
#include "server/handlers/encode.h"
#include "server/handlers/handlers.h"
#include "server/node/allocations.h"
#include "server/node/copies.h"
#include "server/node/mappings.h"
#include "server/node/names.h"

/* ---- Allocate, Free and Hold ---- */

static struct spec_request read_spec(const void *specs, size_t index)
{
    return decode_spec(((PbAllocationSpec *const *)specs)[index]);
}

static void add_allocated_ids(struct reply *reply, const uint64_t *ids, size_t count)
{
    PbAllocateResponse response = pb_allocate_response();
    response.n_allocation_ids = count;
    response.allocation_ids = (uint64_t *)ids;
    reply_add(reply, &response);
}

/* Defines the function that adds an allocation to a reply that has a list of them. */
#define DEFINE_ADD_ALLOCATION(function, Rpc, rpc) \
    static void function(struct reply *reply, const struct allocation_info *allocation) \
    { \
        PbAllocation item = encode_allocation(allocation); \
        Pb##Rpc##Response response = pb_##rpc##_response(); \
        response.n_allocations = 1; \
        response.allocations = (PbAllocation *[]){&item}; \
        reply_add(reply, &response); \
    }

DEFINE_ADD_ALLOCATION(add_allocated, Allocate, allocate)
DEFINE_ADD_ALLOCATION(add_held, Hold, hold)
DEFINE_ADD_ALLOCATION(add_opened, OpenName, open_name)

void handle_allocate(const struct caller *caller, const void *message)
{
    const PbAllocateRequest *request = message;
    struct allocate_request decoded = {
        .lease_id = request->lease_id,
        .request_id = request->request_id,
        .free_ids = request->free_allocation_ids,
        .free_count = request->n_free_allocation_ids,
        .specs = request->specs,
        .spec_count = request->n_specs,
        .read_spec = read_spec,
        .is_brief = request->brief,
        .add_ids = add_allocated_ids,
        .add_allocation = add_allocated,
    };
    node_allocate(caller, &decoded);
}

void handle_free(const struct caller *caller, const void *message)
{
    const PbFreeRequest *request = message;
    struct allocation_ids decoded = {request->lease_id, request->allocation_ids,
                                     request->n_allocation_ids};
    node_free(caller, &decoded);
}

void handle_hold(const struct caller *caller, const void *message)
{
    const PbHoldRequest *request = message;
    struct allocation_ids decoded = {request->lease_id, request->allocation_ids,
                                     request->n_allocation_ids};
    node_hold(caller, &decoded, add_held);
}

/* ---- Fill and Copy ---- */

void handle_fill(const struct caller *caller, const void *message)
{
    const PbFillRequest *request = message;
    node_fill(caller, decode_ranges(&request->range, 1), request->value);
}

void handle_copy(const struct caller *caller, const void *message)
{
    const PbCopyRequest *request = message;
    node_copy(caller, decode_ranges(&request->target, 1), decode_ranges(&request->source, 1));
}

/* ---- ListAllocations ---- */

static void add_listed(struct reply *reply, const struct listed_allocation *listed)
{
    struct mapping_view mappings[LISTED_MAPPINGS];
    PbMapping *mapping_list[LISTED_MAPPINGS];
    for (size_t i = 0; i < listed->listed_mapping_count; i++)
        mapping_list[i] = view_mapping(&mappings[i], &listed->mappings[i]);
    PbAllocation item = encode_allocation(&listed->allocation);
    item.tenant = (char *)listed->tenant;
    item.orphaned = listed->is_orphaned;
    item.name = (char *)listed->name;
    item.mapping_count = listed->mapping_count;
    item.n_mappings = listed->listed_mapping_count;
    item.mappings = mapping_list;

    PbListAllocationsResponse response = pb_list_allocations_response();
    response.n_allocations = 1;
    response.allocations = (PbAllocation *[]){&item};
    reply_add(reply, &response);
}

DEFINE_ADD_TOKEN(add_allocations_token, ListAllocations, list_allocations)

void handle_list_allocations(const struct caller *caller, const void *message)
{
    const PbListAllocationsRequest *request = message;
    struct allocation_query query = {.lease_id = request->lease_id,
                                     .origin = {request->session_id, request->epoch},
                                     .add_allocation = add_listed};
    node_list_allocations(caller, DECODE_PAGE(request, add_allocations_token), query);
}

/* ---- CreateMapTicket ---- */

/* A path can hold any bytes, and a strict client would refuse a reply with one that is not text. */
static char *path_if_text(const char *path)
{
    gpupool_error *error = check_text("the path", path, SIZE_MAX);
    if (!error)
        return (char *)path;
    error_free(error);
    return "";
}

void handle_create_map_ticket(const struct caller *caller, const void *message)
{
    const PbCreateMapTicketRequest *request = message;
    struct spec_request wrap;
    struct ticket_request decoded = {.lease_id = request->lease_id,
                                     .allocation_id = request->allocation_id,
                                     .ttl = PB_NANOSECONDS(request->ttl),
                                     .job_lease_ids = request->job_lease_ids,
                                     .job_lease_count = request->n_job_lease_ids};
    if (request->wrap) {
        wrap = decode_spec(request->wrap);
        decoded.wrap = &wrap;
    }
    uint8_t secret[TICKET_BYTES];
    const char *path = "";
    gpupool_error *error = node_create_map_ticket(caller, &decoded, secret, &path);
    PbCreateMapTicketResponse response = pb_create_map_ticket_response();
    response.ticket = (ProtobufCBinaryData){sizeof secret, secret};
    response.socket_path = path_if_text(path);
    caller_reply(caller, error, &response);
}

/* ---- Names ---- */

_Static_assert((int)OPEN_MODE(FAIL) == OPEN_OR_FAIL && (int)OPEN_MODE(WAIT) == OPEN_OR_WAIT &&
                   (int)OPEN_MODE(CREATE) == OPEN_OR_CREATE,
               "the modes have the wire's numbers");

static void add_open_outcome(struct reply *reply, bool is_writer, struct iovec metadata)
{
    PbOpenNameResponse response = pb_open_name_response();
    response.writer = is_writer;
    response.metadata = (ProtobufCBinaryData){metadata.iov_len, metadata.iov_base};
    reply_add(reply, &response);
}

void handle_open_name(const struct caller *caller, const void *message)
{
    const PbOpenNameRequest *request = message;
    struct open_request decoded = {.lease_id = request->lease_id,
                                   .name = request->name,
                                   .mode = (uint32_t)request->mode,
                                   .max_wait = PB_NANOSECONDS(request->max_wait),
                                   .visitors = {add_opened, add_open_outcome}};
    node_open_name(caller, &decoded);
}

void handle_seal_name(const struct caller *caller, const void *message)
{
    const PbSealNameRequest *request = message;
    struct name_contents contents = {
        .allocation_ids = request->allocation_ids,
        .count = request->n_allocation_ids,
        .metadata = request->metadata.data,
        .metadata_bytes = request->metadata.len,
        .linger = PB_NANOSECONDS(request->linger),
        .is_kept = request->keep,
        .is_evictable = request->evictable,
    };
    struct seal_request decoded = {.lease_id = request->lease_id,
                                   .name = request->name,
                                   .contents = contents,
                                   .has_linger = request->linger != NULL};
    node_seal_name(caller, &decoded);
}

void handle_delete_name(const struct caller *caller, const void *message)
{
    const PbDeleteNameRequest *request = message;
    struct delete_request decoded = {.name = request->name,
                                     .device = request->device,
                                     .tenant = request->tenant,
                                     .writer_lease_id = request->writer_lease_id,
                                     .only_if_unused = request->only_if_unused};
    caller_finish(caller, node_delete_name(caller, &decoded), NULL);
}

static void add_name(struct reply *reply, const struct name_info *name)
{
    struct labels_view labels;
    PbTimestamp created_at = pb_timestamp(name->created_at);
    PbDuration linger = pb_duration(name->linger);
    PbDuration expires_in = pb_duration(name->expires_in);
    PbName item = pb_name();
    item.id = name->id;
    item.name = (char *)name->text;
    item.device = (char *)name->device;
    item.tenant = (char *)name->tenant;
    item.sealed = name->is_sealed;
    item.writer_lease_id = name->writer_lease_id;
    VIEW_LABELS(&labels, name->labels, &item);
    item.created_at = &created_at;
    item.allocation_count = name->allocation_count;
    item.holder_count = name->holder_count;
    item.size_bytes = name->size_bytes;
    item.active_bytes = name->active_bytes;
    item.metadata_bytes = name->metadata_bytes;
    item.keep = name->is_kept;
    item.evictable = name->is_evictable;
    item.linger = &linger;
    if (name->is_lingering)
        item.expires_in = &expires_in;

    PbListNamesResponse response = pb_list_names_response();
    response.n_names = 1;
    response.names = (PbName *[]){&item};
    reply_add(reply, &response);
}

DEFINE_ADD_TOKEN(add_names_token, ListNames, list_names)

void handle_list_names(const struct caller *caller, const void *message)
{
    const PbListNamesRequest *request = message;
    node_list_names(caller, DECODE_PAGE(request, add_names_token), request->name, add_name);
}
