#include "server/daemon/inheritance.h"

#include <signal.h>
#include <string.h>

#include "common/service/log.h"
#include "common/text.h"
#include "server/daemon/keepable.h"
#include "server/daemon/ulimits.h"
#include "server/node/lifecycle.h"

/* For the journals, the device nodes, and some mappings. */
enum { SPARE_VAULT_DESCRIPTORS = 64 };

gpupool_error *inheritance_refuse(struct daemon *daemon, gpupool_error *error)
{
    deposits_suspend_keep(daemon->node.deposits);
    gpupool_error *advised =
        error_new(error->status,
                  "cannot restore what the vault holds: %s. The vault is untouched, and keeps it "
                  "without a time limit; go back to the gpupoold and the settings that left it, or "
                  "start with --discard-state to free it",
                  error->message);
    error_free(error);
    return advised;
}

/* ---- Reading ---- */

static gpupool_error *check_fits_with_earlier(const struct inheritance *inheritance,
                                              const struct saved *saved)
{
    if (saved->device->id_slot >= ID_SLOTS || saved->device->instance_id == 0)
        return saved_damage("its device has an impossible id");
    for (size_t i = 0; i < inheritance->count; i++) {
        const struct stored_device *earlier = inheritance->bequests[i].saved->device;
        if (earlier->instance_id != saved->device->instance_id ||
            earlier->id_slot == saved->device->id_slot)
            return saved_damage("it does not belong with the others");
    }
    return NULL;
}

static gpupool_error *read_journal(struct inheritance *inheritance, struct daemon *daemon,
                                   uint64_t key)
{
    struct saved *saved = NULL;
    gpupool_error *error = saved_open(deposits_find(daemon->node.deposits, key), &saved);
    if (error_is(error, STATUS_NOT_FOUND)) {
        log_error("a device's leases and names are lost: %s", error->message);
        error_free(error);
        return NULL;
    }
    if (!error)
        error = check_fits_with_earlier(inheritance, saved);
    if (error) {
        saved_close(saved);
        return inheritance_refuse(daemon, error);
    }
    inheritance->bequests[inheritance->count++] = (struct bequest){
        .saved = saved,
        .past = {.saved = saved, .journal_key = key, .tenants = node_tenant_hooks(&daemon->node)}};
    return NULL;
}

/* Signals are blocked until the daemon serves, and this wait may be long. */
static gpupool_error *on_vault_silence(uint64_t silence)
{
    sigset_t pending;
    if (silence == SILENCE_STEP)
        log_warning(
            "waiting for the vault; it is stopped, or the last daemon's process has yet to exit");
    sigpending(&pending);
    if (sigismember(&pending, SIGTERM) || sigismember(&pending, SIGINT))
        return error_new(STATUS_CANCELLED, "stopping on a signal, and leaving the vault as it is");
    return NULL;
}

gpupool_error *inheritance_open(struct inheritance *inheritance, struct daemon *daemon)
{
    if (!daemon->options.vault.text[0])
        return NULL;
    TRY(deposits_open(daemon->options.vault.path, on_vault_silence, &daemon->node.deposits));
    struct deposits *deposits = daemon->node.deposits;
    daemon->found_descriptors = deposits_status(deposits).count;
    size_t held_count = daemon->found_descriptors + deposits_missed_count(deposits);
    if (daemon->options.discards_state) {
        log_warning("discarding the %zu descriptors that the vault holds, as asked", held_count);
        deposits_discard_found(deposits);
    } else if (held_count > daemon->found_descriptors) {
        return inheritance_refuse(
            daemon, error_new(STATUS_INVALID_ARGUMENT,
                              "it has %zu descriptors, and the daemon's ulimit -n is only %zu",
                              held_count, ulimits_descriptors()));
    }
    for (uint64_t key = deposits_journal_after(deposits, 0); key;
         key = deposits_journal_after(deposits, key))
        TRY(read_journal(inheritance, daemon, key));
    return NULL;
}

/* ---- Sharing out ---- */

/* The host device's UUID comes from the daemon's name and address, which may both have changed. */
static bool is_heir(const struct saved *saved, const struct backend *backend)
{
    if (backend->properties.unavailable_reason[0] ||
        saved->device->is_host != backend->is_host_memory)
        return false;
    return backend->is_host_memory || strcmp(saved->uuid, backend->properties.uuid) == 0;
}

static struct bequest *bequest_of(struct inheritance *inheritance, size_t index)
{
    for (size_t i = 0; i < inheritance->count; i++)
        if (inheritance->bequests[i].has_heir && inheritance->bequests[i].heir == index)
            return &inheritance->bequests[i];
    return NULL;
}

struct device_past *inheritance_past_of(struct inheritance *inheritance, size_t index)
{
    struct bequest *bequest = bequest_of(inheritance, index);
    return bequest ? &bequest->past : NULL;
}

static void find_bequest(struct inheritance *inheritance, const struct backend *backend,
                         size_t index)
{
    for (size_t i = 0; i < inheritance->count; i++) {
        struct bequest *bequest = &inheritance->bequests[i];
        if (!bequest->has_heir && is_heir(bequest->saved, backend)) {
            bequest->has_heir = true;
            bequest->heir = index;
            return;
        }
    }
}

/* A device that the vault cannot keep serves without it, unless that would lose what it had, or the
 * operator has ruled it out. */
static gpupool_error *decide_keeping(struct inheritance *inheritance, struct daemon *daemon,
                                     struct backend *backend, struct device_config *config)
{
    struct node *node = &daemon->node;
    struct bequest *bequest = bequest_of(inheritance, config->index);
    gpupool_error *error = error_wrap(keepable_prepare(daemon, backend, config),
                                      "no vault can keep device %u", config->index);
    if (!error) {
        config->deposits = node->deposits;
        return NULL;
    }
    if (bequest && !error_is(error, STATUS_DEVICE_FAILED))
        return inheritance_refuse(daemon, error_with_status(error, STATUS_INVALID_ARGUMENT));
    if (daemon->options.requires_keeping && !error_is(error, STATUS_DEVICE_FAILED))
        return error_wrap(error_with_status(error, STATUS_INVALID_ARGUMENT), "--require-keeping");
    if (bequest)
        bequest->has_heir = false;
    log_warning("%s; a restart will end its leases", error->message);
    if (!node->unkept_reason[0])
        text_copy(node->unkept_reason, sizeof node->unkept_reason, error->message);
    error_free(error);
    return NULL;
}

/* Old ids go on naming their device. */
static void assign_id_slots(struct inheritance *inheritance, struct device_config *configs,
                            size_t count)
{
    bool is_taken[ID_SLOTS] = {false};
    for (size_t i = 0; i < count; i++) {
        const struct bequest *bequest = bequest_of(inheritance, i);
        if (bequest) {
            configs[i].id_slot = (uint32_t)bequest->saved->device->id_slot;
            is_taken[configs[i].id_slot] = true;
        }
    }
    uint32_t slot = 0;
    for (size_t i = 0; i < count; i++) {
        if (bequest_of(inheritance, i))
            continue;
        while (is_taken[slot])
            slot++;
        configs[i].id_slot = slot++;
    }
}

static void take_over_identity(struct inheritance *inheritance, struct node *node,
                               struct backend **backends)
{
    for (size_t i = 0; i < inheritance->count; i++) {
        const struct bequest *bequest = &inheritance->bequests[i];
        if (!bequest->has_heir)
            continue;
        struct properties *properties = &backends[bequest->heir]->properties;
        text_copy(properties->uuid, sizeof properties->uuid, bequest->saved->uuid);
        node->instance_id = bequest->saved->device->instance_id;
    }
}

gpupool_error *inheritance_share_out(struct inheritance *inheritance, struct daemon *daemon,
                                     struct backend **backends, struct device_config *configs,
                                     size_t count)
{
    if (!daemon->node.deposits)
        return NULL;
    for (size_t i = 0; i < count; i++)
        if (!backends[i]->properties.unavailable_reason[0])
            keepable_count(daemon, backends[i], &configs[i]);
    for (size_t i = 0; i < count; i++) {
        if (backends[i]->properties.unavailable_reason[0])
            continue;
        find_bequest(inheritance, backends[i], i);
        TRY(decide_keeping(inheritance, daemon, backends[i], &configs[i]));
    }
    bool has_plenty = keepable_set_descriptors_aside(daemon);
    assign_id_slots(inheritance, configs, count);
    take_over_identity(inheritance, &daemon->node, backends);
    for (size_t i = 0; i < count; i++) {
        configs[i].instance_id = daemon->node.instance_id;
        configs[i].saves_small_extents = configs[i].deposits && !has_plenty;
    }
    return NULL;
}

/* ---- Accepting ---- */

static void report(const struct bequest *bequest, const struct node *node)
{
    const struct saved *saved = bequest->saved;
    size_t lease_count = saved->lists[RECORD_LEASE].count,
           name_count = saved->lists[RECORD_NAME].count;
    const struct ledger *ledger = bequest->has_heir ? &node->devices[bequest->heir]->ledger : NULL;
    if (!ledger || ledger->failure[0]) {
        log_error("%s has failed or is missing, so its %zu leases and %zu names are lost",
                  saved->uuid, lease_count, name_count);
        return;
    }
    struct losses losses = bequest->past.losses;
    log_info("device %zu: restored %zu leases and %zu names from the vault", bequest->heir,
             lease_count - losses.lease_count, name_count - losses.name_count);
    if (losses.lease_count || losses.name_count)
        log_error("device %zu: %" PRIu64 " leases and %" PRIu64
                  " names are lost, since some of their memory could not be kept",
                  bequest->heir, losses.lease_count, losses.name_count);
}

gpupool_error *inheritance_accept(struct inheritance *inheritance, struct daemon *daemon)
{
    struct deposits *deposits = daemon->node.deposits;
    if (!deposits)
        return NULL;
    for (size_t i = 0; i < inheritance->count; i++)
        report(&inheritance->bequests[i], &daemon->node);
    TRY(keepable_pin_gpus(deposits));
    return deposits_start(deposits, daemon->extent_descriptors + SPARE_VAULT_DESCRIPTORS);
}

void inheritance_close(struct inheritance *inheritance)
{
    while (inheritance->count)
        saved_close(inheritance->bequests[--inheritance->count].saved);
}
