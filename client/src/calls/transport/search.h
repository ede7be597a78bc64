/* Looks for one instance of a daemon: at its present address, and if it is not there, at the other
 * addresses of its name. It asks with the peer's credentials, and shows no lease to anyone.
 *
 * It has no thread. Whoever waits for the daemon takes it a step further, one thread at a time. */
#pragma once

#include "common/rpc/client.h"

struct search;

/* The peer's host_name is the name. NULL without memory. */
struct search *search_new(const struct rpc_peer *peer);
/* Takes NULL. */
void search_free(struct search *search);

struct search_goal {
    uint64_t instance_id;
    struct rpc_channel *channel; /* To the present address. */
    /* Called if the instance answers at another address, before the search ends. */
    void (*on_moved)(void *context, const struct address *address);
    void *context;
};

/* Begins a search unless one is under way, and waits no longer than `until` for answers. A search
 * ends once the instance has answered, or another has its address and it is nowhere else. */
void search_step(struct search *search, const struct search_goal *goal, uint64_t until);

bool search_is_under_way(const struct search *search);
/* When the latest ended, or 0. */
uint64_t search_ended_at(const struct search *search);
