#include "client/cli/support/name_format.h"

#include "client/cli/support/json.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/output.h"
#include "common/units.h"

json_t *name_json(const gpupool_device_properties *device, const gpupool_name_info *name)
{
    json_t *item = output_item(device->server);
    set_number(item, "id", name->id);
    set_text(item, "name", name->name);
    set_text(item, "device", device->uuid);
    set_text(item, "tenant", name->tenant);
    set_flag(item, "sealed", name->sealed);
    set_number(item, "writer_lease_id", name->writer_lease_id);
    json_object_set_new(item, "labels", labels_json(name->labels, name->label_count));
    set_text(item, "created_at", format_time((uint64_t)name->created_at_ns).text);
    set_number(item, "size_bytes", name->size_bytes);
    set_number(item, "active_bytes", name->active_bytes);
    set_number(item, "allocation_count", name->allocation_count);
    set_number(item, "metadata_bytes", name->metadata_bytes);
    set_number(item, "holder_count", name->holder_count);
    set_flag(item, "keep", name->keep);
    set_flag(item, "evictable", name->evictable);
    set_seconds(item, "linger", name->linger_ms);
    set_seconds(item, "expires_in", name->expires_in_ms);
    return item;
}
