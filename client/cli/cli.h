/* What the commands of gpupool share. */
#pragma once

#include <gpupool/gpupool.h>
#include <jansson.h>

#include "client/cli/table.h"
#include "common/counters.h"
#include "common/units.h"

enum exit_status { EXIT_OK, EXIT_FAILED, EXIT_USAGE, EXIT_UNREACHED };

enum view { VIEW_ALL, VIEW_CLIKA, VIEW_EXTENDED, VIEW_CAL };

/* The operands end with NULL, as exec wants. */
struct words {
    char **items;
    size_t count;
};

void words_add(struct words *words, char *word);

struct cli {
    /* From the command line. Zero stands for a flag that was not given. */
    struct words operands, hosts;
    bool json, verify, reset_peaks, may_not_map, mappable, remote, outlives_lease;
    bool same_host, needs_bf16, needs_fp8;
    const char *device, *html_path, *output_path, *role, *name, *tenant;
    enum view view;
    gpupool_heap heap;
    uint64_t timeout, interval, wait, grace;
    uint64_t size_bytes, count;
    struct capability {
        int32_t major, minor;
    } capability;
    uint64_t lease_id;
    uint64_t quota_bytes; /* GPUPOOL_UNLIMITED if it was not given. */
    char *servers;        /* Comma-separated. */

    gpupool_client *client;
    bool has_many_servers;

    /* The result so far. */
    FILE *stream; /* For JSON. */
    const char *list_name;
    struct table table;
    size_t item_count;
    json_t *errors;
    bool has_failed, has_answer, has_silence, has_ended;
    int status; /* Once it has ended. */
};

/* ---- output.c ---- */

/* Starts the list that the command prints, as a table or under this key of the JSON object. */
void output_begin(struct cli *cli, const char *list_name);

/* A table with these headings, after SERVER if there are several. NULL ends them. */
void output_headings(struct cli *cli, const char *const *headings);
void output_begin_row(struct cli *cli, const char *server);

/* Takes the item, which starts as output_item gives it. */
json_t *output_item(const char *server);
void output_json(struct cli *cli, json_t *item);

/* `server` may be NULL. */
void output_error(struct cli *cli, const char *server, const gpupool_error *error);
/* Takes the error, which may be NULL, of a step that belongs to no one server. */
void output_failure(struct cli *cli, gpupool_error *error);
void output_warning(const char *subject, const char *text);

/* Prints what is left, and gives the exit status. A second call only gives cli->status. */
int output_end(struct cli *cli);

json_t *text_json(const char *text);
void set_text(json_t *object, const char *key, const char *text);
void set_number(json_t *object, const char *key, uint64_t number);
void set_flag(json_t *object, const char *key, bool flag);
void set_seconds(json_t *object, const char *key, uint64_t milliseconds);
/* GPUPOOL_UNLIMITED is null. */
void set_limit(json_t *object, const char *key, uint64_t number);

json_t *labels_json(const gpupool_label *labels, size_t count);

/* "key=value,...", from malloc. */
NEVER_NULL char *labels_text(const gpupool_label *labels, size_t count);

void labels_cell(struct table *table, const gpupool_label *labels, size_t count);

json_t *mappings_json(const gpupool_mapping_info *const *mappings, size_t count);

static inline const char *name_of_heap(gpupool_heap heap)
{
    return heap_name(heap - 1);
}

/* ---- walk.c ---- */

typedef gpupool_error *visit_device(struct cli *cli, const gpupool_server_info *server,
                                    const gpupool_device_info *device);

bool is_selected(const struct cli *cli, const gpupool_device_properties *properties);

/* False for a server without tenants, where every caller is the same one. */
bool has_tenants(const gpupool_device_info *device);

/* Visits each device that --device selects, and reports the servers that do not answer. */
void for_each_device(struct cli *cli, const char *const *headings, visit_device *visit);

/* ---- devices.c ---- */

/* All that `gpupool devices --json` says of one. */
json_t *device_json(const gpupool_server_info *server, const gpupool_device_info *device);

/* ---- fit.c ---- */

/* The conditions on the command line. */
gpupool_fit_options fit_options_of(const struct cli *cli);

/* ---- the commands ---- */

void run_devices(struct cli *cli);
void run_stats(struct cli *cli);
void run_health(struct cli *cli);
void run_leases(struct cli *cli);
void run_allocations(struct cli *cli);
void run_replay(struct cli *cli);
void run_bench(struct cli *cli);
void run_events(struct cli *cli);
void run_trim(struct cli *cli);
void run_top(struct cli *cli);
void run_map(struct cli *cli);
void run_fit(struct cli *cli);
void run_reserved(struct cli *cli);
void run_put(struct cli *cli);
void run_get(struct cli *cli);
void run_names(struct cli *cli);
void run_rm(struct cli *cli);
void run_revoke(struct cli *cli);
void run_init(struct cli *cli);
void run_token(struct cli *cli);

/* These look at the operands before anything is done. An error is wrong usage. */
gpupool_error *check_fit(struct cli *cli);
gpupool_error *check_run(struct cli *cli);
gpupool_error *check_put(struct cli *cli);
gpupool_error *check_get(struct cli *cli);
gpupool_error *check_rm(struct cli *cli);
gpupool_error *check_revoke(struct cli *cli);
gpupool_error *check_init(struct cli *cli);
gpupool_error *check_token(struct cli *cli);
