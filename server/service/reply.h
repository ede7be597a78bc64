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
    struct selection devices;
    uint64_t last_id;  /* On the device being listed, whose items follow it. */
    uint64_t token_id; /* On any device. */
    size_t room;
    char next_token[24];
};

gpupool_error *page_open(struct page *page, const struct service *service, const char *device,
                         uint32_t page_size, const char *page_token);

/* Whether the item with this id, the next in order, is on the page. If not, the page is full. */
bool page_takes(struct page *page, uint64_t id);

/* Calls `list` for each selected device, locked, until the page is full. */
void page_fill(struct page *page, const struct service *service,
               void (*list)(struct page *page, struct device *device, const void *request),
               const void *request);
