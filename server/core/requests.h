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

struct request {
    char id[MAX_REQUEST_ID_BYTES + 1];
    uint8_t fingerprint[FINGERPRINT_BYTES]; /* Of the method and its arguments. */
    void *waiters;                          /* The caller's list of duplicates. */

    bool finished;
    uint64_t finished_at;
    gpupool_error *error; /* The answer is this, or else the reply. */
    void *reply;
    size_t reply_bytes;

    RB_ENTRY(request) by_id;
    STAILQ_ENTRY(request) by_age;
};

/* All zero is empty. */
struct requests {
    RB_HEAD(requests_by_id, request) by_id;
    STAILQ_HEAD(, request) finished;
    size_t count;
    uint64_t answer_bytes;
};

/* Every request must have finished. */
void requests_destroy(struct requests *requests);

/* Finds the id's entry, or claims it for the caller, who must then finish it. */
gpupool_error *requests_claim(struct requests *requests, const char *id,
                              const uint8_t fingerprint[FINGERPRINT_BYTES], uint64_t now,
                              struct request **out, bool *out_is_new);

/* Takes the error or the reply, which is from malloc. The entry lasts until the next claim or
 * requests_forget at least. */
void requests_finish(struct requests *requests, struct request *request, gpupool_error *error,
                     void *reply, size_t reply_bytes, uint64_t now);

/* Drops the finished entries that are too old, and the oldest while the table is full. */
void requests_forget(struct requests *requests, uint64_t now);
