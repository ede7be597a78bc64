/* Names: a lease writes one as a draft and seals it, and then other leases can open it. */
#pragma once

#include "server/core/model.h"

struct name *name_find(struct tenant_account *account, const char *text);
struct name *name_after(struct ledger *ledger, struct scope scope, uint64_t id);
/* Gives a sealed name, which the lease then holds, or one that the lease is to write. NOT_FOUND if
 * there is neither, which waiting may cure. */
gpupool_error *name_open(struct ledger *ledger, struct lease *lease, const char *text,
                         bool may_create, struct name **out);

struct name_contents {
    const uint64_t *allocation_ids;
    size_t count;
    const void *metadata;
    size_t metadata_bytes;
    uint64_t linger;
    bool is_kept, is_evictable;
};

gpupool_error *name_seal(struct ledger *ledger, struct lease *lease, const char *text,
                         const struct name_contents *contents);
/* The two steps of those, without their checks, for a restore. The first copies the model, whose id
 * and text must be unused. The second seals it with the shared allocations that `find` gives. */
typedef gpupool_error *allocation_finder(struct ledger *ledger, const struct name *name,
                                         uint64_t id, struct allocation **out);
gpupool_error *name_add(struct ledger *ledger, const struct name *model, struct name **out);
gpupool_error *name_fill(struct ledger *ledger, struct name *name,
                         const struct name_contents *contents, allocation_finder *find);

void name_delete(struct ledger *ledger, struct name *name);
/* After its hold_count has changed. Its linger counts from the last time that it `was_used`. */
void name_review(struct ledger *ledger, struct name *name, bool was_used);
/* After a mapping of one of its allocations has ended. */
void name_note_unmapping(struct ledger *ledger, struct name *name);

/* Whether deleting it would free its memory, and disturb nobody. */
static inline bool name_is_unused(const struct name *name)
{
    return !name->writer && !name->hold_count && !name->mapping_count;
}

static inline uint64_t name_active_bytes(const struct name *name)
{
    uint64_t bytes = 0;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        bytes += name->heap_usages[heap].bytes;
    return bytes;
}

static inline void *name_metadata(const struct name *name)
{
    return name->allocations + name->count;
}
