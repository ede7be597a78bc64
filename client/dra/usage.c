#include "client/dra/usage.h"

#include "client/cli/support/or_exit.h"
#include "client/dra/chore.h"
#include "client/dra/counters.h"
#include "client/dra/mounts.h"
#include "common/cuda/nvml.h"
#include "common/limits.h"
#include "common/text.h"

/* A figure that has not changed is sent again only so that it does not lapse. */
#define REPEAT_AFTER (USAGE_REPORT_LIFETIME * 2 / 5)
#define RELOAD_AFTER MINUTE

struct usage {
    struct chore chore;
    struct node *node;
    uint64_t loaded_at; /* NVML, or 0. */
    struct mount_source claims_folder;
    struct devices devices;
    struct gpu_process processes[MAX_GPU_PROCESSES];
    struct mounted_claims mounted[MAX_GPU_PROCESSES];
};

/* To the first of the process's claims that has this device. */
static void charge(struct node *node, const char *uuid, const struct mounted_claims *mounted,
                   uint64_t bytes)
{
    for (size_t i = 0; i < mounted->count; i++) {
        struct claim *claim = node_find_claim(node, mounted->uids[i]);
        struct share *share = claim ? claim_share(claim, uuid) : NULL;
        if (share) {
            share->measured_bytes += bytes;
            return;
        }
    }
}

static bool is_due(const struct share *share)
{
    return share && share->lease &&
           (share->measured_bytes != share->reported_bytes || !share->reported_at ||
            monotonic_ns() - share->reported_at > REPEAT_AFTER);
}

/* Gives the UIDs of the claims that are due for a report. */
static json_t *charge_all(struct usage *usage, const char *uuid, size_t process_count)
{
    struct node *node = usage->node;
    json_t *due = json_array();
    pthread_mutex_lock(&node->lock);
    for (struct claim *claim = node->claims; claim; claim = claim->next) {
        struct share *share = claim_share(claim, uuid);
        if (share)
            share->measured_bytes = 0;
    }
    for (size_t i = 0; i < process_count; i++)
        charge(node, uuid, &usage->mounted[i], usage->processes[i].used_bytes);
    for (struct claim *claim = node->claims; claim; claim = claim->next)
        if (is_due(claim_share(claim, uuid)))
            json_array_append_new(due, json_string(claim->id.uid));
    pthread_mutex_unlock(&node->lock);
    return due;
}

static gpupool_error *report(struct node *node, const char *uid, const char *uuid)
{
    struct claim *claim = node_find_claim(node, uid);
    struct share *share = claim ? claim_share(claim, uuid) : NULL;
    if (!is_due(share))
        return NULL;
    gpupool_error *error = gpupool_lease_report_usage(share->lease, share->measured_bytes, NULL);
    if (error_is(error, STATUS_LEASE_LOST)) {
        node->needs_audit = true;
        error_free(error);
        return NULL;
    }
    TRY(error);
    share->reported_bytes = share->measured_bytes;
    share->reported_at = monotonic_ns();
    dra_counters.usage_reports_total++;
    return NULL;
}

static gpupool_error *measure_device(struct usage *usage, const char *uuid)
{
    struct node *node = usage->node;
    size_t count = 0;
    if (!nvml_processes(uuid, usage->processes, &count))
        return error_new(STATUS_UNSUPPORTED, "NVML does not show the processes on %s", uuid);
    bool sees_others = false;
    for (size_t i = 0; i < count; i++)
        if (mounts_find_claims(&usage->claims_folder, usage->processes[i].pid, &usage->mounted[i]))
            sees_others = true;
    /* The daemon at least is on the GPU. Reports of zero would be worse than its own estimate. */
    if (!sees_others)
        return error_new(STATUS_UNSUPPORTED, "it sees no process on %s; does it have hostPID?",
                         uuid);

    json_t *due = charge_all(usage, uuid, count);
    gpupool_error *error = NULL;
    for (size_t i = 0; !error && i < json_array_size(due); i++) {
        /* The lock is taken for each, so that the kubelet need not wait for them all. */
        pthread_mutex_lock(&node->lock);
        error = report(node, json_string_value(json_array_get(due, i)), uuid);
        pthread_mutex_unlock(&node->lock);
    }
    json_decref(due);
    return error;
}

/* NVIDIA's driver may come up after this one. */
static void load_nvml(struct usage *usage, const char *uuid)
{
    if (usage->loaded_at && (monotonic_ns() - usage->loaded_at < RELOAD_AFTER || nvml_knows(uuid)))
        return;
    if (usage->loaded_at)
        nvml_close();
    nvml_open();
    usage->loaded_at = monotonic_ns();
}

static gpupool_error *measure(void *state)
{
    struct usage *usage = state;
    struct node *node = usage->node;
    pthread_mutex_lock(&node->lock);
    usage->devices = node->devices;
    bool has_work = node->claims && dra_counters.daemon_up;
    pthread_mutex_unlock(&node->lock);
    if (!has_work)
        return NULL;
    if (!*usage->claims_folder.device)
        TRY(mount_source_of(node->options->claims_folder, &usage->claims_folder));
    gpupool_error *error = NULL;
    for (size_t i = 0; i < usage->devices.count; i++) {
        const gpupool_device_properties *device = &usage->devices.items[i].properties;
        if (!is_gpu(device->uuid) || *device->unavailable_reason)
            continue;
        load_nvml(usage, device->uuid);
        error = error_first(error, measure_device(usage, device->uuid));
    }
    return error;
}

gpupool_error *usage_start(struct node *node)
{
    uint64_t interval = node->options->interval;
    struct usage *usage = or_exit(calloc(1, sizeof *usage));
    usage->chore = (struct chore){.failure = "cannot report the pods' direct use of CUDA",
                                  .run = measure,
                                  .state = usage,
                                  .period = interval,
                                  .period_after_failure = interval};
    usage->node = node;
    return chore_start(&usage->chore);
}
