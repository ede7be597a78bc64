/* One-time tickets, which carry a caller's rights from the call that asked for one to the map
 * socket. Any thread may use them. */
#pragma once

#include <uv.h>

#include "common/packet.h"
#include "server/core/ledger.h"
#include "server/trust/access.h"

/* Its bearer may map the range's allocation or, if there is none, wrap memory under its lease. */
struct ticket {
    struct alloc_range range;
    uint64_t job_lease_id; /* Or 0. */
    struct tenant *tenant; /* Who asked for it. */
    struct origin origin;  /* Of that call. */
    struct grant *grant;
    struct allocation_spec spec;
    char label[MAX_LABEL_BYTES + 1], element_type[MAX_LABEL_BYTES + 1];
    uint64_t deadline;
    uint8_t digest[32]; /* Of the secret, so that the time a search takes tells nothing of it. */
    RB_ENTRY(ticket) by_digest;
};

struct tickets {
    uv_mutex_t lock;
    RB_HEAD(tickets_by_digest, ticket) by_digest;
    uint64_t next_expiry; /* When they are next searched for those that have run out. */
};

void tickets_init(struct tickets *tickets);
void tickets_destroy(struct tickets *tickets);

/* Copies the ticket and the text of its spec. On success it takes the grant. */
gpupool_error *tickets_issue(struct tickets *tickets, const struct ticket *wanted,
                             uint8_t out_secret[TICKET_BYTES]);
/* Takes it out, for ticket_free. */
gpupool_error *tickets_redeem(struct tickets *tickets, const uint8_t *secret, size_t size,
                              uint64_t now, struct ticket **out);
void tickets_expire(struct tickets *tickets, uint64_t now);

/* Takes NULL. */
void ticket_free(struct ticket *ticket);
