#include "server/service/tickets.h"

#include <openssl/rand.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "server/digest.h"

static int compare_digests(const struct ticket *a, const struct ticket *b)
{
    return memcmp(a->digest, b->digest, sizeof a->digest);
}

TREE_DEFINE(tickets, ticket, by_digest, compare_digests)

gpupool_error *tickets_issue(struct tickets *tickets, const struct ticket *wanted,
                             uint8_t out[TICKET_BYTES])
{
    if (RAND_bytes(out, TICKET_BYTES) != 1)
        return error_new(STATUS_INTERNAL, "there are no random numbers");
    struct ticket *ticket = malloc(sizeof *ticket);
    if (!ticket)
        return error_no_memory();
    if (!tenant_charge(&wanted->tenant->tickets, 1, MAX_TICKETS)) {
        free(ticket);
        return error_new(STATUS_LIMIT_EXCEEDED, "%d tickets have not been used, the limit",
                         MAX_TICKETS);
    }
    *ticket = *wanted;
    if (wanted->spec.is_wrapped) {
        text_copy(ticket->label, sizeof ticket->label, wanted->spec.label);
        text_copy(ticket->element_type, sizeof ticket->element_type, wanted->spec.element_type);
    }
    ticket->spec.label = ticket->label;
    ticket->spec.element_type = ticket->element_type;
    sha256(out, TICKET_BYTES, ticket->digest);
    RB_INSERT(tickets, tickets, ticket);
    return NULL;
}

static struct ticket *take_out(struct tickets *tickets, struct ticket *ticket)
{
    RB_REMOVE(tickets, tickets, ticket);
    ticket->tenant->tickets -= 1;
    return ticket;
}

gpupool_error *tickets_redeem(struct tickets *tickets, const uint8_t *secret, size_t size,
                              uint64_t now, struct ticket **out)
{
    struct ticket key;
    sha256(secret, size, key.digest);
    struct ticket *ticket = RB_FIND(tickets, tickets, &key);
    if (!ticket || ticket->deadline <= now)
        return error_new(STATUS_PERMISSION_DENIED,
                         "the ticket is wrong, was used already or has expired");
    if (!ticket->tenant->is_configured || !ticket->tenant->may_map)
        return error_new(STATUS_PERMISSION_DENIED, "tenant \"%s\" may no longer map memory",
                         ticket->tenant->name);
    if (ticket->range.viewer == ANYONE && !ticket->tenant->is_admin)
        return error_new(STATUS_PERMISSION_DENIED, "tenant \"%s\" is no longer an admin",
                         ticket->tenant->name);
    *out = take_out(tickets, ticket);
    return NULL;
}

void tickets_expire(struct tickets *tickets, uint64_t now)
{
    struct ticket *ticket, *next;
    RB_FOREACH_SAFE(ticket, tickets, tickets, next)
    if (ticket->deadline <= now)
        free(take_out(tickets, ticket));
}
