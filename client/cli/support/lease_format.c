#include "client/cli/support/lease_format.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/support/json.h"
#include "client/cli/support/output.h"
#include "client/cli/support/strings.h"
#include "common/units.h"

json_t *lease_json(const gpupool_device_properties *device, const gpupool_lease_info *lease)
{
    json_t *item = output_item(device->server);
    set_number(item, "id", lease->id);
    set_text(item, "device", device->uuid);
    set_seconds(item, "ttl", lease->ttl_ms);
    set_seconds(item, "expires_in", lease->expires_in_ms);
    set_text(item, "created_at", format_time((uint64_t)lease->created_at_ns).text);
    json_object_set_new(item, "labels", labels_json(lease->labels, lease->label_count));
    set_number(item, "active_bytes", lease->active_bytes);
    set_number(item, "requested_bytes", lease->requested_bytes);
    set_number(item, "allocation_count", lease->allocation_count);
    set_text(item, "tenant", lease->tenant);
    set_number(item, "reserve_bytes", lease->reserve_bytes);
    set_flag(item, "external", lease->external);
    set_number(item, "limit_bytes", lease->limit_bytes);
    set_number(item, "parent_lease_id", lease->parent_lease_id);
    set_number(item, "drawn_bytes", lease->drawn_bytes);
    set_flag(item, "measured", lease->measured);
    set_number(item, "used_bytes", lease->used_bytes);
    set_number(item, "uncertain_bytes", lease->uncertain_bytes);
    set_text(item, "key", lease->key);
    set_flag(item, "has_token", lease->has_token);
    return item;
}

char *lease_use_text(const gpupool_lease_info *lease)
{
    if (lease->uncertain_bytes)
        return text_of("%s..%s", format_size(lease->used_bytes).text,
                       format_size(lease->used_bytes + lease->uncertain_bytes).text);
    if (lease->measured)
        return text_of("%s", format_size(lease->used_bytes).text);
    return or_exit(strdup(""));
}

json_t *labels_json(const gpupool_label *labels, size_t count)
{
    json_t *object = new_object();
    for (size_t i = 0; i < count; i++)
        set_text(object, labels[i].key, labels[i].value);
    return object;
}

char *labels_text(const gpupool_label *labels, size_t count)
{
    if (count == 0)
        return or_exit(strdup(""));
    char *text = NULL;
    for (size_t i = 0; i < count; i++)
        text_join(&text, ",", "%s=%s", labels[i].key, labels[i].value);
    return or_exit(text);
}

void labels_cell(struct table *table, const gpupool_label *labels, size_t count)
{
    char *text = labels_text(labels, count);
    table_cell(table, "%s", text);
    free(text);
}

json_t *mappings_json(const gpupool_mapping_info *const *mappings, size_t count)
{
    json_t *list = new_array();
    for (size_t i = 0; i < count; i++) {
        json_t *item = new_object();
        set_number(item, "allocation_id", mappings[i]->allocation_id);
        set_number(item, "active_bytes", mappings[i]->active_bytes);
        set_number(item, "lease_id", mappings[i]->lease_id);
        json_object_set_new(item, "labels",
                            labels_json(mappings[i]->labels, mappings[i]->label_count));
        json_array_append_new(list, item);
    }
    return list;
}

gpupool_error *no_such_lease(uint64_t id)
{
    return error_new(STATUS_LEASE_LOST, "there is no lease %" PRIu64 "; see gpupool leases", id);
}
