/* Every flag of every command. A flag is a member of this enum, a row of the table in flags.c, and
 * a field of struct options. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

/* In the order of the help. */
enum flag {
    FLAG_RESERVE,
    FLAG_NAME,
    FLAG_MAPPABLE,
    FLAG_EVICTABLE,
    FLAG_UNUSED,
    FLAG_COUNT,
    FLAG_SAME_HOST,
    FLAG_COMPUTE_CAPABILITY,
    FLAG_BF16,
    FLAG_FP8,
    FLAG_TENANT,
    FLAG_WAIT,
    FLAG_FORCE,
    FLAG_REMOTE,
    FLAG_ON_LOST,
    FLAG_ON_OVERRUN,
    FLAG_GRACE,
    FLAG_DEVICE,
    FLAG_LEASE,
    FLAG_VERIFY,
    FLAG_SIZE,
    FLAG_VIEW,
    FLAG_HEAP,
    FLAG_HTML,
    FLAG_INTERVAL,
    FLAG_RESET_PEAKS,
    FLAG_HOST,
    FLAG_ROLE,
    FLAG_QUOTA,
    FLAG_NO_MAP,
    FLAG_OUTPUT,
    FLAG_SIMULATE,
    FLAG_KEEP,
    FLAG_SERVER,
    FLAG_TIMEOUT,
    FLAG_JSON,
    FLAG_HELP,
    FLAG_VERSION,
    FLAG_GENERATE,
    FLAG_KINDS
};

/* A set of flags is a uint64_t with a bit for each. */
#define TAKES(flag) (UINT64_C(1) << FLAG_##flag)
#define COMMON_FLAGS (TAKES(SERVER) | TAKES(TIMEOUT) | TAKES(JSON) | TAKES(HELP))
/* Those that options_fit_conditions reads. */
#define FIT_CONDITION_FLAGS \
    (TAKES(COUNT) | TAKES(SAME_HOST) | TAKES(COMPUTE_CAPABILITY) | TAKES(BF16) | TAKES(FP8) | \
     TAKES(NAME) | TAKES(TENANT) | TAKES(DEVICE))

_Static_assert(FLAG_KINDS <= 64, "a set of flags must fit a uint64_t");

static inline bool has_flag(uint64_t set, enum flag flag)
{
    return (set & (UINT64_C(1) << flag)) != 0;
}

struct flag_info {
    const char *name;
    const char *value_name; /* NULL if the flag takes no value. */
    /* Parses the value into the field that lies at `offset` in struct options. NULL if the flag
     * has no field. */
    gpupool_error *(*set)(void *field, char *value);
    size_t offset;
    const char *help;
};

extern const struct flag_info flags[FLAG_KINDS];

/* The values that a shell offers, as a|b|c, or NULL. */
extern const char *const flag_choices[FLAG_KINDS];
