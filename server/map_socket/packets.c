#include "server/map_socket/packets.h"

#include "common/messages.h"
#include "common/rpc/wire.h"

gpupool_error *map_request_read(struct redemption *redemption, struct node *node,
                                const uint8_t *packet, size_t size)
{
    PbMapRequest *request = NULL;
    gpupool_error *error;
    TRY(wire_unpack_flat(packet, size, PB_TYPE(map_request), &request));
    if (request->version == MAP_PROTOCOL_VERSION)
        error = redemption_claim(redemption, node, request->ticket.data, request->ticket.len);
    else
        error = error_new(STATUS_UNSUPPORTED, "the map socket speaks version %d, not %u",
                          MAP_PROTOCOL_VERSION, request->version);
    wire_free(request);
    return error;
}

bool map_answer_send(struct redemption *redemption, int socket, gpupool_error *error)
{
    int descriptor = -1;
    PbMapResponse response = pb_map_response();
    response.version = MAP_PROTOCOL_VERSION;
    if (error) {
        response.reason = (char *)status_name(error->status);
        response.message = (char *)error->message;
    } else {
        response.allocation_id = redemption->allocation_id;
    }
    if (!error && redemption->mapping) {
        descriptor = redemption->descriptor;
        response.kind = redemption->is_memfd ? DESCRIPTOR_KIND(MEMFD) : DESCRIPTOR_KIND(CUDA);
        response.size_bytes = redemption->size_bytes;
        response.sealed = redemption->is_sealed;
        response.gpu = (char *)redemption->gpu;
    }

    uint8_t packet[MAX_PACKET_BYTES];
    INVARIANT(gpupool__v1__map_response__get_packed_size(&response) <= sizeof packet);
    size_t size = gpupool__v1__map_response__pack(&response, packet);
    bool is_told = packet_send(socket, packet, size, descriptor);
    if (!is_told && !error)
        redemption_undo(redemption);
    redemption_drop_request(redemption);
    error_free(error);
    return is_told;
}
