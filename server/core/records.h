/* Writes what a ledger's journal says of each live thing. Whatever changes a field that a record
 * has calls its function again, and whatever ends the thing calls journal_erase. They do nothing
 * in a ledger without a journal, and cannot fail. server/journal/records.h has the format. */
#pragma once

#include "server/core/model.h"

void record_account(struct ledger *ledger, struct tenant_account *account);
void record_reservation(struct ledger *ledger, struct reservation *reservation);
void record_lease(struct ledger *ledger, struct lease *lease);
void record_extent(struct ledger *ledger, struct record *record, const struct pool *pool,
                   const struct span *where, uint64_t key);
void record_allocation(struct ledger *ledger, struct allocation *allocation);
void record_hold(struct ledger *ledger, struct hold *hold);
void record_mapping(struct ledger *ledger, struct mapping *mapping);
void record_name(struct ledger *ledger, struct name *name);
void record_name_use(struct ledger *ledger, struct name *name);
void record_namespace(struct ledger *ledger, struct cache_namespace *name_space);
/* The exception: it is false without host memory, and then the entry cannot be stored. */
bool record_entry(struct ledger *ledger, struct cache_entry *entry);

/* Makes all changes since the last call count, with the counters, in one step. It comes before the
 * device's lock is dropped, so nobody can have seen what a restart would not bring back. */
void ledger_commit_records(struct ledger *ledger);
