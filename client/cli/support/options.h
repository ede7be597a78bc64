/* What the command line asks for. flags.c says which flag sets which field. */
#pragma once

#include <gpupool/gpupool.h>
#include <stdint.h>

#include "client/cli/support/words.h"
#include "common/error.h"
#include "common/manual/manual.h"

enum view { VIEW_ALL, VIEW_CLIKA, VIEW_EXTENDED, VIEW_CAL };

struct capability {
    int32_t major, minor;
};

/* A flag that was not given leaves its field as options_default sets it, which for most is zero.
 * Durations are in nanoseconds. The strings point into argv, except `servers`. */
struct options {
    struct words operands;

    /* For all commands, or many. */
    char *servers; /* Comma-separated, from malloc. */
    uint64_t timeout;
    bool json;
    const char *device, *name, *tenant;
    uint64_t size_bytes, lease_id;

    /* The conditions of fit and run. */
    uint64_t count;
    struct capability capability;
    bool same_host, needs_bf16, needs_fp8;

    /* run and drain */
    uint64_t wait, grace;
    bool force, remote, stops_on_loss, stops_on_overrun;

    /* put and rm */
    bool mappable, evictable, unused;

    /* stats, top, map, trim and replay */
    enum view view;
    uint64_t interval;
    gpupool_heap heap;
    const char *html_path;
    bool reset_peaks, verify;

    /* init and token */
    struct words hosts;
    const char *role, *output_path;
    uint64_t quota_bytes;
    bool may_not_map;

    /* demo, completion and --generate */
    bool keep;
    enum manual_format generated;
    const char *simulate;
};

struct options options_default(void);
void options_free(struct options *options);

/* A copy, from malloc, of the list in --server or else in GPUPOOL_SERVERS. It may be empty. */
NEVER_NULL char *options_copy_servers(const struct options *options);

/* The conditions that a device must meet, as the library takes them. */
gpupool_fit_options options_fit_conditions(const struct options *options);

gpupool_error *parse_lease_id(const char *text, uint64_t *out);
