#include "server/service/reply.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/units.h"

enum { DEFAULT_PAGE_ITEMS = 1000 };
/* With one more item, a page still fits a stock client's 4 MiB. */
#define MAX_PAGE_BYTES MIB

void reply_add(struct reply *reply, const void *message)
{
    size_t needed = reply->size + protobuf_c_message_get_packed_size(message);
    if (needed >= reply->capacity) {
        size_t capacity = needed + reply->capacity + 1;
        uint8_t *bytes = realloc(reply->bytes, capacity);
        if (!bytes) {
            reply->has_failed = true;
            return;
        }
        reply->bytes = bytes;
        reply->capacity = capacity;
    }
    reply->size += protobuf_c_message_pack(message, reply->bytes + reply->size);
}

void reply_send(struct rpc_call *call, gpupool_error *error, struct reply *reply)
{
    if (!error && reply->has_failed)
        error = error_no_memory();
    rpc_call_finish(call, error, rpc_buffer_copy(reply->bytes, error ? 0 : reply->size));
    free(reply->bytes);
}

size_t page_room(uint32_t page_size)
{
    return page_size ? min_u64(page_size, MAX_BATCH_ITEMS) : DEFAULT_PAGE_ITEMS;
}

static gpupool_error *page_open(struct page *page, const struct service *service,
                                const char *device, uint32_t page_size, const char *page_token)
{
    *page = (struct page){.room = page_room(page_size)};
    TRY(service_select(service, device, &page->devices));
    if (!*page_token)
        return NULL;
    bool is_id = parse_u64(page_token, &page->last_id) && page->last_id < MAX_ID;
    size_t index = service_device_of(service, page->last_id)->config.index;
    if (!is_id || index < page->devices.first || index >= page->devices.end)
        return error_new(STATUS_INVALID_ARGUMENT, "the page_token is not from this list");
    page->devices.first = index;
    return NULL;
}

bool page_takes(struct page *page, uint64_t id)
{
    if (page->room == 0 || page->reply.size >= MAX_PAGE_BYTES) {
        (void)snprintf(page->next_token, sizeof page->next_token, "%" PRIu64, page->token_id);
        return false;
    }
    page->room--;
    page->last_id = page->token_id = id;
    return true;
}

void page_serve(struct rpc_call *call, struct page_request request,
                void (*list)(struct page *page, struct device *device, const void *request),
                void *rest, char **next_token)
{
    struct service *service = rpc_call_context(call);
    struct page page;
    gpupool_error *error =
        page_open(&page, service, request.device, request.page_size, request.page_token);
    page.viewer = viewer_of(call);
    for (size_t i = page.devices.first; !error && i < page.devices.end && !page.next_token[0];
         i++) {
        device_lock(service->devices[i]);
        list(&page, service->devices[i], request.message);
        device_unlock(service->devices[i]);
        page.last_id = 0;
    }
    *next_token = page.next_token;
    reply_add(&page.reply, rest);
    *next_token = "";
    reply_send(call, error, &page.reply);
}
