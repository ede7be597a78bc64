/* A reply that is packed an item at a time. Packed messages of one type, end to end, read as one
 * whose lists are joined; so each item can be packed while its device is locked, and not copied. */
#pragma once

#include "server/service/service.h"

struct reply {
    uint8_t *bytes;
    size_t size, capacity;
    bool has_failed;
};

void reply_add(struct reply *reply, const void *message);

/* Finishes the call with the error, or else with the reply. It takes both. */
void reply_send(struct rpc_call *call, gpupool_error *error, struct reply *reply);

/* One page of a list in the order of devices and ids. Its token is the last id that it looked at,
 * which also names the device. */
struct page {
    struct reply reply;
    const struct tenant *viewer;
    struct selection devices;
    uint64_t last_id;  /* On the device being listed, whose items follow it. */
    uint64_t token_id; /* On any device. */
    size_t room;
    char next_token[24];
};

/* How many items a request's page_size stands for. */
size_t page_room(uint32_t page_size);

/* Whether the item with this id, the next in order, is on the page. If not, the page is full. */
bool page_takes(struct page *page, uint64_t id);

struct page_request {
    const void *message;
    const char *device, *page_token;
    uint32_t page_size;
};

/* Calls `list` for each selected device, locked, until the page is full. It then answers the call,
 * with `rest` for what follows the items, after setting `*next_token` in it. */
void page_serve(struct rpc_call *call, struct page_request request,
                void (*list)(struct page *page, struct device *device, const void *request),
                void *rest, char **next_token);
#define SERVE_PAGE(call, request, list, rest) \
    page_serve(call, \
               (struct page_request){request, (request)->device, (request)->page_token, \
                                     (request)->page_size}, \
               list, &(rest), &(rest).next_page_token)
