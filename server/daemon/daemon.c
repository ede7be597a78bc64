#include "server/daemon/daemon.h"

#include "server/daemon/ulimits.h"

#define MOST_BUFFER_BYTES (8 * GIB)

void daemon_share_out_room(struct daemon *daemon)
{
    /* The other half is for mappings. */
    size_t half = subtract_floor(ulimits_descriptors(), daemon->extent_descriptors) / 2;
    size_t descriptors = subtract_floor(half, daemon->own_descriptors);
    if (daemon->http)
        descriptors = subtract_floor(descriptors, http_set_room(daemon->http, descriptors / 4));
    rpc_server_set_room(daemon->server, descriptors,
                        min_u64(daemon->memory_bytes / 4, MOST_BUFFER_BYTES));
}
