#include "server/core/tenant_account.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/units.h"
#include "server/core/internal.h"
#include "server/core/records.h"

struct tenant_account *account_find(const struct ledger *ledger, const struct tenant *tenant)
{
    struct tenant_account key;
    key.tenant = (struct tenant *)tenant;
    return RB_FIND(accounts_by_tenant, (struct accounts_by_tenant *)&ledger->accounts_by_tenant,
                   &key);
}

struct tenant_account *account_first_in(const struct ledger *ledger, struct scope scope)
{
    return scope.tenant ? account_find(ledger, scope.tenant) : SLIST_FIRST(&ledger->accounts);
}

struct tenant_account *account_next_in(const struct tenant_account *account, struct scope scope)
{
    return scope.tenant ? NULL : SLIST_NEXT(account, in_ledger);
}

gpupool_error *account_require(struct ledger *ledger, struct tenant *tenant,
                               struct tenant_account **out)
{
    struct tenant_account *account = account_find(ledger, tenant);
    if (!account) {
        account = malloc(sizeof *account + MAX_EVENTS * sizeof *account->events);
        if (!account)
            return error_no_memory();
        *account = (struct tenant_account){.tenant = tenant, .serial = ++ledger->serial_count};
        STAILQ_INIT(&account->receipts);
        SLIST_INSERT_HEAD(&ledger->accounts, account, in_ledger);
        RB_INSERT(accounts_by_tenant, &ledger->accounts_by_tenant, account);
        record_account(ledger, account);
    }
    *out = account;
    return NULL;
}

static gpupool_error *refuse(struct ledger *ledger, struct tenant_account *account,
                             struct holder_summary subject, gpupool_error *error)
{
    account->num_quota_refusals++;
    record_account(ledger, account);
    ledger->activity.num_quota_refusals++;
    return event_record(ledger, EVENT_REFUSED, subject, HEAP_DEVICE, error);
}

bool account_has_quota(const struct tenant_account *account, uint64_t bytes)
{
    /* A quota that was lowered below the use does not take back what is reserved. */
    uint64_t quota = account->tenant->quota_bytes;
    return bytes == 0 || quota == NO_QUOTA || range_fits(account->used_bytes, bytes, quota);
}

gpupool_error *account_refuse(struct ledger *ledger, struct tenant_account *account,
                              struct holder_summary subject, uint64_t bytes)
{
    char holders[DESCRIBED_HOLDERS_BYTES];
    ledger_describe_holders(ledger, holder_scope(subject), HEAP_DEVICE, holders, sizeof holders);
    gpupool_error *bare = error_new(
        STATUS_QUOTA_EXCEEDED,
        "%s more would pass the quota of tenant \"%s\" on device %u: it uses %s of %s, names and "
        "reservations included%s",
        format_size(bytes).text, account->tenant->name, ledger->config.device_index,
        format_size(account->used_bytes).text, format_size(account->tenant->quota_bytes).text,
        holders);
    gpupool_error *error = unheld_names_explain(ledger, tenant_scope(account->tenant), HEAP_DEVICE,
                                                account->unheld_bytes[HEAP_DEVICE], bare);
    error_free(bare);
    return refuse(ledger, account, subject, error);
}

/* `bound` is the lease whose limit it is: this one or its parent. */
static gpupool_error *check_bound(struct ledger *ledger, const struct lease *lease,
                                  const struct lease *bound, uint64_t bytes)
{
    if (!bound->limit_bytes || range_fits(bound->held_bytes, bytes, bound->limit_bytes))
        return NULL;
    return refuse(ledger, lease->account, holder_of(lease, bytes),
                  error_new(STATUS_QUOTA_EXCEEDED,
                            "%s more would pass the limit of lease %" PRIu64 ": it holds %s of %s",
                            format_size(bytes).text, bound->id, format_size(bound->held_bytes).text,
                            format_size(bound->limit_bytes).text));
}

gpupool_error *lease_check_limit(struct ledger *ledger, struct lease *lease, uint64_t bytes)
{
    for (const struct lease *bound = lease; bound; bound = bound->parent)
        TRY(check_bound(ledger, lease, bound, bytes));
    return NULL;
}

gpupool_error *lease_refuse_beyond_reservation(struct ledger *ledger, const struct lease *lease,
                                               uint64_t bytes)
{
    const struct reservation *own = lease->reservation;
    char holders[DESCRIBED_HOLDERS_BYTES], cuda[96] = "";
    ledger_describe_holders(ledger, holder_scope(holder_of(lease, 0)), HEAP_DEVICE, holders,
                            sizeof holders);
    if (own->report.own_bytes)
        (void)snprintf(cuda, sizeof cuda, ", and %s is taken through CUDA",
                       format_size(own->report.own_bytes).text);
    return refuse(ledger, lease->account, holder_of(lease, bytes),
                  error_new(STATUS_QUOTA_EXCEEDED,
                            "%s more does not fit in the %s that lease %" PRIu64
                            " is limited to: %s is allocated, its own names included%s%s",
                            format_size(bytes).text, format_size(own->size_bytes).text,
                            own->lease->id, format_size(own->active_bytes).text, cuda, holders));
}

static bool is_held_by_family(struct lease *head, const struct allocation *allocation)
{
    if (allocation->shared_owners)
        return family_has_hold(head, allocation->id);
    return head_of(allocation->lease) == head;
}

gpupool_error *lease_check_hold(struct ledger *ledger, struct lease *lease,
                                const struct allocation *allocation)
{
    struct lease *head = head_of(lease);
    uint64_t bytes = usage_of(allocation).active_bytes;
    if (lease != head)
        TRY(check_bound(ledger, lease, lease, bytes));
    if (is_held_by_family(head, allocation))
        return NULL;
    return check_bound(ledger, lease, head, bytes);
}
