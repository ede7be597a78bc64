/* Receipts: the answers that a retry must still get after a restart.
 *
 * The daemon remembers answers elsewhere, by request id and by session, but only once the device's
 * lock is dropped. A receipt goes into the journal together with what its call did, so a restart
 * finds both or neither. Nothing reads it before then. They have the limits of dedup_table.h. */
#pragma once

#include "server/core/model.h"

/* What a retry would ask by. It has a request id, or a session, or both, or neither. */
struct call_key {
    struct tenant *tenant;
    const char *request_id;     /* Or NULL. */
    const uint8_t *fingerprint; /* With the request id. */
    struct origin origin;
};

struct receipt;

/* Comes before the call's work, so that nothing can fail after that. The key must last until the
 * receipt is issued or discarded. *out is NULL if none is needed, which the next two take. */
gpupool_error *receipt_prepare(struct ledger *ledger, const struct call_key *key,
                               struct receipt **out);
void receipt_issue(struct ledger *ledger, struct receipt *receipt, struct iovec answer);
void receipt_discard(struct receipt *receipt);

/* Both steps, for a call that is over. For a refusal, the answer is its message. */
gpupool_error *receipt_add(struct ledger *ledger, const struct call_key *key, enum status status,
                           struct iovec answer, uint64_t lifetime);

void receipts_expire(struct ledger *ledger);
void receipts_clear(struct ledger *ledger, struct tenant_account *account);
