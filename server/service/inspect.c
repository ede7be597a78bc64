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
    item.offset = allocation_offset(allocation);
    item.size_bytes = allocation->block.size;
    item.allocation_id = allocation->id;
    const struct hold *hold = allocation->sharing ? LIST_FIRST(&allocation->sharing->holds) : NULL;
    item.lease_id = allocation->lease ? allocation->lease->id : hold ? hold->lease->id : 0;
    item.label = (char *)allocation->spec.label;
    PbGetPoolLayoutResponse part = pb_get_pool_layout_response();
    part.n_blocks = 1;
    part.blocks = (PbBlock *[]){&item};
    reply_add(reply, &part);
}

/* How many blocks a page passes over before it ends, so that it holds the lock only briefly. */
enum { MAX_HIDDEN_BLOCKS = 8192 };

/* Returns the offset at which the next page starts, or UINT64_MAX. It is never a hidden block's. */
static uint64_t add_layout(struct reply *reply, struct books *books, const struct tenant *viewer,
                           enum heap_kind heap, uint64_t offset, size_t room)
{
    struct interval extent = books_extent_from(books, heap, offset);
    for (size_t count = 0, hidden_count = 0;; offset++) {
        if (extent.start < offset)
            extent = books_extent_from(books, heap, offset);
        struct allocation *allocation = allocation_from(&books->heaps[heap], offset);
        offset = min_u64(extent.start, allocation ? allocation_offset(allocation) : UINT64_MAX);
        bool has_block = allocation && allocation_offset(allocation) == offset;
        bool has_slab = has_block && allocation->slab;
        bool has_extent = has_slab || extent.start == offset;
        bool shows_block = has_block && allocation_is_live(allocation) &&
                           viewer_sees(viewer, allocation_share(allocation)->tenant);
        bool is_full = count >= room || hidden_count >= MAX_HIDDEN_BLOCKS;
        if (offset == UINT64_MAX || (is_full && (has_extent || shows_block)))
            return offset;
        if (has_extent)
            add_extent(reply, has_slab ? (struct interval){offset, offset + allocation->block.size}
                                       : extent);
        if (shows_block)
            add_block(reply, allocation);
        count += (size_t)has_extent + shows_block;
        hidden_count += has_block && !shows_block;
    }
}

static gpupool_error *get_layout(struct rpc_call *call, const PbGetPoolLayoutRequest *request,
                                 struct reply *reply)
{
    struct device *device = NULL;
    enum heap_kind heap = HEAP_DEVICE;
    uint64_t address = 0;
    TRY(service_find(rpc_call_context(call), request->device, &device));
    TRY(decode_heap(request->heap, &heap));
    TRY(books_require_heap(&device->books, heap));
    if (*request->page_token && !parse_u64(request->page_token, &address))
        return error_new(STATUS_INVALID_ARGUMENT, "the page_token is not from this list");
    address = add_layout(reply, device_lock(device), viewer_of(call), heap, address,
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
    gpupool_error *error = get_layout(call, message, &reply);
    reply_send(call, error, &reply);
}

static void add_event(struct reply *reply, const struct device *device, const struct tenant *viewer,
                      const struct event *event)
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
    item.tenant = (char *)event->subject.tenant->name;
    struct holder visible[EVENT_HOLDERS];
    for (size_t i = 0; i < event->holder_count; i++)
        if (viewer_sees(viewer, event->holders[i].tenant))
            visible[item.n_holders++] = event->holders[i];
    item.holders = view_holders(&holders, visible, item.n_holders);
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
         (event = event_after(&device->books, page->viewer, page->last_id)) &&
         page_takes(page, event->id);)
        add_event(&page->reply, device, page->viewer, event);
}

void handle_list_events(struct rpc_call *call, const void *message)
{
    const PbListEventsRequest *request = message;
    PbListEventsResponse rest = pb_list_events_response();
    SERVE_PAGE(call, request, list_events, rest);
}
