/* Mapping and wrapping, in two steps: a caller asks for a ticket, and then its bearer redeems that
 * for a descriptor, or with one to be wrapped. */
#pragma once

#include "server/node/node.h"
#include "server/node/specs.h"

struct ticket_request {
    uint64_t lease_id;
    uint64_t allocation_id;          /* To map. Or else it is 0, */
    const struct spec_request *wrap; /* and this is not NULL. */
    uint64_t ttl;                    /* 0 for the longest. */
    /* The first of these that the caller can see is the job under which the bearer runs. */
    const uint64_t *job_lease_ids;
    size_t job_lease_count;
};

gpupool_error *node_create_map_ticket(const struct caller *caller,
                                      const struct ticket_request *request,
                                      uint8_t out_secret[TICKET_BYTES], const char **out_path);

/* One use of a ticket, and the mapping that may come of it. It starts as zero, but for the first
 * three fields. */
struct redemption {
    int connection; /* A mapping lasts as long as that does, so a vault keeps it too. */
    int descriptor; /* The client's or -1, and afterwards the one for the client or -1. */
    /* Called on any thread, with no lock held. It takes the error. */
    void (*done)(struct redemption *redemption, gpupool_error *error);

    /* The result. */
    uint64_t allocation_id;
    struct mapping *mapping; /* NULL for a wrap, which has none of what follows. */
    uint64_t size_bytes;
    const char *gpu; /* A UUID, or empty. */
    bool is_memfd, is_sealed;

    struct ticket *ticket;
    struct allocate_job job;
    uint64_t connection_key;
    struct tenant *charged_tenant;
    uint64_t charged_descriptors;
};

/* Uses up the ticket, and charges its tenant for two descriptors: the connection's, and the one
 * that travels on it. */
gpupool_error *redemption_claim(struct redemption *redemption, struct node *node,
                                const uint8_t *secret, size_t size);
/* After a claim that has succeeded. It ends in `done`. */
void redemption_start(struct redemption *redemption, struct node *node);

/* For a success that the client did not hear of: frees what was wrapped, since nobody knows it. */
void redemption_undo(struct redemption *redemption);
/* Once the client has been answered: closes the descriptor and frees the ticket. */
void redemption_drop_request(struct redemption *redemption);
/* Once the client of a mapping has been sent its descriptor. */
void redemption_note_answer(struct redemption *redemption);
/* Drops the request, and ends the mapping. */
void redemption_end(struct redemption *redemption);
/* Lowers the charge to the descriptors that are still open, and in the end to 0. */
void redemption_keep_charged(struct redemption *redemption, uint64_t descriptor_count);

/* A mapping from before a restart. */
struct restored_mapping {
    struct device *device;
    struct mapping *mapping;
    int connection;
    bool is_answered; /* Otherwise its client may still be waiting. */
};

/* Gives them all, in a list from malloc. It comes before any ticket is issued. */
gpupool_error *node_list_restored_mappings(struct node *node, struct restored_mapping **out,
                                           size_t *out_count);
/* Makes a redemption that is all zero the one that has that mapping. */
void redemption_resume(struct redemption *redemption, const struct restored_mapping *restored);

/* How many connections may be open before they have shown a ticket. */
uint64_t redemption_max_unticketed(void);
