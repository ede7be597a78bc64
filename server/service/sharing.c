/* MemoryService: Hold and CreateMapTicket. */
#include "common/units.h"
#include "server/device/clock.h"
#include "server/service/check.h"
#include "server/service/encode.h"
#include "server/service/map_socket.h"
#include "server/service/reply.h"

static gpupool_error *hold(struct device *device, const struct tenant *viewer,
                           const PbHoldRequest *request, struct reply *reply)
{
    struct allocation *allocations[MAX_BATCH_ITEMS];
    struct lease *lease = NULL;
    TRY(check_count("allocation ids", request->n_allocation_ids, MAX_BATCH_ITEMS));
    TRY(lease_require(&device->books, viewer, request->lease_id, &lease));
    for (size_t i = 0; i < request->n_allocation_ids; i++)
        TRY(sharing_require(lease->share, request->allocation_ids[i], &allocations[i]));
    TRY(lease_hold(&device->books, lease, allocations, request->n_allocation_ids));

    for (size_t i = 0; i < request->n_allocation_ids; i++) {
        PbAllocation item = encode_held(device, allocations[i], &lease->id);
        PbHoldResponse part = pb_hold_response();
        part.n_allocations = 1;
        part.allocations = (PbAllocation *[]){&item};
        reply_add(reply, &part);
    }
    return NULL;
}

void handle_hold(struct rpc_call *call, const void *message)
{
    const PbHoldRequest *request = message;
    struct device *device = service_device_of(rpc_call_context(call), request->lease_id);
    struct reply reply = {0};
    device_lock(device);
    gpupool_error *error = hold(device, viewer_of(call), request, &reply);
    device_unlock(device);
    reply_send(call, error, &reply);
}

static gpupool_error *decode_ticket(const struct service *service,
                                    const PbCreateMapTicketRequest *request, struct ticket *out)
{
    uint64_t ttl = PB_NANOSECONDS(request->ttl);
    if (ttl > MAX_TICKET_TTL)
        return error_new(STATUS_INVALID_ARGUMENT, "a ticket's ttl is at most %s",
                         format_duration(MAX_TICKET_TTL).text);
    if (!request->wrap == !request->allocation_id)
        return error_new(STATUS_INVALID_ARGUMENT, "give either an allocation_id or wrap");
    out->deadline = lease_clock_now() + (ttl ? ttl : MAX_TICKET_TTL);
    out->range.lease_id = request->lease_id;
    out->range.allocation_id = request->allocation_id;
    if (!request->wrap)
        return NULL;

    TRY(service_require_running(service));
    TRY(decode_spec(request->wrap, &out->spec));
    out->spec.is_wrapped = true;
    return out->spec.is_mappable
               ? error_new(STATUS_NOT_MAPPABLE, "wrapped memory is its owner's to map")
               : NULL;
}

/* Redeeming checks again. This is so that a mistake shows at the first step. */
static gpupool_error *check_ticket(struct device *device, const struct ticket *ticket)
{
    struct allocation *allocation;
    struct lease *lease;
    struct books *books = device_lock(device);
    gpupool_error *error =
        ticket->spec.is_wrapped
            ? lease_require(books, ticket->range.viewer, ticket->range.lease_id, &lease)
            : mapping_check(books, &ticket->range, &allocation);
    device_unlock(device);
    return error;
}

void handle_create_map_ticket(struct rpc_call *call, const void *message)
{
    const PbCreateMapTicketRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct ticket wanted = {.range.viewer = viewer_of(call), .tenant = caller_of(call).tenant};
    uint8_t secret[TICKET_BYTES];
    const char *path = "";

    gpupool_error *error = decode_ticket(service, request, &wanted);
    if (!error)
        error = check_ticket(service_device_of(service, request->lease_id), &wanted);
    if (!error)
        error = map_sockets_issue(service->map_sockets, &wanted, secret, &path);
    PbCreateMapTicketResponse reply = pb_create_map_ticket_response();
    reply.ticket = (ProtobufCBinaryData){sizeof secret, secret};
    /* A path can hold any bytes, and a strict client would refuse the whole reply. */
    gpupool_error *not_text = check_text("the path", path, SIZE_MAX);
    reply.socket_path = not_text ? "" : (char *)path;
    error_free(not_text);
    rpc_call_reply(call, error, &reply);
}
