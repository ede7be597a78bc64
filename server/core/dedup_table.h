/* Remembers the answers to calls that carried a request_id, so that a retry creates nothing. */
#pragma once

#include <sys/queue.h>

#include "common/error.h"
#include "common/limits.h"
#include "common/tree.h"

#define REQUEST_MEMORY (60 * SECOND)
#define MAX_REQUESTS 131072
#define MAX_REQUEST_ANSWER_BYTES (64 * MIB)

enum { FINGERPRINT_BYTES = 32 };

struct dedup_entry {
    char id[MAX_REQUEST_ID_BYTES + 1];
    uint8_t fingerprint[FINGERPRINT_BYTES]; /* Of the method and its arguments. */
    void *waiters;                          /* The caller's list of duplicates. */

    bool finished;
    uint64_t finished_at;
    gpupool_error *error; /* The answer is this, or else the reply. */
    void *reply;
    size_t reply_bytes;

    RB_ENTRY(dedup_entry) by_id;
    STAILQ_ENTRY(dedup_entry) by_age;
};

/* All zero is empty. */
struct dedup_table {
    RB_HEAD(dedup_entries_by_id, dedup_entry) by_id;
    STAILQ_HEAD(, dedup_entry) finished;
    size_t count;
    uint64_t answer_bytes;
};

/* Every request must have finished. */
void dedup_table_destroy(struct dedup_table *table);

/* Finds the id's entry, or claims it for the caller, who must then finish it. */
gpupool_error *dedup_table_claim(struct dedup_table *table, const char *id,
                                 const uint8_t fingerprint[FINGERPRINT_BYTES], uint64_t now,
                                 struct dedup_entry **out, bool *out_is_new);

/* NULL if the table has no such id. */
const struct dedup_entry *dedup_table_find(struct dedup_table *table, const char *id);

/* Takes the error or the reply, which is from malloc. The entry lasts until the next claim or
 * dedup_table_forget at least. */
void dedup_table_finish(struct dedup_table *table, struct dedup_entry *entry, gpupool_error *error,
                        void *reply, size_t reply_bytes, uint64_t now);

/* Drops the finished entries that are too old, and the oldest while the table is full. */
void dedup_table_forget(struct dedup_table *table, uint64_t now);
