/* For put, get and rm: the devices on which a name may lie, and which of them has it. */
#pragma once

#include "client/cli/support/context.h"
#include "common/limits.h"

struct name_location {
    size_t device; /* The library's ordinal. */
    gpupool_device_properties properties;
    gpupool_memory_stats stats;
    uint64_t instance_id;
    char tenant[MAX_TENANT_NAME_BYTES + 1]; /* Whose names count: --tenant, or else the caller. */
    bool has_name, is_sealed;               /* From the last look-up. */
};

struct name_locations {
    struct name_location *items;
    size_t count, capacity;
    /* Another tenant that has a name of the same spelling, or NULL. Only an admin sees one. */
    char *other_tenant;
};

/* Whether the text can be a name. An error means wrong usage. */
gpupool_error *name_check(const char *name);

/* Lists the working devices that --device selects, each once. It reports the servers that do not
 * answer, and gives false if no device is left. The list must be freed either way. */
bool name_locations_list(struct cli *cli, struct name_locations *out);

/* Asks each device whether it has the name. It reports and drops those that do not answer, and
 * gives false if none is left. */
bool name_locations_look_up(struct cli *cli, struct name_locations *locations, const char *name);

/* After a look-up, gives the device that has the name. It fails if none has, or several. */
gpupool_error *name_locations_find(const struct name_locations *locations, const char *name,
                                   const struct name_location **out);

void name_locations_free(struct name_locations *locations);

/* Adds an item such as "llama (2GiB) stored on device 0 of SERVER", where `verb` is "stored on".
 * A size of GPUPOOL_UNLIMITED is left out. */
void report_name(struct cli *cli, const struct name_location *location, const char *name,
                 const char *verb, uint64_t size_bytes);
