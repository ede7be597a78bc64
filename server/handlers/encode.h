/* What the node's operations show, as the messages that several methods have. A view holds a
 * message and all that it points to but the text. */
#pragma once

#include "common/messages.h"
#include "server/node/info.h"

static inline PbHeap encode_heap(enum heap_kind heap)
{
    return (PbHeap)(heap + 1);
}

PbAllocation encode_allocation(const struct allocation_info *allocation);

struct labels_view {
    PbLabel entries[MAX_LABELS], *list[MAX_LABELS];
};

/* Returns how many there are. NULL is none. */
size_t view_labels(struct labels_view *view, const struct labels *labels);

/* Gives the labels to any message that has a map of them. */
#define VIEW_LABELS(view, from, message) \
    do { \
        (message)->n_labels = view_labels(view, from); \
        (message)->labels = (void *)(view)->list; \
    } while (0)

struct lease_view {
    PbLease message;
    PbDuration ttl, expires_in;
    PbTimestamp created_at;
    struct labels_view labels;
};

PbLease *view_lease(struct lease_view *view, const struct lease_info *lease);

struct mapping_view {
    PbMapping message;
    struct labels_view labels;
};

PbMapping *view_mapping(struct mapping_view *view, const struct mapping_info *mapping);

struct holders_view {
    PbHolder leases[MAX_HOLDERS], *lease_list[MAX_HOLDERS];
    struct labels_view labels[MAX_HOLDERS];
    PbUnheldName names[MAX_HOLDERS], *name_list[MAX_HOLDERS];
};

void view_holders(struct holders_view *view, const struct holders_info *holders);

/* Defines the function that adds a next_page_token to the reply of a list. */
#define DEFINE_ADD_TOKEN(function, Rpc, rpc) \
    static void function(struct reply *reply, const char *token) \
    { \
        Pb##Rpc##Response message = pb_##rpc##_response(); \
        message.next_page_token = (char *)token; \
        reply_add(reply, &message); \
    }
