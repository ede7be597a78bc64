#include "server/node/admission.h"

#include "common/service/log.h"
#include "server/node/node.h"

static enum role least_role(enum permission permission)
{
    switch (permission) {
    case ALLOWS_OBSERVER:
        return ROLE_OBSERVER;
    case ALLOWS_USER:
    case ALLOWS_MAPPER:
        return ROLE_USER;
    default:
        return ROLE_ADMIN;
    }
}

/* Finds out who the caller is now, and whether it may call its operation. */
static gpupool_error *authorise(const struct caller *caller, struct principal *out)
{
    const struct operation_entry *operation = &operations[caller->operation];
    *out = (struct principal){.role = ROLE_NOBODY};
    if (operation->permission == ALLOWS_NOBODY)
        return error_new(STATUS_PERMISSION_DENIED, "%s is open to no role", operation->name);
    gpupool_error *error = access_identify(caller->node->access, caller_evidence(caller), out);
    if (operation->permission == ALLOWS_ANYONE) {
        error_free(error);
        return NULL;
    }
    if (error)
        return error;

    enum role needed = least_role(operation->permission);
    if (out->role < needed)
        return error_new(STATUS_PERMISSION_DENIED, "%s needs the role %s, and tenant %s has %s",
                         operation->name, role_name(needed), out->tenant->name,
                         role_name(out->role));
    if (operation->permission == ALLOWS_MAPPER && !out->tenant->may_map)
        return error_new(STATUS_PERMISSION_DENIED,
                         "tenant %s may not map memory: the server's config has map = no for it",
                         out->tenant->name);
    return NULL;
}

static bool is_stream(const struct caller *caller)
{
    return operations[caller->operation].shape != SHAPE_UNARY;
}

gpupool_error *admission_begin(struct caller *caller)
{
    INVARIANT(caller->operation < OPERATION_COUNT);
    struct principal principal;
    gpupool_error *error = authorise(caller, &principal);
    caller->tenant = principal.tenant;
    caller->role = principal.role;
    caller->guest = principal.guest;
    if (error)
        return error;
    return access_begin_call(caller->node->access, caller->tenant, is_stream(caller));
}

struct tenant *admission_find_tenant(const struct caller *caller)
{
    struct principal principal = {.role = ROLE_NOBODY};
    error_free(access_identify(caller->node->access, caller_evidence(caller), &principal));
    return principal.tenant;
}

/* An operation goes by the caller as it was let in, so that must still be true. */
gpupool_error *admission_review(const struct caller *caller)
{
    struct principal now;
    TRY(authorise(caller, &now));
    if (caller->tenant && (now.tenant != caller->tenant || now.guest.id != caller->guest.id))
        return error_new(STATUS_UNAUTHENTICATED, "the caller is no longer tenant %s",
                         caller->tenant->name);
    if (caller->tenant && now.role < caller->role)
        return error_new(STATUS_PERMISSION_DENIED, "the role of tenant %s was lowered to %s",
                         caller->tenant->name, role_name(now.role));
    return NULL;
}

void admission_end(const struct caller *caller)
{
    access_end_call(caller->node->access, caller->tenant, is_stream(caller));
}

static bool is_refusal(enum status status)
{
    return status == STATUS_UNAUTHENTICATED || status == STATUS_PERMISSION_DENIED ||
           status == STATUS_OUT_OF_MEMORY || status == STATUS_OUT_OF_HOST_MEMORY ||
           status == STATUS_QUOTA_EXCEEDED || status == STATUS_LIMIT_EXCEEDED;
}

void admission_note_error(const struct caller *caller, const gpupool_error *error)
{
    if (!is_refusal(error->status))
        return;
    char peer[ADDRESS_BYTES];
    caller->transport->describe_peer(caller->call, peer);
    const struct log_field fields[] = {
        {"reason", status_name(error->status), 0},
        {"tenant", caller->tenant ? caller->tenant->name : "", 0},
        {"method", operations[caller->operation].name, 0},
        {"peer", peer, 0},
        {"message", error->message, 0},
    };
    log_event("call_refused", fields, COUNT_OF(fields));
}
