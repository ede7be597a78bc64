#include "server/node/node.h"

#include <string.h>
#include <strings.h>

#include "common/text.h"
#include "common/units.h"
#include "server/base/clock.h"
#include "server/base/field_checks.h"

bool node_is_draining(const struct node *node)
{
    uint64_t until = node->drains_until;
    return node->is_draining_for_good || (until && lease_clock_now() < until);
}

gpupool_error *node_require_running(const struct node *node)
{
    if (node_is_draining(node))
        return error_new(STATUS_SHUTTING_DOWN, "the server is shutting down");
    return NULL;
}

static struct selection all_seen_by(const struct caller *caller)
{
    uint64_t devices = caller->guest.devices;
    if (!caller->guest.id)
        return (struct selection){0, caller->node->device_count};
    return (struct selection){(size_t)__builtin_ctzll(devices),
                              MAX_DEVICES - (size_t)__builtin_clzll(devices)};
}

gpupool_error *node_select_devices(const struct caller *caller, const char *name,
                                   struct selection *out)
{
    const struct node *node = caller->node;
    char copy[80];
    text_copy(copy, sizeof copy, name);
    const char *wanted = text_trim(copy);
    if (!*wanted) {
        *out = all_seen_by(caller);
        return NULL;
    }
    uint64_t index = UINT64_MAX;
    parse_u64(wanted, &index);
    for (size_t i = 0; i < node->device_count; i++) {
        if (caller_sees_device(caller, i) &&
            (i == index || strcasecmp(wanted, node->devices[i]->backend->properties.uuid) == 0)) {
            *out = (struct selection){i, i + 1};
            return NULL;
        }
    }
    TRY(check_text("the device", name, sizeof copy - 1));
    if (caller->guest.id)
        return error_new(STATUS_NOT_FOUND, "there is no device \"%s\" for this token", wanted);
    return error_new(STATUS_NOT_FOUND,
                     "there is no device \"%s\"; give a UUID, or an index below %zu", wanted,
                     node->device_count);
}

gpupool_error *node_find_device(const struct caller *caller, const char *name, struct device **out)
{
    struct selection selection = {0};
    TRY(node_select_devices(caller, name, &selection));
    if (selection.end - selection.first > 1)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "this server has %zu devices; name one by its index or UUID",
                         caller->node->device_count);
    *out = caller->node->devices[selection.first];
    return NULL;
}

gpupool_error *node_find_tenant(const struct caller *caller, const char *name, struct tenant **out)
{
    if (!*name || strcmp(name, caller->tenant->name) == 0) {
        *out = caller->tenant;
        return NULL;
    }
    if (caller->role != ROLE_ADMIN)
        return error_new(STATUS_PERMISSION_DENIED,
                         "only an admin may act in another tenant's name");
    *out = access_find_tenant(caller->node->access, name);
    if (*out)
        return NULL;
    TRY(check_text("the tenant", name, MAX_TENANT_NAME_BYTES));
    return error_new(STATUS_NOT_FOUND, "there is no tenant \"%s\"", text_escaped(name).text);
}
