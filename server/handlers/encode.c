#include "server/handlers/encode.h"

PbAllocation encode_allocation(const struct allocation_info *allocation)
{
    const struct allocation_spec *spec = allocation->spec;
    PbAllocation message = pb_allocation();
    message.id = allocation->id;
    message.size_bytes = spec->size_bytes;
    message.active_bytes = allocation->active_bytes;
    message.mappable = spec->is_mappable;
    message.wrapped = spec->is_wrapped;
    message.alignment = spec->alignment;
    message.label = (char *)spec->label;
    message.heap = encode_heap(spec->heap);
    message.element_type = (char *)spec->element_type;
    message.element_size = spec->element_size;
    message.device = (char *)allocation->device;
    message.n_lease_ids = allocation->lease_count;
    message.lease_ids = (uint64_t *)allocation->lease_ids;
    message.sealed = allocation->is_sealed;
    return message;
}

size_t view_labels(struct labels_view *view, const struct labels *labels)
{
    if (!labels)
        return 0;
    INVARIANT(labels->count <= MAX_LABELS);
    for (size_t i = 0; i < labels->count; i++) {
        PbLabel *entry = &view->entries[i];
        gpupool__v1__lease__labels_entry__init(entry);
        entry->key = (char *)labels->items[i].key;
        entry->value = (char *)labels->items[i].value;
        view->list[i] = entry;
    }
    return labels->count;
}

PbLease *view_lease(struct lease_view *view, const struct lease_info *lease)
{
    PbLease *message = &view->message;
    *message = pb_lease();
    VIEW_LABELS(&view->labels, lease->labels, message);
    view->ttl = pb_duration(lease->ttl);
    view->expires_in = pb_duration(lease->expires_in);
    view->created_at = pb_timestamp(lease->created_at);
    message->id = lease->id;
    message->device = (char *)lease->device;
    message->ttl = &view->ttl;
    message->expires_in = &view->expires_in;
    message->created_at = &view->created_at;
    message->active_bytes = lease->active_bytes;
    message->requested_bytes = lease->requested_bytes;
    message->allocation_count = lease->allocation_count;
    message->tenant = (char *)lease->tenant;
    message->limit_bytes = lease->limit_bytes;
    message->parent_lease_id = lease->parent_id;
    message->reserve_bytes = lease->reserve_bytes;
    message->external = lease->is_external;
    message->drawn_bytes = lease->drawn_bytes;
    message->measured = lease->is_measured;
    message->used_bytes = lease->used_bytes;
    message->uncertain_bytes = lease->uncertain_bytes;
    message->key = (char *)lease->key;
    message->has_token = lease->has_token;
    return message;
}

PbMapping *view_mapping(struct mapping_view *view, const struct mapping_info *mapping)
{
    PbMapping *message = &view->message;
    *message = pb_mapping();
    message->allocation_id = mapping->allocation_id;
    message->active_bytes = mapping->active_bytes;
    message->lease_id = mapping->lease_id;
    VIEW_LABELS(&view->labels, mapping->labels, message);
    return message;
}

void view_holders(struct holders_view *view, const struct holders_info *holders)
{
    for (size_t i = 0; i < holders->lease_count; i++) {
        const struct holder_summary *lease = &holders->leases[i];
        PbHolder *message = &view->leases[i];
        *message = pb_holder();
        message->lease_id = lease->id;
        message->active_bytes = lease->bytes;
        message->tenant = (char *)lease->tenant->name;
        VIEW_LABELS(&view->labels[i], lease->labels, message);
        view->lease_list[i] = message;
    }
    for (size_t i = 0; i < holders->name_count; i++) {
        const struct unheld_name *name = &holders->names[i];
        PbUnheldName *message = &view->names[i];
        *message = pb_unheld_name();
        message->name = name->text;
        message->active_bytes = name->bytes;
        message->tenant = (char *)name->tenant->name;
        message->evictable = name->is_evictable;
        view->name_list[i] = message;
    }
}
