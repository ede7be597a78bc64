#include "client/cli/commands/doctor/parent_lease.h"

#include <stdlib.h>

#include "client/cli/support/strings.h"
#include "common/base.h"
#include "common/text.h"

static bool is_parent(uint64_t lease_id)
{
    char *list = text_of("%s", text_from_environment("GPUPOOL_LEASES")), *rest = list;
    bool is_listed = false;
    for (const char *item = text_next_item(&rest); item; item = text_next_item(&rest))
        if (strtoull(item, NULL, 10) == lease_id)
            is_listed = true;
    free(list);
    return is_listed;
}

/* It ends the listing at the parent. */
static int note_room(const gpupool_lease_info *lease, void *context)
{
    uint64_t *room = context;
    if (!is_parent(lease->id))
        return 0;
    *room = subtract_floor(lease->reserve_bytes,
                           lease->drawn_bytes + lease->used_bytes + lease->uncertain_bytes);
    return 1;
}

uint64_t parent_lease_room(gpupool_client *client, const gpupool_device_info *device)
{
    uint64_t room = 0;
    if (text_from_environment("GPUPOOL_LEASES"))
        error_free(gpupool_list_leases(client, device->device, note_room, &room));
    return room;
}
