/* Makes a call with a request_id take effect once, however often it arrives. The first such call
 * leaves a memo or an error, from which its repeats are answered. */
#pragma once

#include <openssl/sha.h>

#include "server/node/caller.h"

/* A member of the state of a call that may have a request_id. The operation sets the first four
 * fields, and the rest start as zero. */
struct dedup_call {
    struct caller caller;
    struct device *device; /* Whose journal gets the receipt. */
    /* Adds all the arguments to the digest, which tells a repeat from a reuse of the id. */
    void (*digest_arguments)(struct dedup_call *call, SHA256_CTX *digest);
    /* For a call that is not to run: ends it with the error, which it takes, or else from the
     * original's memo, and frees its state. */
    void (*answer_without_running)(struct dedup_call *call, gpupool_error *error, const void *memo,
                                   size_t memo_bytes);

    struct dedup_entry *entry; /* Of an original with an id. */
    void *memo;
    size_t memo_bytes;
    struct dedup_call *next_repeat;
};

void digest_number(SHA256_CTX *digest, uint64_t number);
void digest_text(SHA256_CTX *digest, const char *text);

/* True if the operation is to run, and to end with dedup_finish. Otherwise the call is answered
 * without running, now or when the original ends. It also counts the request against its tenant's
 * limit, since such a call may wait for the driver. */
bool dedup_begin(struct dedup_call *call, const char *request_id);

/* Copies the memo of a call that has done its work and made its reply. It fails if nobody will ever
 * see that reply. The operation then undoes the work and finishes with the error, so that a fence
 * does not report as made what is gone. */
gpupool_error *dedup_commit(struct dedup_call *call, const struct reply *reply, const void *memo,
                            size_t memo_bytes);

/* Ends the call and its repeats. It takes the error and the reply. */
void dedup_finish(struct dedup_call *call, gpupool_error *error, struct reply *reply);

/* For the receipt that the operation issues with its work. It has no session. */
struct call_key dedup_call_key(const struct dedup_call *call);

/* Takes over a receipt from before a restart, unless a newer one has its id. */
gpupool_error *dedup_restore(struct node *node, const struct call_key *key, enum status status,
                             struct iovec answer);
/* Whether a receipt tells that a call of the tenant's in that session and epoch succeeded. If so,
 * it adds the call's reply to `out`. */
bool dedup_recall(struct node *node, struct tenant *tenant, struct origin origin,
                  struct reply *out);

/* Forgets the ids that are too old. */
void dedup_expire(struct node *node, uint64_t now);
