/* One request on a map socket: a ticket is traded for a descriptor, or a descriptor is wrapped. */
#pragma once

#include "server/service/service.h"
#include "server/service/tickets.h"

/* All zero, but for a descriptor of -1, is one that has not begun. */
struct redemption {
    int descriptor; /* The client's, or the one for it. */
    /* Called on any thread. It takes the error, and passes it to redemption_answer. */
    void (*done)(struct redemption *redemption, gpupool_error *error);
    struct mapping *mapping; /* Once there is one. */

    struct ticket *ticket;
    struct allocate_job job;
    uint64_t allocation_id, size_bytes;
    bool is_memfd, is_sealed;
};

/* With the tickets locked. */
gpupool_error *redemption_read(struct redemption *redemption, struct tickets *tickets,
                               const uint8_t *packet, size_t size);
void redemption_start(struct redemption *redemption, struct service *service);
/* Takes the error. False if the client did not get the answer. */
bool redemption_answer(struct redemption *redemption, int socket, gpupool_error *error);
/* Ends the mapping too. */
void redemption_end(struct redemption *redemption);
