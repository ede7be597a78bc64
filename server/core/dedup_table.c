#include "server/core/dedup_table.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"

static int compare_ids(const struct dedup_entry *a, const struct dedup_entry *b)
{
    return strcmp(a->id, b->id);
}

TREE_DEFINE(dedup_entries_by_id, dedup_entry, by_id, compare_ids)

void dedup_table_destroy(struct dedup_table *table)
{
    dedup_table_forget(table, UINT64_MAX);
}

static size_t answer_bytes(const struct dedup_entry *entry)
{
    if (entry->error)
        return strlen(entry->error->message);
    return entry->reply_bytes;
}

void dedup_table_forget(struct dedup_table *table, uint64_t now)
{
    while (!STAILQ_EMPTY(&table->finished)) {
        struct dedup_entry *oldest = STAILQ_FIRST(&table->finished);
        if (subtract_floor(now, oldest->finished_at) < REQUEST_MEMORY &&
            table->count < MAX_REQUESTS && table->answer_bytes < MAX_REQUEST_ANSWER_BYTES)
            return;
        STAILQ_REMOVE_HEAD(&table->finished, by_age);
        RB_REMOVE(dedup_entries_by_id, &table->by_id, oldest);
        SUBTRACT(table->count, 1);
        SUBTRACT(table->answer_bytes, answer_bytes(oldest));
        error_free(oldest->error);
        free(oldest->reply);
        free(oldest);
    }
}

gpupool_error *dedup_table_claim(struct dedup_table *table, const char *id,
                                 const uint8_t fingerprint[FINGERPRINT_BYTES], uint64_t now,
                                 struct dedup_entry **out, bool *out_is_new)
{
    dedup_table_forget(table, now);
    struct dedup_entry *entry = calloc(1, sizeof *entry);
    if (!entry)
        return error_no_memory();
    text_copy(entry->id, sizeof entry->id, id);
    memcpy(entry->fingerprint, fingerprint, FINGERPRINT_BYTES);

    struct dedup_entry *earlier = RB_INSERT(dedup_entries_by_id, &table->by_id, entry);
    if (!earlier) {
        table->count++;
        *out = entry;
        *out_is_new = true;
        return NULL;
    }
    free(entry);
    if (memcmp(earlier->fingerprint, fingerprint, FINGERPRINT_BYTES) != 0)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the request_id \"%s\" was used for a call with other arguments", id);
    *out = earlier;
    *out_is_new = false;
    return NULL;
}

const struct dedup_entry *dedup_table_find(struct dedup_table *table, const char *id)
{
    struct dedup_entry key;
    text_copy(key.id, sizeof key.id, id);
    return RB_FIND(dedup_entries_by_id, &table->by_id, &key);
}

void dedup_table_finish(struct dedup_table *table, struct dedup_entry *entry, gpupool_error *error,
                        void *reply, size_t reply_bytes, uint64_t now)
{
    INVARIANT(!entry->finished);
    entry->finished = true;
    entry->finished_at = now;
    entry->error = error;
    entry->reply = reply;
    entry->reply_bytes = reply_bytes;
    table->answer_bytes += answer_bytes(entry);
    if (STAILQ_EMPTY(&table->finished))
        STAILQ_INIT(&table->finished);
    STAILQ_INSERT_TAIL(&table->finished, entry, by_age);
}
