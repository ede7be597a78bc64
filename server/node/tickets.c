#include "server/node/tickets.h"

#include <openssl/rand.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "server/base/digest.h"

#define EXPIRY_INTERVAL (500 * MILLISECOND)

static int compare_digests(const struct ticket *a, const struct ticket *b)
{
    return memcmp(a->digest, b->digest, sizeof a->digest);
}

TREE_DEFINE(tickets_by_digest, ticket, by_digest, compare_digests)

gpupool_error *tickets_issue(struct tickets *tickets, const struct ticket *wanted,
                             uint8_t out_secret[TICKET_BYTES])
{
    if (RAND_bytes(out_secret, TICKET_BYTES) != 1)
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
    sha256(out_secret, TICKET_BYTES, ticket->digest);
    uv_mutex_lock(&tickets->lock);
    RB_INSERT(tickets_by_digest, &tickets->by_digest, ticket);
    uv_mutex_unlock(&tickets->lock);
    return NULL;
}

static struct ticket *take_out(struct tickets *tickets, struct ticket *ticket)
{
    INVARIANT(holds_mutex(&tickets->lock));
    RB_REMOVE(tickets_by_digest, &tickets->by_digest, ticket);
    SUBTRACT(ticket->tenant->tickets, 1);
    return ticket;
}

static gpupool_error *check_usable(const struct ticket *ticket, uint64_t now)
{
    if (!ticket || ticket->deadline <= now)
        return error_new(STATUS_PERMISSION_DENIED,
                         "the ticket is wrong, was used already or has expired");
    return grant_check(ticket->grant);
}

gpupool_error *tickets_redeem(struct tickets *tickets, const uint8_t *secret, size_t size,
                              uint64_t now, struct ticket **out)
{
    struct ticket key;
    sha256(secret, size, key.digest);
    uv_mutex_lock(&tickets->lock);
    struct ticket *ticket = RB_FIND(tickets_by_digest, &tickets->by_digest, &key);
    gpupool_error *error = check_usable(ticket, now);
    if (!error)
        *out = take_out(tickets, ticket);
    uv_mutex_unlock(&tickets->lock);
    return error;
}

void tickets_expire(struct tickets *tickets, uint64_t now)
{
    uv_mutex_lock(&tickets->lock);
    if (now >= tickets->next_expiry) {
        tickets->next_expiry = add_ceiling(now, EXPIRY_INTERVAL);
        struct ticket *ticket = RB_MIN(tickets_by_digest, &tickets->by_digest);
        while (ticket) {
            struct ticket *next = RB_NEXT(tickets_by_digest, &tickets->by_digest, ticket);
            if (ticket->deadline <= now)
                ticket_free(take_out(tickets, ticket));
            ticket = next;
        }
    }
    uv_mutex_unlock(&tickets->lock);
}

void ticket_free(struct ticket *ticket)
{
    if (ticket)
        grant_free(ticket->grant);
    free(ticket);
}

void tickets_init(struct tickets *tickets)
{
    *tickets = (struct tickets){0};
    uv_mutex_init(&tickets->lock);
}

void tickets_destroy(struct tickets *tickets)
{
    tickets_expire(tickets, UINT64_MAX);
    uv_mutex_destroy(&tickets->lock);
}
