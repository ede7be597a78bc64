#include "server/service/encode.h"

#include "server/service/check.h"

gpupool_error *decode_heap(PbHeap heap, enum heap_kind *out)
{
    if ((uint32_t)heap > HEAP_COUNT)
        return error_new(STATUS_INVALID_ARGUMENT, "there is no heap number %d", (int)heap);
    *out = heap ? (enum heap_kind)(heap - 1) : HEAP_DEVICE;
    return NULL;
}

gpupool_error *decode_spec(const PbAllocationSpec *spec, struct allocation_spec *out)
{
    if (spec->size_bytes == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "an allocation's size must not be zero");
    if (spec->size_bytes > MAX_SIZE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a size of %" PRIu64
                         " bytes is too large for any device; did it overflow?",
                         spec->size_bytes);
    if (spec->alignment && (!is_power_of_two(spec->alignment) || spec->alignment > MAX_ALIGNMENT))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "an alignment of %" PRIu64 " is not a power of two up to 2MiB",
                         spec->alignment);
    TRY(check_text("an allocation's label", spec->label, MAX_LABEL_BYTES));
    TRY(check_text("an allocation's element_type", spec->element_type, MAX_LABEL_BYTES));
    if (spec->element_size && spec->size_bytes % spec->element_size)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "%" PRIu64 " bytes are not a whole number of elements of %" PRIu64,
                         spec->size_bytes, spec->element_size);
    *out = (struct allocation_spec){.size_bytes = spec->size_bytes,
                                    .alignment = max_u64(spec->alignment, BLOCK_UNIT_BYTES),
                                    .element_size = spec->element_size,
                                    .is_mappable = spec->mappable,
                                    .label = spec->label,
                                    .element_type = spec->element_type};
    return decode_heap(spec->heap, &out->heap);
}

PbAllocation encode_allocation(const struct device *device, uint64_t id, uint64_t *lease_id,
                               const struct allocation_spec *spec)
{
    PbAllocation message = pb_allocation();
    message.id = id;
    message.size_bytes = spec->size_bytes;
    message.active_bytes = spec_active_bytes(spec, device->backend->granule_bytes);
    message.mappable = spec->is_mappable;
    message.wrapped = spec->is_wrapped;
    message.alignment = spec->alignment;
    message.label = (char *)spec->label;
    message.heap = encode_heap(spec->heap);
    message.element_type = (char *)spec->element_type;
    message.element_size = spec->element_size;
    message.device = device_uuid(device);
    message.n_lease_ids = 1;
    message.lease_ids = lease_id;
    return message;
}

PbAllocation encode_held(const struct device *device, const struct allocation *allocation,
                         uint64_t *lease_id)
{
    PbAllocation message = encode_allocation(device, allocation->id, lease_id, &allocation->spec);
    message.sealed = allocation->sharing && allocation->sharing->is_sealed;
    return message;
}

size_t view_labels(struct labels_view *view, const struct labels *labels)
{
    for (size_t i = 0; labels && i < labels->count; i++) {
        gpupool__v1__lease__labels_entry__init(view->list[i] = &view->entries[i]);
        view->entries[i].key = (char *)labels->items[i].key;
        view->entries[i].value = (char *)labels->items[i].value;
    }
    return labels ? labels->count : 0;
}

PbLease *view_lease(struct lease_view *view, const struct device *device, const struct lease *lease)
{
    struct usage usage = lease_usage(lease);
    PbLease *message = &view->message;
    *message = pb_lease();
    VIEW_LABELS(&view->labels, lease->labels, message);
    view->ttl = pb_duration(lease->ttl);
    view->expires_in = pb_duration(lease->deadline - device->books.now);
    view->created_at = pb_timestamp(lease->created_at);
    message->id = lease->id;
    message->device = device_uuid(device);
    message->ttl = &view->ttl;
    message->expires_in = &view->expires_in;
    message->created_at = &view->created_at;
    message->active_bytes = usage.active_bytes;
    message->requested_bytes = usage.requested_bytes;
    message->allocation_count = usage.count;
    message->tenant = lease->share->tenant->name;
    message->limit_bytes = lease->limit_bytes;
    message->parent_lease_id = lease->parent ? lease->parent->id : 0;
    if ((message->reserve_bytes = lease_reserve_bytes(lease))) {
        message->external = lease->reservation->is_external;
        message->drawn_bytes = reservation_drawn_bytes(lease->reservation);
    }
    return message;
}

PbMapping *view_mapping(struct mapping_view *view, const struct mapping *mapping)
{
    PbMapping *message = &view->message;
    *message = pb_mapping();
    message->allocation_id = mapping->allocation->id;
    message->active_bytes = mapping->allocation->block.size;
    message->lease_id = mapping->lease_id;
    VIEW_LABELS(&view->labels, mapping->labels, message);
    return message;
}

PbHolder **view_holders(struct holders_view *view, const struct holder *holders, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        PbHolder *message = view->list[i] = &view->holders[i];
        *message = pb_holder();
        message->lease_id = holders[i].id;
        message->active_bytes = holders[i].bytes;
        message->tenant = (char *)holders[i].tenant->name;
        VIEW_LABELS(&view->labels[i], holders[i].labels, message);
    }
    return view->list;
}
