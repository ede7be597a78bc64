/* What the steps of a restore share. */
#pragma once

#include "server/core/restore/restore.h"

/* What a serial of the old journal stands for. */
struct reference {
    uint64_t serial;
    enum record_kind kind;
    struct saved_record record;
    void *thing; /* Once it is restored. */
};

struct restore {
    struct ledger *ledger;
    const struct saved *saved;
    struct tenant_hooks tenants;
    struct memory_hooks memory;
    struct losses losses;
    struct plan excess;

    struct reference *references; /* By serial, and so in the order in which things were made. */
    size_t reference_count;
    /* The shared allocations, which may turn out to have no owner left. */
    struct allocation **shared;
    size_t shared_count;
};

gpupool_error *restore_index_serials(struct restore *restore);
/* NULL if there is none of that kind. */
struct reference *restore_find(const struct restore *restore, enum record_kind kind,
                               uint64_t serial);

/* An account is restored when something needs it. *out is NULL only if it is not needed, and its
 * tenant is gone. */
gpupool_error *restore_account(struct restore *restore, uint64_t serial, bool is_needed,
                               struct tenant_account **out);

/* Takes the rest of a record. The caller drops them. */
gpupool_error *restore_labels(struct record_tail *tail, struct labels **out);

/* Whether this device could have given that id. */
bool restore_is_own_id(const struct restore *restore, uint64_t id);
/* A time of the old daemon's lease clock, on this one's. The past becomes the present. */
uint64_t restore_time(const struct restore *restore, uint64_t time);

/* A position in a list, and what it is sorted by. */
struct ranked {
    uint64_t rank;
    size_t index;
};

void ranked_sort(struct ranked *items, size_t count);
