#include "server/core/receipts.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/tenant_account.h"

struct receipt {
    const struct call_key *key; /* Until it is issued. */
    struct tenant_account *account;
    uint64_t expires_at, answer_bytes;
    struct record record;
    STAILQ_ENTRY(receipt) in_account;
};

gpupool_error *receipt_prepare(struct ledger *ledger, const struct call_key *key,
                               struct receipt **out)
{
    struct tenant_account *account = NULL;
    *out = NULL;
    if (!ledger->journal || (!key->request_id && !key->origin.session_id))
        return NULL;
    TRY(account_require(ledger, key->tenant, &account));
    *out = malloc(sizeof **out);
    if (!*out)
        return error_no_memory();
    **out = (struct receipt){.key = key, .account = account};
    return NULL;
}

void receipt_discard(struct receipt *receipt)
{
    free(receipt);
}

static void drop_oldest(struct ledger *ledger, struct tenant_account *account)
{
    struct receipt *oldest = STAILQ_FIRST(&account->receipts);
    STAILQ_REMOVE_HEAD(&account->receipts, in_account);
    SUBTRACT(account->receipt_count, 1);
    SUBTRACT(account->receipt_bytes, oldest->answer_bytes);
    journal_erase(ledger->journal, &oldest->record);
    free(oldest);
}

static void issue(struct ledger *ledger, struct receipt *receipt, enum status status,
                  struct iovec answer, uint64_t lifetime)
{
    const struct call_key *key = receipt->key;
    struct tenant_account *account = receipt->account;
    while (account->receipt_count >= MAX_REQUESTS ||
           account->receipt_bytes >= MAX_REQUEST_ANSWER_BYTES)
        drop_oldest(ledger, account);
    receipt->key = NULL;
    receipt->expires_at = ledger->now + lifetime;
    receipt->answer_bytes = answer.iov_len;
    STAILQ_INSERT_TAIL(&account->receipts, receipt, in_account);
    account->receipt_count++;
    account->receipt_bytes += answer.iov_len;

    struct stored_receipt stored = {.serial = ++ledger->serial_count,
                                    .account = account->serial,
                                    .expires_at = receipt->expires_at,
                                    .session_id = key->origin.session_id,
                                    .epoch = key->origin.epoch,
                                    .status = status,
                                    .answer_bytes = (uint32_t)answer.iov_len};
    _Static_assert(sizeof stored.fingerprint == FINGERPRINT_BYTES, "it has to fit");
    const char *request_id = key->request_id ? key->request_id : "";
    if (key->request_id)
        memcpy(stored.fingerprint, key->fingerprint, sizeof stored.fingerprint);
    const struct iovec parts[] = {
        {&stored, sizeof stored}, answer, {(char *)request_id, strlen(request_id) + 1}};
    journal_write(ledger->journal, &receipt->record, RECORD_RECEIPT, parts, COUNT_OF(parts));
}

void receipt_issue(struct ledger *ledger, struct receipt *receipt, struct iovec answer)
{
    if (receipt)
        issue(ledger, receipt, STATUS_OK, answer, REQUEST_MEMORY);
}

gpupool_error *receipt_add(struct ledger *ledger, const struct call_key *key, enum status status,
                           struct iovec answer, uint64_t lifetime)
{
    struct receipt *receipt = NULL;
    TRY(receipt_prepare(ledger, key, &receipt));
    if (receipt)
        issue(ledger, receipt, status, answer, lifetime);
    return NULL;
}

void receipts_expire(struct ledger *ledger)
{
    for (struct tenant_account *account = SLIST_FIRST(&ledger->accounts); account;
         account = SLIST_NEXT(account, in_ledger))
        while (account->receipt_count &&
               STAILQ_FIRST(&account->receipts)->expires_at <= ledger->now)
            drop_oldest(ledger, account);
}

void receipts_clear(struct ledger *ledger, struct tenant_account *account)
{
    while (account->receipt_count)
        drop_oldest(ledger, account);
}
