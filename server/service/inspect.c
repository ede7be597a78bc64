/* DeviceService: GetPoolLayout and ListEvents. */
#include "common/units.h"
#include "server/service/encode.h"
#include "server/service/reply.h"

static void add_extent(struct reply *reply, struct interval extent)
{
    PbExtent item = pb_extent();
    item.offset = extent.start;
    item.size_bytes = extent.end - extent.start;
    PbGetPoolLayoutResponse part = pb_get_pool_layout_response();
    part.n_extents = 1;
    part.extents = (PbExtent *[]){&item};
    reply_add(reply, &part);
}

static void add_block(struct reply *reply, const struct allocation *allocation)
{
    PbBlock item = pb_block();
    item.offset = allocation->block->start;
    item.size_bytes = allocation->block->size;
    item.allocation_id = allocation->id;
    item.lease_id = allocation->lease->id;
    item.label = (char *)allocation->spec.label;
    PbGetPoolLayoutResponse part = pb_get_pool_layout_response();
    part.n_blocks = 1;
    part.blocks = (PbBlock *[]){&item};
    reply_add(reply, &part);
}

/* Returns the address at which the next page starts, or UINT64_MAX. */
static uint64_t add_layout(struct reply *reply, struct heap *heap, uint64_t address, size_t room)
{
    for (size_t count = 0;; address++) {
        struct interval extent = pool_extent_from(&heap->pool, address);
        struct allocation *allocation = allocation_from(heap, address);
        address = min_u64(extent.start, allocation ? allocation->block->start : UINT64_MAX);
        if (address == UINT64_MAX || count >= room)
            return address;
        if (extent.start == address) {
            add_extent(reply, extent);
            count++;
        }
        if (allocation && allocation->block->start == address) {
            if (!allocation->lease->ended)
                add_block(reply, allocation);
            count++;
        }
    }
}

static gpupool_error *get_layout(struct service *service, const PbGetPoolLayoutRequest *request,
                                 struct reply *reply)
{
    struct device *device = NULL;
    enum heap_kind heap = HEAP_DEVICE;
    uint64_t address = 0;
    TRY(service_find(service, request->device, &device));
    TRY(decode_heap(request->heap, &heap));
    TRY(books_require_heap(&device->books, heap));
    if (*request->page_token && !parse_u64(request->page_token, &address))
        return error_new(STATUS_INVALID_ARGUMENT, "the page_token is not from this list");
    address = add_layout(reply, &device_lock(device)->heaps[heap], address,
                         page_room(request->page_size));
    device_unlock(device);

    char token[24] = "";
    if (address != UINT64_MAX)
        (void)snprintf(token, sizeof token, "%" PRIu64, address);
    PbGetPoolLayoutResponse rest = pb_get_pool_layout_response();
    rest.next_page_token = token;
    reply_add(reply, &rest);
    return NULL;
}

void handle_get_pool_layout(struct rpc_call *call, const void *message)
{
    struct reply reply = {0};
    gpupool_error *error = get_layout(rpc_call_context(call), message, &reply);
    reply_send(call, error, &reply);
}

static void add_event(struct reply *reply, const struct device *device, const struct event *event)
{
    struct labels_view labels;
    struct holders_view holders;
    PbTimestamp time = pb_timestamp(event->time);
    PbEvent item = pb_event();
    item.id = event->id;
    item.device = device_uuid(device);
    item.time = &time;
    item.kind = (Gpupool__V1__EventKind)event->kind;
    item.reason = (char *)status_name(event->error->status);
    item.message = (char *)event->error->message;
    item.lease_id = event->subject.id;
    item.size_bytes = event->subject.bytes;
    item.heap = encode_heap(event->heap);
    item.holders = view_holders(&holders, event->holders, event->holder_count);
    item.n_holders = event->holder_count;
    VIEW_LABELS(&labels, event->subject.labels, &item);

    PbListEventsResponse part = pb_list_events_response();
    part.n_events = 1;
    part.events = (PbEvent *[]){&item};
    reply_add(reply, &part);
}

static void list_events(struct page *page, struct device *device, const void *request)
{
    (void)request;
    for (const struct event *event;
         (event = event_after(&device->books, page->last_id)) && page_takes(page, event->id);)
        add_event(&page->reply, device, event);
}

void handle_list_events(struct rpc_call *call, const void *message)
{
    const PbListEventsRequest *request = message;
    PbListEventsResponse rest = pb_list_events_response();
    SERVE_PAGE(call, request, list_events, rest);
}
