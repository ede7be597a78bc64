/* Tenants' accounts on a device, their quotas, and leases' limits. */
#pragma once

#include "server/core/model.h"

/* NULL if the tenant has never had anything here. */
struct tenant_account *account_find(const struct ledger *ledger, const struct tenant *tenant);
gpupool_error *account_require(struct ledger *ledger, struct tenant *tenant,
                               struct tenant_account **out);
/* Whether that many more bytes stay within the tenant's quota. */
bool account_has_quota(const struct tenant_account *account, uint64_t bytes);
/* Records that they do not. */
gpupool_error *account_refuse(struct ledger *ledger, struct tenant_account *account,
                              struct holder_summary subject, uint64_t bytes);
/* Records a refusal if they would pass the limit of the lease or its parent. */
gpupool_error *lease_check_limit(struct ledger *ledger, struct lease *lease, uint64_t bytes);
/* The same for a new hold, which adds nothing to a parent if the family holds that already. */
gpupool_error *lease_check_hold(struct ledger *ledger, struct lease *lease,
                                const struct allocation *allocation);
/* For a confined family, which has found no room in its reservation. */
gpupool_error *lease_refuse_beyond_reservation(struct ledger *ledger, const struct lease *lease,
                                               uint64_t bytes);

/* The accounts that a scope includes. */
struct tenant_account *account_first_in(const struct ledger *ledger, struct scope scope);
struct tenant_account *account_next_in(const struct tenant_account *account, struct scope scope);
#define FOR_EACH_ACCOUNT(account, ledger, scope) \
    for (struct tenant_account *account = account_first_in(ledger, scope); account; \
         account = account_next_in(account, scope))
