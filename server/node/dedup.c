#include "server/node/dedup.h"

#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "server/base/clock.h"
#include "server/base/field_checks.h"
#include "server/node/node.h"

void digest_number(SHA256_CTX *digest, uint64_t number)
{
    SHA256_Update(digest, &number, sizeof number);
}

void digest_text(SHA256_CTX *digest, const char *text)
{
    SHA256_Update(digest, text, strlen(text) + 1);
}

static void take_fingerprint(struct dedup_call *call, uint8_t out[FINGERPRINT_BYTES])
{
    SHA256_CTX digest;
    SHA256_Init(&digest);
    digest_number(&digest, call->caller.operation);
    call->digest_arguments(call, &digest);
    SHA256_Final(out, &digest);
}

static void answer_repeat(struct dedup_call *repeat, const struct dedup_entry *entry)
{
    INVARIANT(holds_mutex(&repeat->caller.node->dedup_lock) && entry->finished);
    if (entry->error)
        repeat->answer_without_running(repeat, error_copy(entry->error), NULL, 0);
    else
        repeat->answer_without_running(repeat, NULL, entry->reply, entry->reply_bytes);
}

/* A repeat is no longer its caller's once this has succeeded. */
static gpupool_error *claim(struct dedup_call *call, const char *request_id, bool *out_is_original)
{
    struct node *node = call->caller.node;
    uint8_t fingerprint[FINGERPRINT_BYTES];
    TRY(check_text("the request_id", request_id, MAX_REQUEST_ID_BYTES));
    take_fingerprint(call, fingerprint);

    struct dedup_entry *entry = NULL;
    INVARIANT(!node_has_device_locked(node));
    uv_mutex_lock(&node->dedup_lock);
    gpupool_error *error =
        dedup_table_claim(&call->caller.tenant->dedup_table, request_id, fingerprint,
                          lease_clock_now(), &entry, out_is_original);
    if (error) {
        *out_is_original = false;
    } else if (*out_is_original) {
        call->entry = entry;
    } else if (entry->finished) {
        answer_repeat(call, entry);
    } else {
        call->next_repeat = entry->waiters;
        entry->waiters = call;
    }
    uv_mutex_unlock(&node->dedup_lock);
    return error;
}

static gpupool_error *count_request(const struct caller *caller)
{
    uint64_t kept_bytes =
        caller->transport->count_request(caller->call, &caller->tenant->kept_request_bytes);
    if (kept_bytes > MAX_KEPT_REQUEST_BYTES)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the requests in progress take over %s, the limit for a tenant",
                         format_size(MAX_KEPT_REQUEST_BYTES).text);
    return NULL;
}

bool dedup_begin(struct dedup_call *call, const char *request_id)
{
    bool is_original = true;
    gpupool_error *error = count_request(&call->caller);
    if (!error && *request_id)
        error = claim(call, request_id, &is_original);
    if (error) {
        call->answer_without_running(call, error, NULL, 0);
        return false;
    }
    return is_original;
}

gpupool_error *dedup_commit(struct dedup_call *call, const struct reply *reply, const void *memo,
                            size_t memo_bytes)
{
    INVARIANT(!call->memo);
    if (reply->lacks_memory)
        return error_no_memory();
    /* With an id, a retry may still come for the reply of a call that was cancelled. */
    if (!call->entry)
        return caller_check_cancelled(&call->caller);
    call->memo = malloc(memo_bytes);
    if (!call->memo)
        return error_no_memory();
    memcpy(call->memo, memo, memo_bytes);
    call->memo_bytes = memo_bytes;
    return NULL;
}

/* Takes the error and the call's memo. */
static void remember(struct dedup_call *call, gpupool_error *error)
{
    struct node *node = call->caller.node;
    struct dedup_entry *entry = call->entry;
    INVARIANT(!entry->finished);
    INVARIANT((error == NULL) == (call->memo != NULL));
    uv_mutex_lock(&node->dedup_lock);
    dedup_table_finish(&call->caller.tenant->dedup_table, entry, error, call->memo,
                       call->memo_bytes, lease_clock_now());
    while (entry->waiters) {
        struct dedup_call *repeat = entry->waiters;
        entry->waiters = repeat->next_repeat;
        answer_repeat(repeat, entry);
    }
    uv_mutex_unlock(&node->dedup_lock);
}

void dedup_finish(struct dedup_call *call, gpupool_error *error, struct reply *reply)
{
    if (call->entry && error)
        remember(call, error_copy(error));
    else if (call->entry)
        remember(call, NULL);
    caller_finish(&call->caller, error, reply);
}

void dedup_expire(struct node *node, uint64_t now)
{
    uv_mutex_lock(&node->dedup_lock);
    for (struct tenant *tenant = access_tenants(node->access); tenant; tenant = tenant->next)
        dedup_table_forget(&tenant->dedup_table, now);
    uv_mutex_unlock(&node->dedup_lock);
}
