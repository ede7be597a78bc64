#include "server/trust/rules.h"

#include <string.h>

#include "common/messages.h"

static const struct rule rules[] = {
    {HEALTH_CHECK_PATH, ROLE_NOBODY, false},
    {HEALTH_WATCH_PATH, ROLE_NOBODY, false},

    {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", ROLE_OBSERVER, false},
    {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", ROLE_OBSERVER, false},
    {path_list_devices, ROLE_OBSERVER, false},
    {path_get_device_properties, ROLE_OBSERVER, false},
    {path_get_memory_stats, ROLE_OBSERVER, false},
    {path_watch_memory_stats, ROLE_OBSERVER, false},

    {path_get_pool_layout, ROLE_USER, false},
    {path_list_events, ROLE_USER, false},
    {path_acquire_lease, ROLE_USER, false},
    {path_renew_leases, ROLE_USER, false},
    {path_release_lease, ROLE_USER, false},
    {path_list_leases, ROLE_USER, false},
    {path_allocate, ROLE_USER, false},
    {path_hold, ROLE_USER, false},
    {path_free, ROLE_USER, false},
    {path_write, ROLE_USER, false},
    {path_read, ROLE_USER, false},
    {path_fill, ROLE_USER, false},
    {path_copy, ROLE_USER, false},
    {path_list_allocations, ROLE_USER, false},
    {path_open_name, ROLE_USER, false},
    {path_seal_name, ROLE_USER, false},
    {path_list_names, ROLE_USER, false},
    {path_delete_name, ROLE_USER, false},
    {path_create_map_ticket, ROLE_USER, true},

    {path_trim_pool, ROLE_ADMIN, false},
    {path_reset_peak_stats, ROLE_ADMIN, false},
    {path_revoke_lease, ROLE_ADMIN, false},
};

const struct rule *rule_for(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (strcmp(rules[i].path, path) == 0)
            return &rules[i];
    return NULL;
}
