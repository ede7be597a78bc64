#include "server/node/pages.h"

#include <stdio.h>

#include "common/units.h"
#include "server/node/slow_calls.h"

enum { DEFAULT_PAGE_ITEMS = 1000 };
/* With one more item, a page still fits a stock client's 4 MiB. */
#define MAX_PAGE_BYTES MIB

size_t page_room(uint32_t page_size)
{
    if (page_size == 0)
        return DEFAULT_PAGE_ITEMS;
    return min_u64(page_size, MAX_BATCH_ITEMS);
}

bool page_takes(struct page *page, uint64_t id)
{
    INVARIANT(id > page->last_id);
    if (page->room == 0 || page->reply.size >= MAX_PAGE_BYTES) {
        (void)snprintf(page->next_token, sizeof page->next_token, "%" PRIu64, page->token_id);
        return false;
    }
    page->room--;
    page->last_id = id;
    page->token_id = id;
    return true;
}

static gpupool_error *find_start(const struct caller *caller, struct listing *listing)
{
    const char *token = listing->request.page_token;
    TRY(node_select_devices(caller, listing->request.device, &listing->devices));
    listing->after_id = 0;
    if (!*token)
        return NULL;
    bool is_id = parse_u64(token, &listing->after_id) && listing->after_id < MAX_ID;
    size_t index = node_device_of(caller->node, listing->after_id)->config.index;
    if (!is_id || index < listing->devices.first || index >= listing->devices.end)
        return error_new(STATUS_INVALID_ARGUMENT, "the page_token is not from this list");
    listing->devices.first = index;
    return NULL;
}

static void serve(const struct caller *caller, const void *arguments)
{
    const struct listing *listing = arguments;
    gpupool_error *error = caller_check_cancelled(caller);
    if (error) {
        caller_finish(caller, error, NULL);
        return;
    }
    struct page page = {.scope = caller_scope(caller),
                        .last_id = listing->after_id,
                        .room = page_room(listing->request.page_size)};
    for (size_t i = listing->devices.first; i < listing->devices.end && !*page.next_token; i++) {
        struct device *device = caller->node->devices[i];
        if (caller_sees_device(caller, i)) {
            device_enter(device);
            listing->fill(&page, device, listing);
            device_leave(device);
        }
        page.last_id = 0;
    }
    listing->request.add_next_token(&page.reply, page.next_token);
    caller_finish(caller, NULL, &page.reply);
}

void page_serve(const struct caller *caller, struct listing *listing, size_t size)
{
    gpupool_error *error = find_start(caller, listing);
    if (error) {
        caller_finish(caller, error, NULL);
        return;
    }
    slow_call_submit(caller, caller->node->devices[listing->devices.first], serve, listing, size);
}
