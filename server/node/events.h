/* The operation that lists the refusals, losses, evictions and overruns that devices remember. */
#pragma once

#include "server/node/info.h"
#include "server/node/pages.h"

struct event_info {
    uint64_t id, time;
    const char *device;
    enum event_kind kind;
    const gpupool_error *error;
    enum heap_kind heap;
    struct holder_summary subject;
    const char *name; /* Of an eviction, and otherwise empty. */
    struct holders_info holders;
    uint64_t unheld_bytes;
};

typedef void event_visitor(struct reply *reply, const struct event_info *event);

void node_list_events(const struct caller *caller, struct page_request page,
                      event_visitor *add_event);
