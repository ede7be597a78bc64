#include "server/trust/access.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <uv.h>

#include "common/service/log.h"
#include "common/text.h"
#include "server/trust/identify.h"

#define DEFAULT_TENANT "default"

/* Calls are limited for each tenant, and for all strangers together, so that none can use up what
 * another needs. Strangers' buffers keep them far below that, so a probe is never refused. */
enum { MAX_CALLS = 16384, MAX_STRANGER_STREAMS = 256 };

struct tenant_record {
    struct tenant tenant;
    _Atomic uint64_t calls;
    RB_ENTRY(tenant_record) by_name;
};

static int compare_names(const struct tenant_record *a, const struct tenant_record *b)
{
    return strcmp(a->tenant.name, b->tenant.name);
}

RB_HEAD(tenant_records, tenant_record);
TREE_DEFINE(tenant_records, tenant_record, by_name, compare_names)

struct access {
    bool has_client_ca;
    struct tenant_record records[MAX_TENANTS], strangers; /* Those that a config has had. */
    size_t record_count;
    struct guest_list guests;

    uv_mutex_t list_lock; /* For adding a tenant, and for the next three. Taken last. */
    struct tenant_records by_name;
    struct tenant *last_tenant;
    size_t dynamic_count;

    /* It starts open if it has no tenants, with `default` as its first record. Once it has had
     * any, it is never open again. */
    _Atomic bool is_open;
    uv_rwlock_t config_lock;
    const struct tenant_config *config;
    struct tenant_record *record_of[MAX_TENANTS]; /* By index in the config. */
    uv_mutex_t grants_lock;                       /* Taken after the other. */
    LIST_HEAD(, grant) grants;
};

struct grant {
    struct access *access;
    struct principal principal;
    bool has_credential; /* Not while the daemon is open. */
    struct credential credential;
    const char *_Atomic loss; /* What has become of the tenant, once the grant has ended. */
    LIST_ENTRY(grant) in_access;
};

struct tenant *access_tenants(struct access *access)
{
    return &access->records[0].tenant;
}

struct guest_list *access_guests(struct access *access)
{
    return &access->guests;
}

bool access_is_open(const struct access *access)
{
    return access->is_open;
}

/* ---- Calls ---- */

/* The config must not change meanwhile. */
static struct tenant *tenant_of(const struct access *access, const struct tenant_settings *settings)
{
    size_t index = (size_t)(settings - access->config->tenants);
    INVARIANT(index < access->config->tenant_count);
    return &access->record_of[index]->tenant;
}

gpupool_error *access_identify(struct access *access, struct evidence evidence,
                               struct principal *out)
{
    if (access->is_open) {
        if (access->has_client_ca)
            TRY(require_certificate(evidence));
        *out = (struct principal){.tenant = access_tenants(access), .role = ROLE_ADMIN};
        return NULL;
    }
    struct identified found;
    uv_rwlock_rdlock(&access->config_lock);
    gpupool_error *error =
        identify(access->config, &access->guests, evidence, access->has_client_ca, &found);
    if (!error && found.tenant)
        *out = (struct principal){.tenant = tenant_of(access, found.tenant),
                                  .role = found.tenant->role};
    else if (!error)
        *out = (struct principal){found.host, ROLE_USER, found.guest};
    uv_rwlock_rdunlock(&access->config_lock);
    return error;
}

static struct tenant_record *record_for(struct access *access, struct tenant *tenant)
{
    if (!tenant)
        return &access->strangers;
    return CONTAINER_OF(tenant, struct tenant_record, tenant);
}

static gpupool_error *count_one(_Atomic uint64_t *count, int limit, const char *what,
                                const struct tenant *tenant)
{
    if (tenant_charge(count, 1, (uint64_t)limit))
        return NULL;
    if (!tenant)
        return error_new(STATUS_LIMIT_EXCEEDED, "%d %s, the limit for callers without an identity",
                         limit, what);
    return error_new(STATUS_LIMIT_EXCEEDED, "%d %s, the limit for tenant %s", limit, what,
                     tenant->name);
}

gpupool_error *access_begin_call(struct access *access, struct tenant *tenant, bool is_stream)
{
    struct tenant_record *record = record_for(access, tenant);
    TRY(count_one(&record->calls, MAX_CALLS, "calls are in progress", tenant));
    if (!is_stream)
        return NULL;
    int limit = tenant ? MAX_STREAMS : MAX_STRANGER_STREAMS;
    gpupool_error *error = count_one(&record->tenant.streams, limit, "streams are open", tenant);
    if (error)
        SUBTRACT(record->calls, 1);
    return error;
}

void access_end_call(struct access *access, struct tenant *tenant, bool is_stream)
{
    struct tenant_record *record = record_for(access, tenant);
    if (is_stream)
        SUBTRACT(record->tenant.streams, 1);
    SUBTRACT(record->calls, 1);
}

/* ---- Grants ---- */

/* NULL while the grant holds. The config must not change meanwhile. */
static const char *loss_of(const struct access *access, const struct grant *grant)
{
    if (!grant->principal.tenant->may_map)
        return "may no longer map memory";
    /* A guest's token lasts as long as its leases, without which a ticket is of no use. */
    if (access->is_open || grant->principal.guest.id)
        return NULL;
    const struct tenant_settings *owner = NULL;
    if (grant->has_credential)
        owner = tenant_config_find(access->config, grant->credential);
    if (!owner || tenant_of(access, owner) != grant->principal.tenant)
        return "no longer has the token or certificate that asked for the ticket";
    if (owner->role < grant->principal.role)
        return "no longer has the role in which it asked for the ticket";
    return NULL;
}

gpupool_error *access_grant(struct access *access, struct evidence evidence,
                            struct principal principal, struct grant **out)
{
    struct grant *grant = malloc(sizeof *grant);
    if (!grant)
        return error_no_memory();
    *grant = (struct grant){.access = access, .principal = principal};

    /* The config may have changed since the call was let in. */
    struct identified found = {0};
    uv_rwlock_rdlock(&access->config_lock);
    if (!access->is_open)
        error_free(
            identify(access->config, &access->guests, evidence, access->has_client_ca, &found));
    grant->has_credential = found.tenant != NULL;
    grant->credential = found.credential;
    grant->loss = loss_of(access, grant);
    uv_mutex_lock(&access->grants_lock);
    LIST_INSERT_HEAD(&access->grants, grant, in_access);
    uv_mutex_unlock(&access->grants_lock);
    uv_rwlock_rdunlock(&access->config_lock);
    *out = grant;
    return NULL;
}

gpupool_error *grant_check(const struct grant *grant)
{
    const char *loss = grant->loss;
    if (loss)
        return error_new(STATUS_PERMISSION_DENIED, "tenant \"%s\" %s",
                         grant->principal.tenant->name, loss);
    return NULL;
}

void grant_free(struct grant *grant)
{
    if (!grant)
        return;
    uv_mutex_lock(&grant->access->grants_lock);
    LIST_REMOVE(grant, in_access);
    uv_mutex_unlock(&grant->access->grants_lock);
    free(grant);
}

static void review_grants(struct access *access)
{
    struct grant *grant;
    uv_mutex_lock(&access->grants_lock);
    LIST_FOREACH (grant, &access->grants, in_access)
        if (!grant->loss)
            grant->loss = loss_of(access, grant);
    uv_mutex_unlock(&access->grants_lock);
}

/* ---- Setting it up ---- */

gpupool_error *access_new(bool has_client_ca, struct access **out)
{
    struct access *access = calloc(1, sizeof *access);
    if (!access)
        return error_no_memory();
    access->has_client_ca = has_client_ca;
    guest_list_init(&access->guests);
    uv_mutex_init(&access->list_lock);
    uv_rwlock_init(&access->config_lock);
    uv_mutex_init(&access->grants_lock);
    *out = access;
    return NULL;
}

void access_free(struct access *access)
{
    INVARIANT(LIST_EMPTY(&access->grants));
    /* The first is always the config's. */
    for (struct tenant *tenant = access_tenants(access)->next, *next; tenant; tenant = next) {
        next = tenant->next;
        if (tenant->is_dynamic)
            free(CONTAINER_OF(tenant, struct tenant_record, tenant));
    }
    uv_mutex_destroy(&access->list_lock);
    uv_mutex_destroy(&access->grants_lock);
    uv_rwlock_destroy(&access->config_lock);
    free(access);
}

/* record_count if there is none. */
static size_t find_record(const struct access *access, const char *name)
{
    size_t index = 0;
    while (index < access->record_count && strcmp(access->records[index].tenant.name, name) != 0)
        index++;
    return index;
}

gpupool_error *access_check(const struct access *access, const struct tenant_config *config)
{
    if (access->config && !access->is_open && config->tenant_count == 0)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "no tenant is left, which would make every caller an admin; keep one, or "
                         "restart the daemon if that is meant");
    size_t count = access->record_count;
    for (size_t i = 0; i < config->tenant_count; i++)
        if (find_record(access, config->tenants[i].name) == access->record_count)
            count++;
    if (count > MAX_TENANTS)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "with those that were removed there would be %zu tenants, and the limit "
                         "is %d; restart the daemon to forget them",
                         count, MAX_TENANTS);
    return NULL;
}

/* Once the rest of the record is whole. */
static void append(struct access *access, struct tenant_record *record, const char *name)
{
    INVARIANT(holds_mutex(&access->list_lock));
    text_copy(record->tenant.name, sizeof record->tenant.name, name);
    RB_INSERT(tenant_records, &access->by_name, record);
    if (access->last_tenant)
        access->last_tenant->next = &record->tenant;
    access->last_tenant = &record->tenant;
}

/* For the first unused record. */
static void add_to_list(struct access *access, const char *name)
{
    uv_mutex_lock(&access->list_lock);
    append(access, &access->records[access->record_count++], name);
    uv_mutex_unlock(&access->list_lock);
}

static struct tenant *find_by_name(struct access *access, const char *name)
{
    struct tenant_record key;
    if (strlen(name) > MAX_TENANT_NAME_BYTES)
        return NULL;
    text_copy(key.tenant.name, sizeof key.tenant.name, name);
    struct tenant_record *found = RB_FIND(tenant_records, &access->by_name, &key);
    return found ? &found->tenant : NULL;
}

struct tenant *access_find_tenant(struct access *access, const char *name)
{
    uv_mutex_lock(&access->list_lock);
    struct tenant *tenant = find_by_name(access, name);
    uv_mutex_unlock(&access->list_lock);
    return tenant;
}

static gpupool_error *add_dynamic(struct access *access, const char *name, struct tenant **out)
{
    if (access->dynamic_count == MAX_DYNAMIC_TENANTS)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "there have been %d dynamic tenants, the limit; restart the daemon to "
                         "forget those that have nothing",
                         MAX_DYNAMIC_TENANTS);
    struct tenant_record *record = malloc(sizeof *record);
    if (!record)
        return error_no_memory();
    *record = (struct tenant_record){
        .tenant = {
            .quota_bytes = NO_QUOTA, .is_configured = true, .may_map = true, .is_dynamic = true}};
    if (access->dynamic_count++ == 0)
        for (struct tenant *other = access_tenants(access); other; other = other->next)
            other->is_alone = false;
    append(access, record, name);
    *out = &record->tenant;
    return NULL;
}

gpupool_error *access_require_dynamic_tenant(struct access *access, const char *name,
                                             struct tenant **out)
{
    INVARIANT(is_dynamic_tenant_name(name));
    TRY(tenant_check_dynamic_name(name));
    uv_mutex_lock(&access->list_lock);
    *out = find_by_name(access, name);
    gpupool_error *error = *out ? NULL : add_dynamic(access, name, out);
    uv_mutex_unlock(&access->list_lock);
    return error;
}

static void log_removal(const struct tenant *tenant)
{
    log_event("tenant_removed", &(struct log_field){"tenant", tenant->name, 0}, 1);
}

gpupool_error *access_restore_tenant(struct access *access, const char *name, bool is_needed,
                                     struct tenant **out)
{
    if (is_dynamic_tenant_name(name))
        return access_require_dynamic_tenant(access, name, out);
    size_t index = find_record(access, name);
    *out = NULL;
    if (index == access->record_count) {
        if (!is_needed)
            return NULL;
        if (index == MAX_TENANTS)
            return error_new(STATUS_INVALID_ARGUMENT,
                             "with those that were removed but still have something, there would "
                             "be more than %d tenants",
                             MAX_TENANTS);
        access->records[index].tenant.quota_bytes = NO_QUOTA;
        add_to_list(access, name);
        log_removal(&access->records[index].tenant);
    }
    *out = &access->records[index].tenant;
    return NULL;
}

/* Returns the record's index. */
static size_t configure(struct access *access, const struct tenant_settings *settings)
{
    size_t index = find_record(access, settings->name);
    INVARIANT(index < MAX_TENANTS);
    struct tenant *tenant = &access->records[index].tenant;
    tenant->quota_bytes = settings->quota_bytes;
    uv_mutex_lock(&access->list_lock);
    tenant->is_alone = access->config->tenant_count <= 1 && access->dynamic_count == 0;
    uv_mutex_unlock(&access->list_lock);
    tenant->may_map = settings->may_map && settings->role >= ROLE_USER;
    tenant->is_configured = true;
    if (index == access->record_count)
        add_to_list(access, settings->name);
    return index;
}

void access_set_tenant_config(struct access *access, const struct tenant_config *config)
{
    static const struct tenant_settings everyone = {
        .name = DEFAULT_TENANT, .role = ROLE_ADMIN, .quota_bytes = NO_QUOTA, .may_map = true};
    bool stays[MAX_TENANTS] = {false};
    INVARIANT(config->tenant_count || access->is_open || !access->config);
    uv_rwlock_wrlock(&access->config_lock);
    access->config = config;
    access->is_open = config->tenant_count == 0;
    if (access->is_open)
        stays[configure(access, &everyone)] = true;
    for (size_t i = 0; i < config->tenant_count; i++) {
        size_t index = configure(access, &config->tenants[i]);
        access->record_of[i] = &access->records[index];
        stays[index] = true;
    }
    review_grants(access);
    uv_rwlock_wrunlock(&access->config_lock);

    for (size_t i = 0; i < access->record_count; i++) {
        struct tenant *tenant = &access->records[i].tenant;
        if (stays[i] || !tenant->is_configured)
            continue;
        tenant->may_map = false;
        tenant->is_configured = false;
        log_removal(tenant);
    }
}
