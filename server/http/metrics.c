#include "server/http/metrics.h"

#include <string.h>

#include "server/node/stats.h"
#include "server/node/vault_status.h"

static void write_heading(FILE *stream, const char *name, const char *type, const char *help)
{
    (void)fprintf(stream, "# HELP gpupool_%s %s.\n# TYPE gpupool_%s %s\n", name, help, name, type);
}

static void write_label(FILE *stream, const char *name, const char *value)
{
    (void)fprintf(stream, ",%s=\"", name);
    for (; *value; value++) {
        if (strchr("\\\"\n", *value))
            (void)fputc('\\', stream);
        (void)fputc(*value == '\n' ? 'n' : *value, stream);
    }
    (void)fputc('"', stream);
}

static void begin_sample(FILE *stream, const char *name, const struct node *node, size_t device)
{
    (void)fprintf(stream, "gpupool_%s{device=\"%zu\"", name, device);
    write_label(stream, "uuid", node_device_properties(node, device)->uuid);
}

/* ---- Devices ---- */

struct metric {
    const char *name, *help;
    size_t offset;
    enum counter_kind kind;
    bool is_of_heap;
};

static bool only_grows(const struct metric *metric)
{
    return metric->kind >= COUNTER_TOTAL;
}

/* Prometheus wants seconds, and "total" at the end of what only grows and not at the start. */
static void name_metric(const struct metric *metric, char *out, size_t size)
{
    const char *prefix = "", *stem = metric->name, *unit = "";
    if (strncmp(stem, "total_", strlen("total_")) == 0) {
        if (metric->is_of_heap)
            prefix = "heap_";
        else
            stem += strlen("total_");
    }
    size_t length = strlen(stem);
    if (metric->kind == COUNTER_NANOSECONDS) {
        length -= strlen("nanoseconds");
        unit = "seconds";
    }
    (void)snprintf(out, size, "%s%.*s%s%s", prefix, (int)length, stem, unit,
                   only_grows(metric) ? "_total" : "");
}

/* The counters are a device's or a heap's, as the metric is. */
static void end_sample(FILE *stream, const struct metric *metric, const void *counters)
{
    uint64_t value = ((const uint64_t *)counters)[metric->offset / sizeof value];
    if (metric->kind == COUNTER_NANOSECONDS)
        (void)fprintf(stream, "} %" PRIu64 ".%09" PRIu64 "\n", value / SECOND, value % SECOND);
    else
        (void)fprintf(stream, "} %" PRIu64 "\n", value);
}

static void write_metric(struct node *node, const struct counters *all, const struct metric *metric,
                         FILE *stream)
{
    char name[64];
    name_metric(metric, name, sizeof name);
    write_heading(stream, name, only_grows(metric) ? "counter" : "gauge", metric->help);
    for (size_t i = 0; i < node->device_count; i++) {
        if (!metric->is_of_heap) {
            begin_sample(stream, name, node, i);
            end_sample(stream, metric, &all[i]);
            continue;
        }
        for (size_t heap = 0; heap < HEAP_COUNT; heap++) {
            if (heap != HEAP_DEVICE && all[i].heaps[heap].total_bytes == 0)
                continue;
            begin_sample(stream, name, node, i);
            write_label(stream, "heap", heap_name(heap));
            end_sample(stream, metric, &all[i].heaps[heap]);
        }
    }
}

static void write_devices(struct node *node, FILE *stream)
{
#define OF_DEVICE(name, kind, help) \
    {#name, help, offsetof(struct counters, name), COUNTER_##kind, false},
#define OF_HEAP(name, kind, help) \
    {#name, help, offsetof(struct heap_counters, name), COUNTER_##kind, true},
    static const struct metric metrics[] = {DRIVER_COUNTERS(OF_DEVICE) HEAP_COUNTERS(OF_HEAP)
                                                ACTIVITY_COUNTERS(OF_DEVICE)};
    struct counters all[MAX_DEVICES];
    bool is_up[MAX_DEVICES];
    for (size_t i = 0; i < node->device_count; i++)
        is_up[i] = node_read_counters(node, i, &all[i]);

    write_heading(stream, "device_up", "gauge",
                  "1 for a working device, and 0 for an unavailable one");
    for (size_t i = 0; i < node->device_count; i++) {
        begin_sample(stream, "device_up", node, i);
        write_label(stream, "name", node_device_properties(node, i)->name);
        (void)fprintf(stream, "} %d\n", is_up[i]);
    }
    for (size_t i = 0; i < COUNT_OF(metrics); i++)
        write_metric(node, all, &metrics[i], stream);
}

/* ---- Tenants ---- */

struct tenant_metric {
    const char *name, *type, *help;
    size_t offset; /* In a tenant_stats. */
};

static void write_tenant(struct node *node, size_t device, const struct tenant *tenant,
                         const struct tenant_metric *metric, FILE *stream)
{
    struct tenant_stats stats;
    uint64_t value;
    if (!node_read_tenant(node, device, tenant, &stats))
        return;
    memcpy(&value, (const char *)&stats + metric->offset, sizeof value);
    if (value == NO_QUOTA)
        return;
    begin_sample(stream, metric->name, node, device);
    write_label(stream, "tenant", stats.name);
    (void)fprintf(stream, "} %" PRIu64 "\n", value);
}

static void write_tenants(struct node *node, FILE *stream)
{
#define OF_TENANT(field) offsetof(struct tenant_stats, field)
    static const struct tenant_metric metrics[] = {
        {"tenant_used_bytes", "gauge", "What counts against a tenant's quota",
         OF_TENANT(used_bytes)},
        {"tenant_evictable_bytes", "gauge", "Of that, what would give way",
         OF_TENANT(evictable_bytes)},
        {"tenant_cache_bytes", "gauge", "A tenant's values in the cache", OF_TENANT(cache_bytes)},
        {"tenant_quota_bytes", "gauge", "The quota of a tenant that has one",
         OF_TENANT(quota_bytes)},
        {"tenant_live_leases", "gauge", "A tenant's leases now", OF_TENANT(live_leases)},
        {"tenant_num_quota_refusals_total", "counter",
         "A tenant's requests refused at its quota or a lease's limit",
         OF_TENANT(num_quota_refusals)},
    };
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        write_heading(stream, metrics[i].name, metrics[i].type, metrics[i].help);
        for (size_t device = 0; device < node->device_count; device++)
            for (const struct tenant *tenant = access_tenants(node->access); tenant;
                 tenant = tenant->next)
                write_tenant(node, device, tenant, &metrics[i], stream);
    }
}

/* ---- Calls, sessions and connections ---- */

static void write_histogram(const struct call_counters *counters, const char *method, FILE *stream)
{
    uint64_t count = 0;
    for (size_t i = 0; i <= LATENCY_BUCKETS; i++) {
        char limit[16] = "+Inf";
        if (i < LATENCY_BUCKETS)
            (void)snprintf(limit, sizeof limit, "%g", (double)latency_limits[i] / SECOND);
        count += counters->by_latency[i];
        (void)fprintf(stream,
                      "gpupool_rpc_duration_seconds_bucket{method=\"%s\",le=\"%s\"} %" PRIu64 "\n",
                      method, limit, count);
    }
    (void)fprintf(stream, "gpupool_rpc_duration_seconds_sum{method=\"%s\"} %.9f\n", method,
                  (double)counters->nanoseconds / SECOND);
    (void)fprintf(stream, "gpupool_rpc_duration_seconds_count{method=\"%s\"} %" PRIu64 "\n", method,
                  count);
}

static bool is_only_the_librarys(enum status status)
{
    switch (status) {
    case STATUS_UNKNOWN:
    case STATUS_UNAVAILABLE:
    case STATUS_DEADLINE_EXCEEDED:
    case STATUS_PROTOCOL_ERROR:
    case STATUS_FORKED:
    case STATUS_INVALID_POINTER:
    case STATUS_BUFFER_TOO_SMALL:
    case STATUS_TLS_FAILED:
        return true;
    default:
        return false;
    }
}

/* Zeros are written too: rate() sees no rise in a series that begins with its first errors. */
static void write_errors(const struct call_counters *counters, const char *method, FILE *stream)
{
    for (enum status status = STATUS_OK + 1; status < STATUS_COUNT; status++) {
        uint64_t count = counters->by_status[status];
        if (count || !is_only_the_librarys(status))
            (void)fprintf(stream,
                          "gpupool_rpc_errors_total{method=\"%s\",reason=\"%s\"} %" PRIu64 "\n",
                          method, status_name(status), count);
    }
}

static void write_rpcs(struct node *node, FILE *stream)
{
    write_heading(stream, "rpc_duration_seconds", "histogram",
                  "From a call's arrival to its answer");
    for (size_t i = 0; i < OWN_OPERATION_COUNT; i++)
        if (operations[i].shape != SHAPE_WATCH)
            write_histogram(&node->call_counters[i], operations[i].name, stream);

    write_heading(stream, "rpc_errors_total", "counter", "Calls that failed, by their reason");
    for (size_t i = 0; i < OWN_OPERATION_COUNT; i++)
        write_errors(&node->call_counters[i], operations[i].name, stream);
}

static void write_value(FILE *stream, const char *name, const char *type, const char *help,
                        uint64_t value)
{
    write_heading(stream, name, type, help);
    (void)fprintf(stream, "gpupool_%s %" PRIu64 "\n", name, value);
}

static void write_sessions(struct node *node, FILE *stream)
{
    struct session_counters counters = session_table_read_counters(&node->sessions);
    write_value(stream, "sessions", "gauge", "Clients' sessions that the daemon remembers",
                counters.sessions);
    write_value(stream, "fenced_calls_total", "counter",
                "Calls that their session kept out, or that a fence cancelled",
                counters.fenced_calls);
    write_value(stream, "evicted_sessions_total", "counter",
                "Sessions forgotten at a tenant's limit", counters.evicted_sessions);
}

static void write_by_protocol(FILE *stream, const char *name, const char *type, const char *help,
                              uint64_t of_grpc, uint64_t of_http)
{
    write_heading(stream, name, type, help);
    (void)fprintf(stream, "gpupool_%s{protocol=\"grpc\"} %" PRIu64 "\n", name, of_grpc);
    (void)fprintf(stream, "gpupool_%s{protocol=\"http\"} %" PRIu64 "\n", name, of_http);
}

static void write_connections(const struct rpc_connections *grpc,
                              const struct rpc_connections *http, FILE *stream)
{
    uint64_t open_direct = grpc->open_direct;
    write_by_protocol(stream, "connections", "gauge", "Connections that are open",
                      subtract_floor(grpc->open, open_direct), http->open);
    (void)fprintf(stream, "gpupool_connections{protocol=\"direct\"} %" PRIu64 "\n", open_direct);
    write_by_protocol(stream, "connections_refused_total", "counter",
                      "Connections refused for their handshake, their silence or a tenant's share",
                      grpc->refused, http->refused);
    write_by_protocol(stream, "connections_shed_total", "counter",
                      "Connections closed to make room for others", grpc->shed, http->shed);
    write_value(stream, "direct_rings", "gauge", "Direct connections that have shared memory",
                grpc->rings);
    write_value(stream, "direct_calls_total", "counter", "Calls that came by the direct protocol",
                grpc->direct_calls);
    write_value(stream, "direct_bad_frames_total", "counter",
                "Direct connections closed for breaking the protocol", grpc->bad_frames);
}

/* ---- The vault ---- */

static void write_journals(const struct node *node, FILE *stream)
{
    static const struct metric metrics[] = {
        {"journal_bytes", "The memory that the device's journal takes",
         offsetof(struct journal_stats, bytes), COUNTER_BYTES, false},
        {"journal_live_bytes", "What the journal's records say",
         offsetof(struct journal_stats, live_bytes), COUNTER_BYTES, false},
        {"restores_total", "Restarts of the daemon that the device's state has outlasted",
         offsetof(struct journal_stats, restore_count), COUNTER_TOTAL, false},
    };
    struct journal_stats all[MAX_DEVICES];
    for (size_t i = 0; i < node->device_count; i++)
        all[i] = node_journal_stats(node, i);
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        write_heading(stream, metric->name, only_grows(metric) ? "counter" : "gauge", metric->help);
        for (size_t i = 0; i < node->device_count; i++) {
            begin_sample(stream, metric->name, node, i);
            end_sample(stream, metric, &all[i]);
        }
    }
}

static void write_vault(const struct node *node, FILE *stream)
{
    struct vault_status status = node_vault_status(node);
    write_value(stream, "vault_configured", "gauge", "1 if the daemon was started with a vault",
                status.is_configured);
    write_value(stream, "vault_holds_all", "gauge", "1 while a restart would lose nothing",
                vault_holds_all(&status));
    write_value(stream, "vault_descriptors", "gauge", "Descriptors that the vault is to keep",
                status.descriptor_count);
    write_value(stream, "vault_fills_total", "counter",
                "Vaults that the daemon has filled since it began to serve", status.fill_count);
    write_journals(node, stream);
}

void metrics_write(struct node *node, const struct rpc_connections *grpc,
                   const struct rpc_connections *http, FILE *stream)
{
    write_heading(stream, "build_info", "gauge", "The daemon's version");
    (void)fputs("gpupool_build_info{version=\"" PROJECT_VERSION "\"} 1\n", stream);
    write_devices(node, stream);
    write_tenants(node, stream);
    write_rpcs(node, stream);
    write_sessions(node, stream);
    write_vault(node, stream);
    write_connections(grpc, http, stream);
}
