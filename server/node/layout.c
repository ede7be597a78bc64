#include "server/node/layout.h"

#include <stdio.h>

#include "common/units.h"
#include "server/node/slow_calls.h"
#include "server/node/specs.h"

/* How many blocks a page passes over before it ends, so that it holds the lock only briefly. */
enum { MAX_HIDDEN_BLOCKS = 8192 };

#define END_OF_LAYOUT UINT64_MAX

struct layout_call {
    struct layout_request request;
    struct device *device;
};

static struct block_info describe_block(const struct allocation *allocation)
{
    struct block_info info = {.offset = allocation_offset(allocation),
                              .size_bytes = allocation->block.size,
                              .allocation_id = allocation->id,
                              .label = allocation->spec.label};
    if (!allocation->shared_owners)
        info.lease_id = allocation->lease->id;
    else if (!LIST_EMPTY(&allocation->shared_owners->holds))
        info.lease_id = LIST_FIRST(&allocation->shared_owners->holds)->lease->id;
    return info;
}

/* Returns the offset at which the next page starts. It is never that of a hidden block. */
static uint64_t add_layout(const struct layout_call *call, struct scope scope, enum heap_kind heap,
                           uint64_t offset, struct reply *reply)
{
    const struct layout_request *request = &call->request;
    struct ledger *ledger = &call->device->ledger;
    INVARIANT(holds_mutex(&call->device->lock));
    size_t room = page_room(request->page.page_size), count = 0, hidden_count = 0;
    struct interval extent = ledger_extent_from(ledger, heap, offset);
    for (;; offset++) {
        if (extent.start < offset)
            extent = ledger_extent_from(ledger, heap, offset);
        const struct allocation *allocation = allocation_from(&ledger->heaps[heap], offset);
        offset = extent.start;
        if (allocation)
            offset = min_u64(offset, allocation_offset(allocation));

        bool has_block = allocation && allocation_offset(allocation) == offset;
        bool is_dedicated = has_block && allocation->dedicated;
        bool has_extent = is_dedicated || extent.start == offset;
        bool shows_block = has_block && allocation_is_live(allocation) &&
                           allocation_is_in_scope(allocation, scope);
        bool is_full = count >= room || hidden_count >= MAX_HIDDEN_BLOCKS;
        if (offset == END_OF_LAYOUT || (is_full && (has_extent || shows_block)))
            return offset;

        if (has_extent) {
            uint64_t size_bytes = is_dedicated ? allocation->block.size : extent.end - offset;
            request->add_extent(reply, offset, size_bytes);
            count++;
        }
        if (shows_block) {
            struct block_info block = describe_block(allocation);
            request->add_block(reply, &block);
            count++;
        } else if (has_block) {
            hidden_count++;
        }
    }
}

static gpupool_error *make_page(const struct caller *caller, const struct layout_call *call,
                                struct reply *reply)
{
    const struct page_request *page = &call->request.page;
    enum heap_kind heap = HEAP_DEVICE;
    uint64_t offset = 0;
    TRY(heap_from_number(call->request.heap_number, &heap));
    TRY(ledger_require_heap(&call->device->ledger, heap));
    if (*page->page_token && !parse_u64(page->page_token, &offset))
        return error_new(STATUS_INVALID_ARGUMENT, "the page_token is not from this list");
    offset = add_layout(call, caller_scope(caller), heap, offset, reply);

    char token[PAGE_TOKEN_BYTES] = "";
    if (offset != END_OF_LAYOUT)
        (void)snprintf(token, sizeof token, "%" PRIu64, offset);
    page->add_next_token(reply, token);
    return NULL;
}

static void serve(const struct caller *caller, const void *arguments)
{
    const struct layout_call *call = arguments;
    struct reply reply = {0};
    device_enter(call->device);
    gpupool_error *error = make_page(caller, call, &reply);
    device_leave(call->device);
    caller_finish(caller, error, &reply);
}

void node_get_pool_layout(const struct caller *caller, const struct layout_request *request)
{
    struct layout_call call = {.request = *request};
    gpupool_error *error = node_find_device(caller, request->page.device, &call.device);
    if (error)
        caller_finish(caller, error, NULL);
    else
        slow_call_submit(caller, call.device, serve, &call, sizeof call);
}
