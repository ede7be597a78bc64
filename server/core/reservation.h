/* Reservations: granting or refusing one, what it has drawn, and its end. model.h explains the
 * figures. */
#pragma once

#include "server/core/lease.h"

/* Gives 0 if the quota and the device could bear it as they are. */
gpupool_error *reservation_find_lacks(struct ledger *ledger, const struct lease_terms *terms,
                                      unsigned *out);
/* Records that they could not. */
gpupool_error *reservation_refuse(struct ledger *ledger, const struct lease_terms *terms,
                                  unsigned lacks);
/* What is unused of the extents that outlive a tenant's reservations. Were they free of charge, a
 * tiny named block from each of many reservations could take the whole device. */
uint64_t reservation_stranded_bytes(struct ledger *ledger, const struct tenant_account *account);
/* One that no lease has yet. Then it is begun, or else reviewed as one that has ended. */
gpupool_error *reservation_new(struct ledger *ledger, const struct tenant_account *account,
                               const struct lease_terms *terms, struct reservation **out);
void reservation_begin(struct ledger *ledger, struct reservation *reservation, struct lease *lease);
void reservation_end(struct ledger *ledger, struct reservation *reservation);
/* Brings the ledger's totals up to date, after any of its memory was drawn or came back. */
void reservation_review(struct ledger *ledger, struct reservation *reservation);
/* Takes one off the closing list. True if nothing is left of it but its addresses. */
bool reservation_close(struct reservation *reservation);
void reservation_free(struct ledger *ledger, struct reservation *reservation);
/* The first whose pool ends after an offset of the device heap's layout. */
struct reservation *reservation_from(struct ledger *ledger, uint64_t offset);

static inline struct holder_summary reservation_subject(const struct lease_terms *terms)
{
    return (struct holder_summary){0, terms->reserve_bytes, terms->labels, terms->tenant, 0};
}

static inline uint64_t reservation_drawn_bytes(const struct reservation *reservation)
{
    return reservation->pool.reserved_bytes + reservation->dedicated_bytes;
}

static inline uint64_t reservation_unbacked_bytes(const struct reservation *reservation)
{
    if (!reservation->lease)
        return 0;
    return subtract_floor(reservation->size_bytes, reservation_drawn_bytes(reservation));
}

static inline uint64_t reservation_undrawn_bytes(const struct reservation *reservation)
{
    return subtract_floor(reservation_unbacked_bytes(reservation), reservation->credited_bytes);
}

static inline uint64_t reservation_overrun_bytes(const struct reservation *reservation)
{
    return subtract_floor(reservation->report.used_bytes, reservation->size_bytes);
}
