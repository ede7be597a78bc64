/* The devices that a command about one name has to choose from. */
#pragma once

#include "client/cli/cli.h"
#include "common/limits.h"

/* A copy shows its progress, and looks for Ctrl-C, after each step. */
#define COPY_STEP_BYTES (16 * MIB)
enum { COPY_PATIENCE_SECONDS = 3 };

struct place {
    size_t device;
    gpupool_device_properties properties;
    gpupool_memory_stats stats;
    uint64_t instance_id;
    char tenant[MAX_TENANT_NAME_BYTES + 1]; /* Whose names count. */
    bool has_name, is_sealed;
};

struct places {
    struct place *items;
    size_t count;
    char *other_tenant; /* One that has a name spelled the same, which only an admin sees. */
};

/* An error is wrong usage. */
gpupool_error *name_check(const char *name);

/* The working devices that --device selects, and whether --tenant, or else the caller, has the name
 * on each. It reports the servers that do not answer, and gives false if none is left. */
bool places_survey(struct cli *cli, const char *name, struct places *out);

/* The one place that has the name. */
gpupool_error *places_find(const struct places *places, const char *name, const struct place **out);

void places_free(struct places *places);

/* Says on stdout that `verb` was done to the name, with this many bytes or GPUPOOL_UNLIMITED. */
void report_name(struct cli *cli, const struct place *place, const char *name, const char *verb,
                 uint64_t size_bytes);
