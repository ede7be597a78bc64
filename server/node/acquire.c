#include "server/node/acquire.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"
#include "server/base/field_checks.h"
#include "server/device/event_log.h"
#include "server/node/dedup.h"
#include "server/node/node.h"

struct acquire_call {
    struct dedup_call dedup;
    struct job job;
    struct lease_terms terms;
    char key[MAX_LEASE_KEY_BYTES + 1];
    uint8_t token_hash[TOKEN_HASH_BYTES];
    void (*add_lease)(struct reply *reply, const struct lease_info *lease, const struct node *node);
    struct reply reply;
};

/* ---- From a request to terms ---- */

static gpupool_error *choose_ttl(uint64_t ttl, uint64_t *out)
{
    if (ttl && (ttl < MIN_TTL || ttl > MAX_TTL))
        return error_new(STATUS_INVALID_ARGUMENT, "the ttl must be from %s to %s",
                         format_duration(MIN_TTL).text, format_duration(MAX_TTL).text);
    *out = ttl ? ttl : DEFAULT_TTL;
    return NULL;
}

static gpupool_error *copy_labels(const struct acquire_request *request, struct labels **out)
{
    TRY(check_count("labels", request->label_count, MAX_LABELS));
    for (size_t i = 0; i < request->label_count; i++) {
        const struct label *label = &request->labels[i];
        if (!*label->key)
            return error_new(STATUS_INVALID_ARGUMENT, "a label has an empty key");
        TRY(check_text("a label's key", label->key, MAX_LABEL_BYTES));
        TRY(check_text("a label's value", label->value, MAX_LABEL_BYTES));
    }
    *out = labels_new(request->labels, request->label_count);
    if (!*out)
        return error_no_memory();
    return NULL;
}

static gpupool_error *find_device_and_parent(struct acquire_call *call,
                                             const struct acquire_request *request)
{
    const struct caller *caller = &call->dedup.caller;
    const struct node *node = caller->node;
    uint64_t parent_id = request->parent_id;
    struct device *device = node_device_of(node, parent_id);
    if (!parent_id || *request->device)
        TRY(node_find_device(caller, request->device, &device));
    call->dedup.device = device;
    if (parent_id && node_device_of(node, parent_id) != call->dedup.device)
        return error_new(STATUS_INVALID_ARGUMENT, "the parent is not a lease on device %u",
                         call->dedup.device->config.index);

    TRY(check_count("possible parents", request->possible_parent_count, MAX_POSSIBLE_PARENTS));
    /* A guest's parent is its token's lease, whatever its environment says. */
    for (size_t i = 0; i < request->possible_parent_count && !parent_id && !caller->guest.id; i++)
        if (node_device_of(node, request->possible_parent_ids[i]) == call->dedup.device)
            parent_id = request->possible_parent_ids[i];
    call->terms.parent_id = parent_id;
    return NULL;
}

static gpupool_error *find_owner(const struct caller *caller, const char *name, struct tenant **out)
{
    if (caller->role == ROLE_ADMIN && is_dynamic_tenant_name(name))
        return access_require_dynamic_tenant(caller->node->access, name, out);
    TRY(node_find_tenant(caller, name, out));
    if (!(*out)->is_configured)
        return error_new(STATUS_NOT_FOUND, "tenant \"%s\" has been removed", (*out)->name);
    return NULL;
}

static gpupool_error *take_key(struct acquire_call *call, const char *key)
{
    TRY(check_text("the key", key, MAX_LEASE_KEY_BYTES));
    if (*key && (call->terms.parent_id || call->dedup.caller.guest.id))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a child ends with its parent, and cannot have a key");
    text_copy(call->key, sizeof call->key, key);
    call->terms.key = call->key;
    return NULL;
}

static gpupool_error *take_token(struct acquire_call *call, struct iovec hash)
{
    const struct caller *caller = &call->dedup.caller;
    struct lease_terms *terms = &call->terms;
    if (hash.iov_len == 0)
        return NULL;
    if (caller->role != ROLE_ADMIN)
        return error_new(STATUS_PERMISSION_DENIED, "only an admin may give a lease a token");
    if (access_is_open(caller->node->access))
        return error_new(STATUS_WRONG_STATE, "this server has no tenants and takes every caller "
                                             "for an admin, so a lease's token would bind nobody");
    if (hash.iov_len != sizeof call->token_hash)
        return error_new(STATUS_INVALID_ARGUMENT, "token_sha256 has %zu bytes instead of %zu",
                         hash.iov_len, sizeof call->token_hash);
    uint64_t limit_bytes = round_up(min_u64(terms->limit_bytes, MAX_SIZE_BYTES),
                                    call->dedup.device->backend->granule_bytes);
    if (!terms->reserve_bytes || (limit_bytes && limit_bytes != terms->reserve_bytes))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a lease with a token needs reserve_bytes, which is also its limit");
    terms->limit_bytes = 0;
    terms->token_hash = memcpy(call->token_hash, hash.iov_base, hash.iov_len);
    return NULL;
}

static gpupool_error *make_terms(struct acquire_call *call, const struct acquire_request *request)
{
    const struct caller *caller = &call->dedup.caller;
    struct lease_terms *terms = &call->terms;
    TRY(find_device_and_parent(call, request));
    TRY(choose_ttl(request->ttl, &terms->ttl));
    if (request->reserve_bytes > MAX_SIZE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a reservation of %" PRIu64
                         " bytes is too large for any device; did it overflow?",
                         request->reserve_bytes);
    if (request->is_external && !request->reserve_bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "an external reservation needs reserve_bytes");
    if (request->reserve_bytes && terms->parent_id)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a child draws on its parent's reservation, and cannot have its own");
    if (request->reserve_bytes && caller->guest.id)
        return error_new(STATUS_PERMISSION_DENIED,
                         "this token has a reservation already, on which all of its leases draw; "
                         "take a lease without reserve_bytes");
    terms->scope = caller_scope(caller);
    terms->reserve_bytes =
        round_up(request->reserve_bytes, call->dedup.device->backend->granule_bytes);
    terms->is_external = request->is_external;
    terms->limit_bytes = request->limit_bytes;
    TRY(take_key(call, request->key));
    TRY(take_token(call, request->token_hash));
    if (*request->tenant || !terms->parent_id)
        TRY(find_owner(caller, request->tenant, &terms->tenant));
    return copy_labels(request, &terms->labels);
}

/* ---- Repeats ---- */

/* Labels may arrive in any order, so retries are compared by the terms that they ask for. */
static void digest_arguments(struct dedup_call *dedup, SHA256_CTX *digest)
{
    const struct acquire_call *call = CONTAINER_OF(dedup, struct acquire_call, dedup);
    const struct lease_terms *terms = &call->terms;
    digest_number(digest, call->dedup.device->config.index);
    digest_text(digest, terms->tenant ? terms->tenant->name : "");
    digest_number(digest, terms->ttl);
    digest_number(digest, terms->reserve_bytes);
    digest_number(digest, terms->is_external);
    digest_number(digest, terms->limit_bytes);
    digest_number(digest, terms->parent_id);
    digest_text(digest, terms->key);
    SHA256_Update(digest, call->token_hash, sizeof call->token_hash);
    for (size_t i = 0; i < terms->labels->count; i++) {
        digest_text(digest, terms->labels->items[i].key);
        digest_text(digest, terms->labels->items[i].value);
    }
}

static void answer_without_running(struct dedup_call *dedup, gpupool_error *error, const void *memo,
                                   size_t memo_bytes)
{
    struct acquire_call *call = CONTAINER_OF(dedup, struct acquire_call, dedup);
    if (!error) {
        uint8_t *copy = reply_extend(&call->reply, memo_bytes);
        if (copy)
            memcpy(copy, memo, memo_bytes);
    }
    caller_finish(&dedup->caller, error, &call->reply);
    labels_drop(call->terms.labels);
    free(call);
}

/* ---- Granting ---- */

static gpupool_error *answer_with(struct acquire_call *call, const struct lease *lease)
{
    struct lease_info info = describe_lease(call->dedup.device, lease);
    call->add_lease(&call->reply, &info, call->dedup.caller.node);
    return dedup_commit(&call->dedup, &call->reply, call->reply.bytes, call->reply.size);
}

/* While the node drains it grants leases, so that names can be opened, but reserves nothing. */
static gpupool_error *acquire(struct acquire_call *call)
{
    const struct node *node = call->dedup.caller.node;
    struct ledger *ledger = &call->dedup.device->ledger;
    struct lease *lease = NULL;
    TRY(lease_find_by_key(ledger, &call->terms, &lease));
    if (node->is_stopping || (call->terms.reserve_bytes && !lease))
        TRY(node_require_running(node));
    if (lease) {
        lease_renew(ledger, lease);
        return answer_with(call, lease);
    }
    if (call->terms.reserve_bytes)
        TRY(device_reserve(call->dedup.device, call->terms, &lease));
    else
        TRY(lease_acquire(ledger, &call->terms, &lease));

    gpupool_error *error = answer_with(call, lease);
    if (error)
        lease_end(ledger, lease);
    else
        log_lease_granted(&ledger->config, lease);
    return error;
}

static gpupool_error *grant(struct job *job)
{
    struct acquire_call *call = CONTAINER_OF(job, struct acquire_call, job);
    struct ledger *ledger = &call->dedup.device->ledger;
    INVARIANT(holds_mutex(&call->dedup.device->lock));
    struct call_key key = dedup_call_key(&call->dedup);
    struct receipt *receipt = NULL;
    key.origin = call->dedup.caller.origin;
    TRY(receipt_prepare(ledger, &key, &receipt));
    gpupool_error *error = acquire(call);
    if (error)
        receipt_discard(receipt);
    else
        receipt_issue(ledger, receipt, (struct iovec){call->reply.bytes, call->reply.size});
    return error;
}

static void on_granted(struct job *job, gpupool_error *error)
{
    struct acquire_call *call = CONTAINER_OF(job, struct acquire_call, job);
    /* The ledger may share the labels by now. */
    device_enter(call->dedup.device);
    labels_drop(call->terms.labels);
    device_leave(call->dedup.device);
    dedup_finish(&call->dedup, error, &call->reply);
    free(call);
}

void node_acquire_lease(const struct caller *caller, const struct acquire_request *request)
{
    struct acquire_call *call = malloc(sizeof *call);
    if (!call) {
        caller_finish(caller, error_no_memory(), NULL);
        return;
    }
    *call = (struct acquire_call){
        .dedup = {.caller = *caller,
                  .digest_arguments = digest_arguments,
                  .answer_without_running = answer_without_running},
        .job = {.in_queue.tenant = caller->tenant, .run = grant, .done = on_granted},
        .add_lease = request->add_lease,
    };
    gpupool_error *error = make_terms(call, request);
    if (error) {
        answer_without_running(&call->dedup, error, NULL, 0);
        return;
    }
    if (!dedup_begin(&call->dedup, request->request_id))
        return;

    /* A reservation may need plans, which only the device's thread makes. */
    if (call->terms.reserve_bytes) {
        node_end_closed_mappings(caller->node);
        device_submit(call->dedup.device, &call->job);
        return;
    }
    device_enter(call->dedup.device);
    error = grant(&call->job);
    device_leave(call->dedup.device);
    on_granted(&call->job, error);
}
