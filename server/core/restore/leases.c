#include "server/core/restore/leases.h"

static bool is_possible_size(const struct ledger *ledger, uint64_t size_bytes)
{
    return size_bytes > 0 && size_bytes % ledger->config.granule_bytes == 0 &&
           size_bytes <= ledger_layout_bytes(&ledger->config, HEAP_DEVICE);
}

static gpupool_error *restore_reservation(struct restore *restore, struct reference *reference)
{
    const struct stored_reservation *stored = reference->record.bytes;
    struct tenant_account *account = NULL;
    struct reservation *reservation = NULL;
    if (!is_possible_size(restore->ledger, stored->size_bytes))
        return saved_damage("a reservation has an impossible size");
    TRY(restore_account(restore, stored->account, true, &account));
    struct lease_terms terms = {.tenant = account->tenant,
                                .reserve_bytes = stored->size_bytes,
                                .pool_key = stored->pool_key,
                                .is_external = stored->is_external};
    TRY(restore->memory.adopt_addresses(restore->memory.state, &terms));
    TRY(reservation_new(restore->ledger, account, &terms, &reservation));
    reservation->report_sequence = stored->report_sequence;
    reservation->was_measured = stored->was_measured;
    reservation->has_overrun = stored->has_overrun;
    record_reservation(restore->ledger, reservation);
    reference->thing = reservation;
    return NULL;
}

static gpupool_error *give_reservation(struct restore *restore, struct lease *lease,
                                       uint64_t serial)
{
    const struct reference *reference = restore_find(restore, RECORD_RESERVATION, serial);
    struct reservation *reservation = reference ? reference->thing : NULL;
    if (!reservation || reservation->lease || reservation->account != lease->account ||
        lease->parent)
        return saved_damage("a lease has a reservation that is not its own");
    reservation_begin(restore->ledger, reservation, lease);
    return NULL;
}

static gpupool_error *restore_lease(struct restore *restore, struct reference *reference)
{
    struct ledger *ledger = restore->ledger;
    const struct stored_lease *stored = reference->record.bytes;
    struct record_tail tail = record_tail_of(reference->record, sizeof *stored);
    struct tenant_account *account = NULL;
    struct lease *lease = NULL;
    if (!restore_is_own_id(restore, stored->id) || lease_find(ledger, ALL_TENANTS, stored->id) ||
        stored->ttl == 0 || stored->ttl > MAX_TTL)
        return saved_damage("a lease has an impossible id or TTL");
    TRY(restore_account(restore, stored->account, true, &account));
    const struct lease *parent =
        lease_find(ledger, tenant_scope(account->tenant), stored->parent_id);
    if (stored->parent_id && (!parent || parent->parent))
        return saved_damage("a lease has no parent");
    if (stored->has_token && (!stored->reservation || stored->limit_bytes))
        return saved_damage("a lease with a token has impossible terms");

    struct lease_terms terms = {.tenant = account->tenant,
                                .key = record_take_text(&tail, MAX_LEASE_KEY_BYTES),
                                .token_hash = stored->has_token ? stored->token_hash : NULL,
                                .ttl = stored->ttl,
                                .limit_bytes = stored->limit_bytes,
                                .parent_id = stored->parent_id,
                                .id = stored->id};
    if (*terms.key && parent)
        return saved_damage("a child has a key");
    TRY(restore_labels(&tail, &terms.labels));
    gpupool_error *error = lease_acquire(ledger, &terms, &lease);
    labels_drop(terms.labels);
    if (error_is(error, STATUS_WRONG_STATE)) {
        error_free(error);
        return saved_damage("two leases have one key or one token");
    }
    TRY(error);
    if (stored->reservation)
        TRY(give_reservation(restore, lease, stored->reservation));
    lease->created_at = stored->created_at;
    record_lease(ledger, lease);
    reference->thing = lease;
    return NULL;
}

/* A reservation was made before its lease, and a parent before its children. */
gpupool_error *restore_leases(struct restore *restore)
{
    gpupool_error *error = NULL;
    for (size_t i = 0; i < restore->reference_count && !error; i++) {
        struct reference *reference = &restore->references[i];
        if (reference->kind == RECORD_RESERVATION)
            error = restore_reservation(restore, reference);
        else if (reference->kind == RECORD_LEASE)
            error = restore_lease(restore, reference);
    }
    /* Those that no lease has taken begin to close. */
    for (struct reservation *own = reservation_from(restore->ledger, 0); own;
         own = reservation_from(restore->ledger, span_end(own->offsets)))
        reservation_review(restore->ledger, own);
    return error;
}
