#include "server/service/metrics.h"

#define MICROSECOND (MILLISECOND / 1000)

static const uint64_t bucket_limits[LATENCY_BUCKETS] = {
    25 * MICROSECOND,  50 * MICROSECOND, 100 * MICROSECOND,
    250 * MICROSECOND, MILLISECOND,      2500 * MICROSECOND,
    10 * MILLISECOND,  25 * MILLISECOND, 100 * MILLISECOND,
    250 * MILLISECOND, SECOND,           10 * SECOND};

void metrics_observe(void *service, size_t method_index, enum status status, uint64_t elapsed)
{
    struct rpc_counters *counters = &((struct service *)service)->rpc_counters[method_index];
    size_t bucket = 0;
    while (bucket < LATENCY_BUCKETS && elapsed > bucket_limits[bucket])
        bucket++;
    counters->by_latency[bucket]++;
    counters->by_status[status]++;
    counters->nanoseconds += elapsed;
}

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

static void begin_sample(FILE *stream, const char *name, const struct device *device)
{
    (void)fprintf(stream, "gpupool_%s{device=\"%u\"", name, device->config.index);
    write_label(stream, "uuid", device_uuid(device));
}

struct metric {
    const char *name, *help;
    size_t offset;
    enum counter_kind kind;
    bool is_of_heap;
};

/* Prometheus wants seconds, and _total at the end of what only grows and nowhere else. */
static void name_metric(const struct metric *metric, char *out, size_t size)
{
    const char *name = metric->name;
    int length =
        (int)strlen(name) - (metric->kind == COUNTER_NANOSECONDS ? (int)strlen("nanoseconds") : 0);
    int skipped = strncmp(name, "total_", 6) == 0 ? 6 : 0;
    (void)snprintf(out, size, "%s%.*s%s%s", skipped && metric->is_of_heap ? "heap_total_" : "",
                   length - skipped, name + skipped,
                   metric->kind == COUNTER_NANOSECONDS ? "seconds" : "",
                   metric->kind >= COUNTER_TOTAL ? "_total" : "");
}

static void write_metric(struct service *service, const struct counters *all,
                         const struct metric *metric, FILE *stream)
{
    char name[64];
    name_metric(metric, name, sizeof name);
    write_heading(stream, name, metric->kind >= COUNTER_TOTAL ? "counter" : "gauge", metric->help);
    for (size_t i = 0; i < service->device_count; i++) {
        for (size_t heap = 0; heap < (metric->is_of_heap ? HEAP_COUNT : 1); heap++) {
            if (heap != HEAP_DEVICE && all[i].heaps[heap].total_bytes == 0)
                continue;
            const void *source = metric->is_of_heap ? (const void *)&all[i].heaps[heap] : &all[i];
            uint64_t value = ((const uint64_t *)source)[metric->offset / sizeof value];
            begin_sample(stream, name, service->devices[i]);
            if (metric->is_of_heap)
                write_label(stream, "heap", heap_name(heap));
            if (metric->kind == COUNTER_NANOSECONDS)
                (void)fprintf(stream, "} %" PRIu64 ".%09" PRIu64 "\n", value / SECOND,
                              value % SECOND);
            else
                (void)fprintf(stream, "} %" PRIu64 "\n", value);
        }
    }
}

static void write_devices(struct service *service, FILE *stream)
{
#define OF_DEVICE(name, kind, help) \
    {#name, help, offsetof(struct counters, name), COUNTER_##kind, false},
#define OF_HEAP(name, kind, help) \
    {#name, help, offsetof(struct heap_counters, name), COUNTER_##kind, true},
    static const struct metric metrics[] = {DRIVER_COUNTERS(OF_DEVICE) HEAP_COUNTERS(OF_HEAP)
                                                ACTIVITY_COUNTERS(OF_DEVICE)};
    struct counters all[MAX_DEVICES];
    bool is_up[MAX_DEVICES];
    for (size_t i = 0; i < service->device_count; i++) {
        struct books *books = device_lock(service->devices[i]);
        books_read_counters(books, &all[i]);
        is_up[i] = !books->failure[0];
        device_unlock(service->devices[i]);
    }

    write_heading(stream, "device_up", "gauge",
                  "1 for a working device, and 0 for an unavailable one");
    for (size_t i = 0; i < service->device_count; i++) {
        begin_sample(stream, "device_up", service->devices[i]);
        write_label(stream, "name", service->devices[i]->backend->properties.name);
        (void)fprintf(stream, "} %d\n", is_up[i]);
    }
    for (size_t i = 0; i < COUNT_OF(metrics); i++)
        write_metric(service, all, &metrics[i], stream);
}

struct tenant_metric {
    const char *name, *type, *help;
};

enum { TENANT_USED, TENANT_QUOTA, TENANT_LEASES, TENANT_REFUSALS, TENANT_METRIC_COUNT };

static void write_tenant(FILE *stream, const char *name, size_t metric, struct device *device,
                         const struct tenant *tenant)
{
    const struct share *share = share_find(device_lock(device), tenant);
    uint64_t values[TENANT_METRIC_COUNT] = {[TENANT_QUOTA] = tenant->quota_bytes};
    if (share) {
        values[TENANT_USED] = share->used_bytes;
        values[TENANT_LEASES] = share->live_leases;
        values[TENANT_REFUSALS] = share->num_quota_refusals;
    }
    device_unlock(device);
    if (values[metric] == NO_QUOTA ||
        !(tenant->is_configured || values[TENANT_USED] || values[TENANT_LEASES]))
        return;
    begin_sample(stream, name, device);
    write_label(stream, "tenant", tenant->name);
    (void)fprintf(stream, "} %" PRIu64 "\n", values[metric]);
}

static void write_tenants(struct service *service, FILE *stream)
{
    static const struct tenant_metric metrics[] = {
        [TENANT_USED] = {"tenant_used_bytes", "gauge", "What counts against a tenant's quota"},
        [TENANT_QUOTA] = {"tenant_quota_bytes", "gauge", "The quota of a tenant that has one"},
        [TENANT_LEASES] = {"tenant_live_leases", "gauge", "A tenant's leases now"},
        [TENANT_REFUSALS] = {"tenant_num_quota_refusals_total", "counter",
                             "A tenant's requests refused at its quota or a lease's limit"},
    };
    for (size_t i = 0; i < TENANT_METRIC_COUNT; i++) {
        write_heading(stream, metrics[i].name, metrics[i].type, metrics[i].help);
        for (size_t index = 0; index < service->device_count; index++)
            for (struct tenant *tenant = access_tenants(service->access); tenant;
                 tenant = tenant->next)
                write_tenant(stream, metrics[i].name, i, service->devices[index], tenant);
    }
}

static void write_histogram(const struct rpc_counters *counters, const char *method, FILE *stream)
{
    uint64_t count = 0;
    for (size_t i = 0; i <= LATENCY_BUCKETS; i++) {
        char limit[16] = "+Inf";
        if (i < LATENCY_BUCKETS)
            (void)snprintf(limit, sizeof limit, "%g", (double)bucket_limits[i] / SECOND);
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

/* The project's own RPCs, by their short names. NULL for the others. */
static const char *label_of(const struct rpc_method *method)
{
    return strncmp(method->path, "/gpupool.", 9) == 0 ? strrchr(method->path, '/') + 1 : NULL;
}

static void write_rpcs(struct service *service, FILE *stream)
{
    struct rpc_server_config config = service_rpc_config(service);
    write_heading(stream, "rpc_duration_seconds", "histogram",
                  "From a call's arrival to its answer");
    for (size_t i = 0; i < config.method_count; i++)
        if (label_of(&config.methods[i]) && config.methods[i].kind != RPC_WATCH)
            write_histogram(&service->rpc_counters[i], label_of(&config.methods[i]), stream);

    write_heading(stream, "rpc_errors_total", "counter", "Calls that failed, by their reason");
    for (size_t i = 0; i < config.method_count; i++) {
        for (enum status status = STATUS_OK + 1;
             label_of(&config.methods[i]) && status < STATUS_COUNT; status++) {
            uint64_t count = service->rpc_counters[i].by_status[status];
            if (count)
                (void)fprintf(stream,
                              "gpupool_rpc_errors_total{method=\"%s\",reason=\"%s\"} %" PRIu64 "\n",
                              label_of(&config.methods[i]), status_name(status), count);
        }
    }
}

void metrics_write(struct service *service, FILE *stream)
{
    write_heading(stream, "build_info", "gauge", "The daemon's version");
    (void)fputs("gpupool_build_info{version=\"" PROJECT_VERSION "\"} 1\n", stream);
    write_devices(service, stream);
    write_tenants(service, stream);
    write_rpcs(service, stream);
}
