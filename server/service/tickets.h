/* One-time tickets, which carry a caller's rights from gRPC to the map socket. The caller locks. */
#pragma once

#include "common/packet.h"
#include "server/core/books.h"

/* What its bearer may do: map the range's allocation or, without one, wrap memory under its lease.
 */
struct ticket {
    struct range range;
    struct tenant *tenant; /* Who asked for it. */
    struct allocation_spec spec;
    char label[MAX_LABEL_BYTES + 1], element_type[MAX_LABEL_BYTES + 1];
    uint64_t deadline;
    uint8_t digest[32]; /* Of the secret, so that the time a search takes tells nothing of it. */
    RB_ENTRY(ticket) by_digest;
};

RB_HEAD(tickets, ticket);

/* Copies the ticket and the text of its spec. */
gpupool_error *tickets_issue(struct tickets *tickets, const struct ticket *wanted,
                             uint8_t out[TICKET_BYTES]);
/* Takes it out, for free(). */
gpupool_error *tickets_redeem(struct tickets *tickets, const uint8_t *secret, size_t size,
                              uint64_t now, struct ticket **out);
void tickets_expire(struct tickets *tickets, uint64_t now);
