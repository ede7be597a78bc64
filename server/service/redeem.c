#include "server/service/redeem.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/rpc/wire.h"
#include "server/device/clock.h"

gpupool_error *redemption_read(struct redemption *redemption, struct tickets *tickets,
                               const uint8_t *packet, size_t size)
{
    PbMapRequest *request = NULL;
    TRY(wire_unpack_flat(packet, size, PB_TYPE(map_request), &request));
    gpupool_error *error =
        request->version != MAP_PROTOCOL_VERSION
            ? error_new(STATUS_UNSUPPORTED, "the map socket speaks version %d, not %u",
                        MAP_PROTOCOL_VERSION, request->version)
            : tickets_redeem(tickets, request->ticket.data, request->ticket.len, lease_clock_now(),
                             &redemption->ticket);
    wire_free(request);
    if (!error && redemption->ticket->spec.is_wrapped != (redemption->descriptor >= 0))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a ticket to wrap comes with a descriptor, and one to map without");
    return error;
}

static struct redemption *redemption_of(struct job *job)
{
    return CONTAINER_OF(job, struct redemption, job.job);
}

static gpupool_error *run_export(struct job *job)
{
    struct redemption *redemption = redemption_of(job);
    struct device *device = redemption->job.device;
    TRY(mapping_open(&device->books, &redemption->ticket->range, &redemption->mapping));
    const struct allocation *allocation = redemption->mapping->allocation;
    TRY(device_export(device, allocation->slab, &redemption->descriptor));

    redemption->allocation_id = allocation->id;
    redemption->size_bytes = allocation->block.size;
    redemption->is_sealed = allocation->sharing->is_sealed;
    redemption->is_memfd =
        allocation->spec.heap != HEAP_DEVICE || device->backend->properties.kind == DEVICE_KIND_CPU;
    return NULL;
}

static void on_done(struct job *job, gpupool_error *error)
{
    struct redemption *redemption = redemption_of(job);
    batch_destroy(&redemption->job.batch);
    redemption->done(redemption, error);
}

void redemption_start(struct redemption *redemption, struct service *service)
{
    const struct ticket *ticket = redemption->ticket;
    struct allocate_job *job = &redemption->job;
    *job = (struct allocate_job){.job = {.run = run_export, .done = on_done},
                                 .device = service_device_of(service, ticket->range.lease_id),
                                 .ids = &redemption->allocation_id,
                                 .descriptor = redemption->descriptor};
    if (!ticket->spec.is_wrapped) {
        device_submit(job->device, &job->job);
        return;
    }
    gpupool_error *error =
        batch_init(&job->batch, ticket->range.viewer, ticket->range.lease_id, &ticket->spec, 1);
    if (error)
        on_done(&job->job, error);
    else
        device_allocate(job);
}

/* A descriptor that stayed open here would keep the memory for good. */
static void drop_request(struct redemption *redemption)
{
    if (redemption->descriptor >= 0)
        close(redemption->descriptor);
    redemption->descriptor = -1;
    free(redemption->ticket);
    redemption->ticket = NULL;
}

bool redemption_answer(struct redemption *redemption, int socket, gpupool_error *error)
{
    struct device *device = redemption->job.device;
    bool gives_memory = !error && redemption->mapping;
    PbMapResponse reply = pb_map_response();
    reply.version = MAP_PROTOCOL_VERSION;
    if (error) {
        reply.reason = (char *)status_name(error->status);
        reply.message = (char *)error->message;
    } else {
        reply.allocation_id = redemption->allocation_id;
    }
    if (gives_memory) {
        reply.kind = redemption->is_memfd ? DESCRIPTOR_KIND(MEMFD) : DESCRIPTOR_KIND(CUDA);
        reply.size_bytes = redemption->size_bytes;
        reply.sealed = redemption->is_sealed;
        reply.gpu = device->backend->properties.kind == DEVICE_KIND_CUDA ? device_uuid(device) : "";
    }

    uint8_t packet[MAX_PACKET_BYTES];
    bool is_told = packet_send(socket, packet, gpupool__v1__map_response__pack(&reply, packet),
                               gives_memory ? redemption->descriptor : -1);
    /* Nobody will ever learn this id. */
    if (!is_told && !error && !gives_memory)
        device_free(device, ANYONE, redemption->ticket->range.lease_id, &redemption->allocation_id,
                    1);
    drop_request(redemption);
    error_free(error);
    return is_told;
}

void redemption_end(struct redemption *redemption)
{
    drop_request(redemption);
    if (redemption->mapping) {
        mapping_close(device_lock(redemption->job.device), redemption->mapping);
        device_unlock(redemption->job.device);
    }
}
