/* Lists that come a page at a time, in the order of devices and ids. A page's token is the last id
 * that it looked at, which also names the device. */
#pragma once

#include "server/node/node.h"

enum { PAGE_TOKEN_BYTES = 24 };

struct page_request {
    const char *device, *page_token;
    uint32_t page_size;
    /* Called after the items. The token is empty on the last page. */
    void (*add_next_token)(struct reply *reply, const char *token);
};

/* How many items a page_size stands for. */
size_t page_room(uint32_t page_size);

/* A page that is being filled. */
struct page {
    struct reply reply;
    struct scope scope;
    uint64_t last_id;  /* On the device being listed, whose items follow it. */
    uint64_t token_id; /* On any device. */
    size_t room;
    char next_token[PAGE_TOKEN_BYTES];
};

/* Whether the item with this id, the next in order, is on the page. If not, the page is full. */
bool page_takes(struct page *page, uint64_t id);

/* The first member of a struct that also holds one kind of list's filter and visitor. */
struct listing {
    struct page_request request;
    /* Called for each selected device, with its lock held, until the page is full. */
    void (*fill)(struct page *page, struct device *device, const struct listing *listing);

    /* page_serve sets these. */
    struct selection devices;
    uint64_t after_id;
};

/* Ends the call with a page. The size is that of the whole struct, which it copies. */
void page_serve(const struct caller *caller, struct listing *listing, size_t size);
