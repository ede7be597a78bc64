#include "server/trust/access.h"

#include <stdlib.h>
#include <string.h>
#include <uv.h>

#include "common/text.h"
#include "server/log.h"
#include "server/trust/identify.h"
#include "server/trust/rules.h"

#define DEFAULT_TENANT "default"

/* Calls are limited for each tenant, and for all strangers together, so that none can use up what
 * another needs. Strangers' streams leave room for their health checks. */
enum { MAX_CALLS = 16384, MAX_STRANGER_CALLS = 512, MAX_STRANGER_STREAMS = 256 };

struct account {
    struct tenant tenant;
    _Atomic uint64_t calls;
};

struct access {
    bool has_client_ca;
    const struct rpc_method *methods;
    const struct rule **rules; /* By method. */

    struct account accounts[MAX_TENANTS], strangers;
    size_t account_count;

    /* It starts open if it has no tenants, with `default` as its first account. Once it has had
     * any, it is never open again. */
    _Atomic bool is_open;
    uv_rwlock_t lock;
    const struct roster *roster;
    struct account *account_of[MAX_TENANTS]; /* By place in the roster. */
};

struct caller caller_of(const struct rpc_call *call)
{
    struct rpc_pass pass = rpc_call_pass(call);
    return (struct caller){pass.holder, (enum role)pass.rank};
}

struct tenant *access_tenants(struct access *access)
{
    return &access->accounts[0].tenant;
}

/* ---- Judging a call ---- */

static const char *name_of(const struct rpc_call *call)
{
    return strrchr(rpc_call_method(call)->path, '/') + 1;
}

static gpupool_error *find_caller(struct access *access, const struct rpc_call *call,
                                  struct caller *out)
{
    if (access->is_open) {
        if (access->has_client_ca)
            TRY(require_certificate(call));
        *out = (struct caller){access_tenants(access), ROLE_ADMIN};
        return NULL;
    }
    const struct roster_tenant *found;
    uv_rwlock_rdlock(&access->lock);
    gpupool_error *error = identify(access->roster, call, access->has_client_ca, &found);
    if (!error)
        *out = (struct caller){&access->account_of[found - access->roster->tenants]->tenant,
                               found->role};
    uv_rwlock_rdunlock(&access->lock);
    return error;
}

static gpupool_error *judge(struct access *access, const struct rpc_call *call, struct caller *out)
{
    const struct rule *rule = access->rules[rpc_call_method(call) - access->methods];
    *out = (struct caller){NULL, ROLE_NOBODY};
    if (!rule)
        return error_new(STATUS_PERMISSION_DENIED, "%s is open to no role", name_of(call));
    gpupool_error *error = find_caller(access, call, out);
    if (rule->least_role == ROLE_NOBODY) {
        error_free(error);
        return NULL;
    }
    if (error)
        return error;
    if (out->role < rule->least_role)
        return error_new(STATUS_PERMISSION_DENIED, "%s needs the role %s, and tenant %s has %s",
                         name_of(call), role_name(rule->least_role), out->tenant->name,
                         role_name(out->role));
    if (rule->needs_map && !out->tenant->may_map)
        return error_new(STATUS_PERMISSION_DENIED,
                         "tenant %s may not map memory: the server's config has map = no for it",
                         out->tenant->name);
    return NULL;
}

static struct account *account_for(struct access *access, struct tenant *tenant)
{
    return tenant ? CONTAINER_OF(tenant, struct account, tenant) : &access->strangers;
}

static gpupool_error *count_one(_Atomic uint64_t *count, int limit, const char *what,
                                const struct tenant *tenant)
{
    if (++*count <= (uint64_t)limit)
        return NULL;
    --*count;
    return error_new(STATUS_LIMIT_EXCEEDED, "%d %s, the limit for %s%s", limit, what,
                     tenant ? "tenant " : "callers without an identity",
                     tenant ? tenant->name : "");
}

static gpupool_error *admit(void *context, const struct rpc_call *call, struct rpc_pass *out)
{
    struct caller caller;
    gpupool_error *error = judge(context, call, &caller);
    *out = (struct rpc_pass){caller.tenant, (int)caller.role};
    if (error)
        return error;

    struct account *account = account_for(context, caller.tenant);
    TRY(count_one(&account->calls, caller.tenant ? MAX_CALLS : MAX_STRANGER_CALLS,
                  "calls are in progress", caller.tenant));
    if (rpc_call_method(call)->kind != RPC_UNARY)
        error =
            count_one(&account->tenant.streams, caller.tenant ? MAX_STREAMS : MAX_STRANGER_STREAMS,
                      "streams are open", caller.tenant);
    if (error)
        account->calls--;
    return error;
}

static void release(void *context, const struct rpc_call *call)
{
    struct account *account = account_for(context, caller_of(call).tenant);
    if (rpc_call_method(call)->kind != RPC_UNARY)
        account->tenant.streams--;
    account->calls--;
}

/* A handler goes by the caller as it was let in, so that must still be true. */
static gpupool_error *review(void *context, const struct rpc_call *call)
{
    struct caller then = caller_of(call), now;
    TRY(judge(context, call, &now));
    if (then.tenant && now.tenant != then.tenant)
        return error_new(STATUS_UNAUTHENTICATED, "the caller is no longer tenant %s",
                         then.tenant->name);
    if (then.tenant && now.role < then.role)
        return error_new(STATUS_PERMISSION_DENIED, "the role of tenant %s was lowered to %s",
                         then.tenant->name, role_name(now.role));
    return NULL;
}

static bool is_refusal(enum status status)
{
    return status == STATUS_UNAUTHENTICATED || status == STATUS_PERMISSION_DENIED ||
           status == STATUS_OUT_OF_MEMORY || status == STATUS_OUT_OF_HOST_MEMORY ||
           status == STATUS_QUOTA_EXCEEDED || status == STATUS_LIMIT_EXCEEDED;
}

static void note_error(void *context, const struct rpc_call *call, const gpupool_error *error)
{
    (void)context;
    if (!is_refusal(error->status))
        return;
    const struct tenant *tenant = caller_of(call).tenant;
    char peer[ADDRESS_BYTES];
    rpc_call_peer(call, peer);
    const struct log_field fields[] = {
        {"reason", status_name(error->status), 0},
        {"tenant", tenant ? tenant->name : "", 0},
        {"method", name_of(call), 0},
        {"peer", peer, 0},
        {"message", error->message, 0},
    };
    log_event("call_refused", fields, COUNT_OF(fields));
}

/* ---- Setting it up ---- */

gpupool_error *access_new(bool has_client_ca, struct access **out)
{
    struct access *access = calloc(1, sizeof *access);
    if (!access)
        return error_no_memory();
    access->has_client_ca = has_client_ca;
    uv_rwlock_init(&access->lock);
    *out = access;
    return NULL;
}

void access_free(struct access *access)
{
    uv_rwlock_destroy(&access->lock);
    free(access->rules);
    free(access);
}

gpupool_error *access_guard(struct access *access, struct rpc_server_config *config)
{
    if (!(access->rules = calloc(config->method_count, sizeof *access->rules)))
        return error_no_memory();
    for (size_t i = 0; i < config->method_count; i++)
        access->rules[i] = rule_for(config->methods[i].path);
    access->methods = config->methods;
    config->guard = (struct rpc_guard){access, admit, review, release, note_error};
    return NULL;
}

/* account_count if there is none. */
static size_t find_account(const struct access *access, const char *name)
{
    size_t index = 0;
    while (index < access->account_count && strcmp(access->accounts[index].tenant.name, name) != 0)
        index++;
    return index;
}

gpupool_error *access_check(const struct access *access, const struct roster *roster)
{
    if (access->roster && !access->is_open && roster->tenant_count == 0)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "no tenant is left, which would make every caller an admin; keep one, or "
                         "restart the daemon if that is meant");
    size_t count = access->account_count;
    for (size_t i = 0; i < roster->tenant_count; i++)
        count += find_account(access, roster->tenants[i].name) == access->account_count;
    if (count > MAX_TENANTS)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "with those that were removed there would be %zu tenants, and the limit "
                         "is %d; restart the daemon to forget them",
                         count, MAX_TENANTS);
    return NULL;
}

/* A new account joins the list only once it is whole. */
static struct account *configure(struct access *access, const struct roster_tenant *wanted)
{
    size_t index = find_account(access, wanted->name);
    struct tenant *tenant = &access->accounts[index].tenant;
    tenant->quota_bytes = wanted->quota_bytes;
    tenant->is_admin = wanted->role == ROLE_ADMIN;
    tenant->may_map = wanted->may_map && wanted->role >= ROLE_USER;
    tenant->is_configured = true;
    if (index == access->account_count) {
        text_copy(tenant->name, sizeof tenant->name, wanted->name);
        if (access->account_count++)
            access->accounts[index - 1].tenant.next = tenant;
    }
    return &access->accounts[index];
}

void access_set_roster(struct access *access, const struct roster *roster)
{
    static const struct roster_tenant everyone = {
        .name = DEFAULT_TENANT, .role = ROLE_ADMIN, .quota_bytes = NO_QUOTA, .may_map = true};
    bool stays[MAX_TENANTS] = {false};
    uv_rwlock_wrlock(&access->lock);
    access->roster = roster;
    access->is_open = roster->tenant_count == 0;
    if (access->is_open)
        stays[configure(access, &everyone) - access->accounts] = true;
    for (size_t i = 0; i < roster->tenant_count; i++) {
        access->account_of[i] = configure(access, &roster->tenants[i]);
        stays[access->account_of[i] - access->accounts] = true;
    }
    uv_rwlock_wrunlock(&access->lock);

    for (size_t i = 0; i < access->account_count; i++) {
        struct tenant *tenant = &access->accounts[i].tenant;
        if (stays[i] || !tenant->is_configured)
            continue;
        tenant->is_configured = tenant->may_map = false;
        log_event("tenant_removed", &(struct log_field){"tenant", tenant->name, 0}, 1);
    }
}
