#include "server/node/dedup.h"

#include <stdio.h>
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
    digest_number(&digest, call->caller.guest.id);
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

struct call_key dedup_call_key(const struct dedup_call *call)
{
    struct call_key key = {.tenant = call->caller.tenant};
    if (call->entry) {
        key.request_id = call->entry->id;
        key.fingerprint = call->entry->fingerprint;
    }
    return key;
}

/* A refusal changed nothing, so without memory for its receipt a retry may just as well run. */
static void keep_refusal(const struct dedup_call *call, const gpupool_error *error)
{
    if (!call->device->config.deposits)
        return;
    struct call_key key = dedup_call_key(call);
    struct iovec message = {(char *)error->message, strlen(error->message)};
    error_free(
        receipt_add(device_enter(call->device), &key, error->status, message, REQUEST_MEMORY));
    device_leave(call->device);
}

void dedup_finish(struct dedup_call *call, gpupool_error *error, struct reply *reply)
{
    if (call->entry && error)
        keep_refusal(call, error);
    if (call->entry && error)
        remember(call, error_copy(error));
    else if (call->entry)
        remember(call, NULL);
    caller_finish(&call->caller, error, reply);
}

/* ---- After a restart ---- */

struct session_call_id {
    char text[MAX_REQUEST_ID_BYTES + 1];
};

/* It is not UTF-8, so it is no client's request id. */
static struct session_call_id id_of(struct origin origin)
{
    struct session_call_id id;
    (void)snprintf(id.text, sizeof id.text, "\xFF %" PRIu64 ".%" PRIu64, origin.session_id,
                   origin.epoch);
    return id;
}

static gpupool_error *restore_entry(const struct call_key *key, const char *id, enum status status,
                                    struct iovec answer)
{
    struct dedup_table *table = &key->tenant->dedup_table;
    if (dedup_table_find(table, id))
        return NULL;
    void *memo = status == STATUS_OK ? malloc(answer.iov_len + 1) : NULL;
    if (status == STATUS_OK && !memo)
        return error_no_memory();
    struct dedup_entry *entry = NULL;
    uint64_t now = lease_clock_now();
    gpupool_error *error =
        dedup_table_claim(table, id, key->fingerprint, now, &entry, &(bool){false});
    if (error)
        free(memo);
    else if (memo)
        dedup_table_finish(table, entry, NULL, memcpy(memo, answer.iov_base, answer.iov_len),
                           answer.iov_len, now);
    else
        dedup_table_finish(
            table, entry,
            error_new(status, "%.*s", (int)answer.iov_len, (const char *)answer.iov_base), NULL, 0,
            now);
    return error;
}

/* They come newest first, and a table that is full would drop those for older ones. */
static bool is_full(const struct dedup_table *table)
{
    return table->count + 2 >= MAX_REQUESTS || table->answer_bytes >= MAX_REQUEST_ANSWER_BYTES;
}

gpupool_error *dedup_restore(struct node *node, const struct call_key *key, enum status status,
                             struct iovec answer)
{
    gpupool_error *error = NULL;
    uv_mutex_lock(&node->dedup_lock);
    bool has_room = !is_full(&key->tenant->dedup_table);
    if (has_room && key->request_id)
        error = restore_entry(key, key->request_id, status, answer);
    if (has_room && !error && key->origin.session_id)
        error = restore_entry(key, id_of(key->origin).text, status, answer);
    uv_mutex_unlock(&node->dedup_lock);
    return error;
}

bool dedup_recall(struct node *node, struct tenant *tenant, struct origin origin, struct reply *out)
{
    uv_mutex_lock(&node->dedup_lock);
    const struct dedup_entry *entry = dedup_table_find(&tenant->dedup_table, id_of(origin).text);
    bool has_succeeded = entry && !entry->error;
    uint8_t *copy = has_succeeded ? reply_extend(out, entry->reply_bytes) : NULL;
    if (copy)
        memcpy(copy, entry->reply, entry->reply_bytes);
    uv_mutex_unlock(&node->dedup_lock);
    return has_succeeded;
}

void dedup_expire(struct node *node, uint64_t now)
{
    uv_mutex_lock(&node->dedup_lock);
    for (struct tenant *tenant = access_tenants(node->access); tenant; tenant = tenant->next)
        dedup_table_forget(&tenant->dedup_table, now);
    uv_mutex_unlock(&node->dedup_lock);
}
