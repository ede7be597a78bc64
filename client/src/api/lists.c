/* Lists of leases, allocations, names, namespaces, extents and events. */
#include <string.h>

#include "client/src/api/enter.h"
#include "client/src/base/decode.h"
#include "client/src/base/encode.h"
#include "client/src/calls/call.h"
#include "client/src/fleet/ordinals.h"

/* The caller's visitor, whose item type depends on the list. */
struct visitor {
    union {
        int (*lease)(const gpupool_lease_info *, void *);
        int (*allocation)(const gpupool_allocation_info *, void *);
        int (*name)(const gpupool_name_info *, void *);
        int (*name_space)(const gpupool_namespace_info *, void *);
        int (*layout)(const gpupool_layout_info *, void *);
        int (*event)(const gpupool_event_info *, void *);
    };
    void *context;
};

/* A list request's own fields, and what visits one page of its reply and says whether to stop. */
struct pager {
    char **device, **page_token;
    bool (*visit_page)(const void *page, const struct visitor *visitor);
};

static char *next_token_of(const ProtobufCMessage *page)
{
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(page->descriptor, "next_page_token");
    return *(char *const *)((const char *)page + field->offset);
}

static gpupool_error *visit_pages(gpupool_client *client, size_t device,
                                  const struct rpc_unary *call, struct pager pager,
                                  struct visitor visitor)
{
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    ProtobufCMessage *page = NULL;
    gpupool_error *error = NULL;
    *pager.device = name.text;
    do {
        ProtobufCMessage *next = NULL;
        error = server_call(name.server, call, &next);
        if (!error && page && strcmp(next_token_of(next), *pager.page_token) == 0)
            error = bad_reply(name.server, "repeats a page");
        /* The request's token was in this page, so it could not be freed before. */
        wire_free(page);
        page = next;
        if (error || pager.visit_page(page, &visitor))
            break;
        *pager.page_token = next_token_of(page);
    } while (**pager.page_token);
    *pager.device = NULL;
    wire_free(page);
    return error;
}

#define VISIT_PAGES(rpc, request, visit_page, member) \
    visit_pages(client, device, &UNARY(rpc, &(request), client->timeout), \
                (struct pager){&(request).device, &(request).page_token, visit_page}, \
                (struct visitor){.member = visit, .context = context})

static bool visit_leases(const void *reply, const struct visitor *visitor)
{
    const PbListLeasesResponse *page = reply;
    struct lease_view view;
    for (size_t i = 0; i < page->n_leases; i++)
        if (visitor->lease(view_lease(&view, page->leases[i]), visitor->context))
            return true;
    return false;
}

gpupool_error *gpupool_list_leases(gpupool_client *client, size_t device,
                                   int (*visit)(const gpupool_lease_info *, void *), void *context)
{
    ENTER(client, visit);
    PbListLeasesRequest request = pb_list_leases_request();
    return VISIT_PAGES(list_leases, request, visit_leases, lease);
}

static bool visit_allocations(const void *reply, const struct visitor *visitor)
{
    const PbListAllocationsResponse *page = reply;
    for (size_t i = 0; i < page->n_allocations; i++) {
        const PbAllocation *allocation = page->allocations[i];
        struct mapping_view mappings[LISTED_MAPPINGS];
        const gpupool_mapping_info *mapping_list[LISTED_MAPPINGS];
        size_t listed = min_u64(allocation->n_mappings, LISTED_MAPPINGS);
        for (size_t k = 0; k < listed; k++)
            mapping_list[k] = view_mapping(&mappings[k], allocation->mappings[k]);
        gpupool_allocation_info info = {
            .struct_size = sizeof info,
            .id = allocation->id,
            .size_bytes = allocation->size_bytes,
            .active_bytes = allocation->active_bytes,
            .alignment = allocation->alignment,
            .label = allocation->label,
            .lease_ids = allocation->lease_ids,
            .lease_count = allocation->n_lease_ids,
            .heap = allocation->heap,
            .element_type = allocation->element_type,
            .element_size = allocation->element_size,
            .tenant = allocation->tenant,
            .name = allocation->name,
            .mappable = allocation->mappable != 0,
            .wrapped = allocation->wrapped != 0,
            .sealed = allocation->sealed != 0,
            .orphaned = allocation->orphaned != 0,
            .mapping_count = allocation->mapping_count,
            .mappings = mapping_list,
            .listed_mapping_count = listed,
        };
        if (visitor->allocation(&info, visitor->context))
            return true;
    }
    return false;
}

gpupool_error *gpupool_list_allocations(gpupool_client *client, size_t device, uint64_t lease_id,
                                        int (*visit)(const gpupool_allocation_info *, void *),
                                        void *context)
{
    ENTER(client, visit);
    PbListAllocationsRequest request = pb_list_allocations_request();
    request.lease_id = lease_id;
    return VISIT_PAGES(list_allocations, request, visit_allocations, allocation);
}

static bool visit_names(const void *reply, const struct visitor *visitor)
{
    const PbListNamesResponse *page = reply;
    for (size_t i = 0; i < page->n_names; i++) {
        const PbName *name = page->names[i];
        gpupool_label labels[VIEW_LABELS];
        gpupool_name_info info = {
            .struct_size = sizeof info,
            .id = name->id,
            .name = name->name,
            .tenant = name->tenant,
            .sealed = name->sealed != 0,
            .keep = name->keep != 0,
            .writer_lease_id = name->writer_lease_id,
            .labels = labels,
            .label_count = decode_labels(name->labels, name->n_labels, labels),
            .created_at_ns = (int64_t)PB_NANOSECONDS(name->created_at),
            .size_bytes = name->size_bytes,
            .active_bytes = name->active_bytes,
            .allocation_count = name->allocation_count,
            .metadata_bytes = name->metadata_bytes,
            .holder_count = name->holder_count,
            .linger_ms = PB_NANOSECONDS(name->linger) / MILLISECOND,
            .expires_in_ms = GPUPOOL_UNLIMITED,
            .evictable = name->evictable != 0,
        };
        if (name->expires_in)
            info.expires_in_ms = PB_NANOSECONDS(name->expires_in) / MILLISECOND;
        if (visitor->name(&info, visitor->context))
            return true;
    }
    return false;
}

gpupool_error *gpupool_list_names(gpupool_client *client, size_t device,
                                  int (*visit)(const gpupool_name_info *, void *), void *context)
{
    ENTER(client, visit);
    PbListNamesRequest request = pb_list_names_request();
    return VISIT_PAGES(list_names, request, visit_names, name);
}

struct name_filter {
    const char *name;
    struct visitor visitor;
};

/* A server that does not know the request's filter sends every name. */
static int visit_if_wanted(const gpupool_name_info *info, void *context)
{
    const struct name_filter *filter = context;
    if (strcmp(info->name, filter->name) != 0)
        return 0;
    return filter->visitor.name(info, filter->visitor.context);
}

gpupool_error *gpupool_name_lookup(gpupool_client *client, size_t device, const char *name,
                                   int (*visit)(const gpupool_name_info *, void *), void *context)
{
    ENTER(client, name && visit);
    if (!*name)
        return error_new(STATUS_INVALID_ARGUMENT, "the name is empty");
    struct name_filter filter = {name, {.name = visit, .context = context}};
    PbListNamesRequest request = pb_list_names_request();
    request.name = (char *)name;
    return visit_pages(client, device, &UNARY(list_names, &request, client->timeout),
                       (struct pager){&request.device, &request.page_token, visit_names},
                       (struct visitor){.name = visit_if_wanted, .context = &filter});
}

static bool visit_namespaces(const void *reply, const struct visitor *visitor)
{
    const PbListNamespacesResponse *page = reply;
    for (size_t i = 0; i < page->n_namespaces; i++) {
        const PbNamespace *name_space = page->namespaces[i];
        gpupool_namespace_info info = {.struct_size = sizeof info,
                                       .name = name_space->name,
                                       .tenant = name_space->tenant,
                                       .entry_count = name_space->entry_count,
                                       .size_bytes = name_space->size_bytes};
        if (visitor->name_space(&info, visitor->context))
            return true;
    }
    return false;
}

gpupool_error *gpupool_list_namespaces(gpupool_client *client, size_t device,
                                       int (*visit)(const gpupool_namespace_info *, void *),
                                       void *context)
{
    ENTER(client, visit);
    PbListNamespacesRequest request = pb_list_namespaces_request();
    gpupool_error *error = VISIT_PAGES(list_namespaces, request, visit_namespaces, name_space);
    if (!error_is(error, STATUS_UNSUPPORTED))
        return error;
    /* A server that lacks the call has no cache. */
    error_free(error);
    return NULL;
}

/* It merges the extents and the blocks, in the order of their offsets. */
static bool visit_layout(const void *reply, const struct visitor *visitor)
{
    const PbGetPoolLayoutResponse *page = reply;
    for (size_t e = 0, b = 0; e < page->n_extents || b < page->n_blocks;) {
        gpupool_layout_info info;
        if (b == page->n_blocks ||
            (e < page->n_extents && page->extents[e]->offset <= page->blocks[b]->offset)) {
            const PbExtent *extent = page->extents[e++];
            info =
                (gpupool_layout_info){sizeof info, extent->offset, extent->size_bytes, .label = ""};
        } else {
            const PbBlock *block = page->blocks[b++];
            info = (gpupool_layout_info){sizeof info,          block->offset,   block->size_bytes,
                                         block->allocation_id, block->lease_id, block->label};
        }
        if (visitor->layout(&info, visitor->context))
            return true;
    }
    return false;
}

gpupool_error *gpupool_list_layout(gpupool_client *client, size_t device, gpupool_heap heap,
                                   int (*visit)(const gpupool_layout_info *, void *), void *context)
{
    ENTER(client, visit);
    PbGetPoolLayoutRequest request = pb_get_pool_layout_request();
    request.heap = encode_heap(heap);
    return VISIT_PAGES(get_pool_layout, request, visit_layout, layout);
}

static int visit_event(const PbEvent *event, const struct visitor *visitor)
{
    gpupool_label labels[VIEW_LABELS];
    struct holders_view holders;
    struct unheld_view unheld;
    gpupool_event_info info = {
        .struct_size = sizeof info,
        .id = event->id,
        .time_ns = (int64_t)PB_NANOSECONDS(event->time),
        .kind = event->kind,
        .reason = event->reason,
        .message = event->message,
        .lease_id = event->lease_id,
        .labels = labels,
        .label_count = decode_labels(event->labels, event->n_labels, labels),
        .size_bytes = event->size_bytes,
        .heap = event->heap,
        .holders = holders.list,
        .holder_count = view_holders(&holders, event->holders, event->n_holders),
        .tenant = event->tenant,
        .name = event->name,
        .unheld_names = unheld.list,
        .unheld_name_count = view_unheld(&unheld, event->unheld_names, event->n_unheld_names),
        .unheld_bytes = event->unheld_bytes,
    };
    return visitor->event(&info, visitor->context);
}

static bool visit_events(const void *reply, const struct visitor *visitor)
{
    const PbListEventsResponse *page = reply;
    for (size_t i = 0; i < page->n_events; i++)
        if (visit_event(page->events[i], visitor))
            return true;
    return false;
}

gpupool_error *gpupool_list_events(gpupool_client *client, size_t device,
                                   int (*visit)(const gpupool_event_info *, void *), void *context)
{
    ENTER(client, visit);
    PbListEventsRequest request = pb_list_events_request();
    return VISIT_PAGES(list_events, request, visit_events, event);
}
