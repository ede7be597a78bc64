/* The operations that make, hold, free and list allocations. */
#pragma once

#include "server/node/info.h"
#include "server/node/pages.h"
#include "server/node/specs.h"

/* Some allocations of one lease. */
struct allocation_ids {
    uint64_t lease_id;
    const uint64_t *ids;
    size_t count;
};

struct allocate_request {
    uint64_t lease_id;
    const char *request_id;
    /* These are freed first, whatever becomes of the rest. */
    const uint64_t *free_ids;
    size_t free_count;

    /* The specs stay in the adapter's own form, so that a call needs no second list of them. */
    const void *specs;
    size_t spec_count;
    struct spec_request (*read_spec)(const void *specs, size_t index);

    /* A brief reply has only the ids. */
    bool is_brief;
    void (*add_ids)(struct reply *reply, const uint64_t *ids, size_t count);
    allocation_visitor *add_allocation;
};

/* A small batch of hits is answered on the calling thread. */
void node_allocate(const struct caller *caller, const struct allocate_request *request);

/* It passes over the ids that the lease does not hold. The reply is empty. */
void node_free(const struct caller *caller, const struct allocation_ids *request);

void node_hold(const struct caller *caller, const struct allocation_ids *request,
               allocation_visitor *add_allocation);

struct listed_allocation {
    struct allocation_info allocation;
    const char *tenant, *name;
    bool is_orphaned;
    uint64_t mapping_count;
    struct mapping_info mappings[LISTED_MAPPINGS];
    size_t listed_mapping_count;
};

struct allocation_query {
    uint64_t lease_id;    /* Or 0 for every lease. */
    struct origin origin; /* Unless its session_id is 0, only what that call allocated or held. */
    void (*add_allocation)(struct reply *reply, const struct listed_allocation *allocation);
};

void node_list_allocations(const struct caller *caller, struct page_request page,
                           struct allocation_query query);
