#include "tests/fuzz/rig.h"

#include <dirent.h>
#include <openssl/sha.h>
#include <semaphore.h>
#include <stdlib.h>

#include "common/random.h"
#include "server/base/clock.h"

struct rig rig;

uint64_t lease_clock_now(void)
{
    return rig.now;
}

uint64_t random_u64(void)
{
    return ++rig.id_count * UINT64_C(0x9E3779B97F4A7C15);
}

const char *name_of(enum who who)
{
    static const char *const names[] = {"alice", "bob", "admin", "observer", "stranger"};
    return names[who];
}

struct tenant *tenant_of(enum who who)
{
    struct tenant *tenant = access_tenants(rig.node.access);
    while (tenant && strcmp(tenant->name, name_of(who)) != 0)
        tenant = tenant->next;
    return tenant;
}

static void set_key(struct tenant_config *config, const char *key, const char *value)
{
    REQUIRE_OK(tenant_config_set_key(config, &(struct ini_entry){.key = key, .value = value}));
}

static void add_tenant(struct tenant_config *config, const char *name, const char *token)
{
    uint8_t hash[SHA256_DIGEST_LENGTH];
    char digits[2 * sizeof hash + 1];
    SHA256((const uint8_t *)token, strlen(token), hash);
    for (size_t i = 0; i < sizeof hash; i++)
        (void)snprintf(digits + 2 * i, 3, "%02x", hash[i]);
    REQUIRE_OK(tenant_config_add_tenant(config, name, 1));
    set_key(config, "token_sha256", digits);
}

void rig_reload(enum standing alices)
{
    struct tenant_config *config = calloc(1, sizeof *config);
    REQUIRE(config);
    bool has_her_token = alices == IN_GOOD_STANDING || alices == ROLE_LOWERED;
    add_tenant(config, name_of(ALICE), has_her_token ? name_of(ALICE) : "new token");
    set_key(config, "role", alices == ROLE_LOWERED ? "observer" : "user");
    add_tenant(config, name_of(BOB), name_of(BOB));
    set_key(config, "quota", "6MiB");
    add_tenant(config, name_of(ADMIN), name_of(ADMIN));
    set_key(config, "role", "admin");
    add_tenant(config, name_of(OBSERVER), name_of(OBSERVER));
    set_key(config, "role", "observer");
    if (alices == TOKEN_PASSED_ON)
        add_tenant(config, "heir", name_of(ALICE));
    REQUIRE_OK(access_check(rig.node.access, config));
    access_set_tenant_config(rig.node.access, config);
    tenant_config_free(rig.tenant_config);
    rig.tenant_config = config;
}

static size_t count_descriptors(void)
{
    size_t count = 0;
    DIR *folder = opendir("/proc/self/fd");
    REQUIRE(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

void rig_open(void)
{
    struct access *access = NULL;
    rig.descriptor_count = count_descriptors();
    rig.now = HOUR;
    rig.id_count = 0;
    rig.tenant_config = NULL;
    REQUIRE_OK(access_new(false, &access));
    node_init(&rig.node, access, "");
    rig_reload(IN_GOOD_STANDING);
    /* A mapping ends at once in rig_unmap, so there is never a closed one to look for. */
    rig.node.mapping_hook.socket_path = "socketpair";
    rig.server = methods_configure(&rig.methods, &rig.node);

    for (uint32_t i = 0; i < RIG_DEVICES; i++) {
        struct backend *backend = NULL;
        struct device_config config = {.index = i,
                                       .id_slot = i,
                                       .tokens = &access_guests(access)->store,
                                       .cache_bytes = UINT64_MAX,
                                       .cache_index_bytes = MIB,
                                       .idle_trim = MINUTE};
        REQUIRE_OK(host_backend_open(RIG_DEVICE_BYTES, name_of((enum who)i), &backend));
        struct device *device = NULL;
        REQUIRE_OK(device_open(backend, &config, NULL, &device));
        REQUIRE_OK(device_start(device));
        node_add_device(&rig.node, device);
    }
}

void rig_pass_time(uint64_t duration)
{
    rig.now += duration;
    node_tick(&rig.node);
    rig_poll_calls();
}

/* The ledger balances only between the jobs of the device's thread, so a look at it is a job. */
struct audit {
    struct job job;
    struct device *device;
    sem_t is_done;
};

static gpupool_error *recount(struct job *job)
{
    const char *fault = ledger_check(&CONTAINER_OF(job, struct audit, job)->device->ledger);
    REQUIRE_OF(fault, !fault);
    return NULL;
}

static gpupool_error *clear_and_recount(struct job *job)
{
    struct device *device = CONTAINER_OF(job, struct audit, job)->device;
    struct counters left;
    struct sample sample;
    recount(job);
    ledger_clear(&device->ledger);
    device_finish_reclaiming(device);
    TRY(device_trim(device, UINT64_MAX));
    TRY(device->backend->ops->sample(device->backend, &sample));
    ledger_read_counters(&device->ledger, &left);
    REQUIRE(!left.active_bytes && !left.requested_bytes && !left.reserved_bytes);
    REQUIRE(!left.orphaned_bytes && !left.wrapped_bytes && !left.promised_bytes);
    REQUIRE(!left.live_leases && left.num_allocs == left.num_frees);
    REQUIRE(sample.free_bytes == RIG_DEVICE_BYTES);
    return recount(job);
}

static void on_audited(struct job *job, gpupool_error *error)
{
    REQUIRE_OK(error);
    sem_post(&CONTAINER_OF(job, struct audit, job)->is_done);
}

static void audit_devices(gpupool_error *(*run)(struct job *job))
{
    for (size_t i = 0; i < RIG_DEVICES; i++) {
        struct audit audit = {.job = {.run = run, .done = on_audited},
                              .device = rig.node.devices[i]};
        sem_init(&audit.is_done, 0, 0);
        device_submit(audit.device, &audit.job);
        while (sem_wait(&audit.is_done) != 0) {
        }
        sem_destroy(&audit.is_done);
    }
}

void rig_check_ledger(void)
{
    audit_devices(recount);
}

void rig_close(void)
{
    node_begin_stop(&rig.node);
    rig_poll_calls();
    REQUIRE(rig_open_call_count() == 0);
    rig_close_maps();
    audit_devices(clear_and_recount);
    node_destroy(&rig.node);
    REQUIRE(!rig.node.sessions.counters.sessions);
    for (const struct tenant *left = access_tenants(rig.node.access); left; left = left->next) {
        REQUIRE(!left->streams && !left->leases && !left->allocations && !left->holds);
        REQUIRE(!left->dedicated_count && !left->mappings && !left->names && !left->metadata_bytes);
        REQUIRE(!left->descriptors && !left->queued_request_bytes);
        REQUIRE(!left->direct_connections && !left->rings);
        REQUIRE(!left->tickets && !left->dedup_table.count && !left->dedup_table.answer_bytes);
    }
    access_free(rig.node.access);
    tenant_config_free(rig.tenant_config);
    REQUIRE(count_descriptors() == rig.descriptor_count);
}
