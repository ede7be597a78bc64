#include "tests/fuzz/rich_journal.h"

#include <string.h>

#include "server/core/model.h"

#define ID(number) ((uint64_t)(number)*ID_SLOTS + RICH_ID_SLOT)

/* The serials. */
enum {
    TENANT_A = 1,
    TENANT_B,
    IDLE_TENANT,
    POOLED,
    EXTERNAL,
    ENDED,
    PARENT,
    CHILD,
    PLAIN_LEASE,
    JOB,
    HELD_NAME,
    LINGERING_NAME,
    EMPTY_NAME,
    DRAFT_NAME,
    ANSWER,
    REFUSAL,
    ENDED_LEASE, /* It has no record. */
    NAMESPACE_OF_A,
    NAMESPACE_OF_B,
    CLEARED_NAMESPACE, /* Nor has this. */
    FIRST_ENTRY,
};

/* The allocations. */
enum {
    SMALL = 100,
    LARGE,
    DRAWING,
    MANAGED,
    UNRECLAIMED,
    SHARED,
    SEALED,
    STRANDED,
    MAPPED,
    ORPHANED,
    WRAPPED,
};

static struct drafts *drafts;

static void append(const void *bytes, size_t size)
{
    struct draft *last = &drafts->items[drafts->count - 1];
    memcpy((char *)last->words + last->size, bytes, size);
    last->size += size;
}

/* `texts` is a literal, whose own NUL ends the last of them. */
#define APPEND_TEXTS(texts) append(texts, sizeof texts)
#define ADD(record_kind, type, ...) \
    (drafts->items[drafts->count++].kind = (record_kind), \
     append(&(struct type){__VA_ARGS__}, sizeof(struct type)))

static uint64_t large_arena(uint64_t budget_bytes)
{
    return pool_address_bytes(budget_bytes, RICH_GRANULE_BYTES) / ARENA_COUNT;
}

static void add_leases(void)
{
    ADD(RECORD_ACCOUNT, stored_account, TENANT_A, 2);
    APPEND_TEXTS("a");
    ADD(RECORD_ACCOUNT, stored_account, TENANT_B, 0);
    APPEND_TEXTS("b");
    ADD(RECORD_ACCOUNT, stored_account, IDLE_TENANT, 1);
    APPEND_TEXTS("c");
    ADD(RECORD_RESERVATION, stored_reservation, POOLED, TENANT_A, .size_bytes = 16 * MIB);
    ADD(RECORD_RESERVATION, stored_reservation, EXTERNAL, TENANT_B, .size_bytes = 8 * MIB,
        .report_sequence = 5, .is_external = true, .was_measured = true);
    ADD(RECORD_RESERVATION, stored_reservation, ENDED, TENANT_A, .size_bytes = 8 * MIB);
    ADD(RECORD_LEASE, stored_lease, PARENT, TENANT_A, POOLED, ID(PARENT), .ttl = SECOND,
        .limit_bytes = 32 * MIB);
    APPEND_TEXTS("the key\0job\0train\0team\0x");
    ADD(RECORD_LEASE, stored_lease, CHILD, TENANT_A, 0, ID(CHILD), ID(PARENT), .ttl = SECOND,
        .limit_bytes = 8 * MIB);
    APPEND_TEXTS("");
    ADD(RECORD_LEASE, stored_lease, PLAIN_LEASE, TENANT_A, 0, ID(PLAIN_LEASE), .ttl = MINUTE);
    APPEND_TEXTS("the kez");
    ADD(RECORD_LEASE, stored_lease, JOB, TENANT_B, EXTERNAL, ID(JOB), .ttl = HOUR,
        .token_hash = {1, 2, 3}, .has_token = true);
    APPEND_TEXTS("the key");
}

static void add_extents(void)
{
    uint64_t large = large_arena(RICH_BUDGET_BYTES);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_DEVICE, 0, 2 * MIB, 1);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_DEVICE, large, 8 * MIB, 2);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_DEVICE, large + 8 * MIB, 2 * MIB, 3);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_DEVICE, large + 16 * MIB, 8 * MIB, 4);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_PINNED, 0, 2 * MIB, 5);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_MANAGED, 0, 2 * MIB, 6);
    ADD(RECORD_EXTENT, stored_extent, POOLED, HEAP_DEVICE, large_arena(16 * MIB), 8 * MIB, 7);
    ADD(RECORD_EXTENT, stored_extent, ENDED, HEAP_DEVICE, 0, 2 * MIB, 8);
    ADD(RECORD_EXTENT, stored_extent, ENDED, HEAP_DEVICE, 2 * MIB, 2 * MIB, 9);
}

static void add_allocation(uint64_t number, uint64_t owner, uint64_t reservation,
                           enum heap_kind heap, uint64_t start_or_key, uint64_t size_bytes,
                           uint16_t flags)
{
    ADD(RECORD_ALLOCATION, stored_allocation, ID(number), owner, reservation, start_or_key,
        .export_key = flags & STORED_MAPPABLE ? start_or_key + 1 : 0, .size_bytes = size_bytes,
        .element_size = 4, .session_id = 7, .epoch = number, .alignment = 256,
        .heap = (uint16_t)heap, .flags = flags);
    APPEND_TEXTS("label\0float32");
}

static void add_allocations(void)
{
    uint16_t sealed = STORED_SHARED | STORED_SEALED;
    add_allocation(SMALL, PLAIN_LEASE, 0, HEAP_DEVICE, 0, 100, 0);
    add_allocation(LARGE, PARENT, 0, HEAP_DEVICE, large_arena(RICH_BUDGET_BYTES), 9 * MIB, 0);
    add_allocation(DRAWING, CHILD, POOLED, HEAP_DEVICE, large_arena(16 * MIB), 3 * MIB, 0);
    add_allocation(MANAGED, JOB, 0, HEAP_MANAGED, 512, 4 * KIB, 0);
    add_allocation(UNRECLAIMED, ENDED_LEASE, 0, HEAP_DEVICE, 256, 256, 0);
    add_allocation(SHARED, TENANT_A, 0, HEAP_DEVICE, 512, KIB, STORED_SHARED);
    add_allocation(SEALED, TENANT_A, 0, HEAP_PINNED, 0, MIB, sealed);
    add_allocation(STRANDED, TENANT_A, ENDED, HEAP_DEVICE, 0, MIB, sealed);
    add_allocation(MAPPED, TENANT_A, POOLED, HEAP_DEVICE, 10, MIB, sealed | STORED_MAPPABLE);
    add_allocation(ORPHANED, TENANT_B, 0, HEAP_DEVICE, 12, 3 * MIB,
                   STORED_SHARED | STORED_MAPPABLE);
    add_allocation(WRAPPED, TENANT_B, 0, HEAP_PINNED, 14, 5000, STORED_SHARED | STORED_WRAPPED);

    ADD(RECORD_HOLD, stored_hold, ID(PARENT), ID(SHARED), 7, 1);
    ADD(RECORD_HOLD, stored_hold, ID(CHILD), ID(SHARED), 0, 0);
    ADD(RECORD_HOLD, stored_hold, ID(CHILD), ID(MAPPED), 0, 0);
    ADD(RECORD_HOLD, stored_hold, ID(PLAIN_LEASE), ID(SEALED), 8, 1);
    ADD(RECORD_HOLD, stored_hold, ID(JOB), ID(WRAPPED), 0, 0);
    ADD(RECORD_MAPPING, stored_mapping, TENANT_A, ID(MAPPED), ID(CHILD), ID(PARENT), 0, 15, true);
    APPEND_TEXTS("job\0train");
    ADD(RECORD_MAPPING, stored_mapping, TENANT_B, ID(ORPHANED), ID(ENDED_LEASE), 0, ID(JOB), 16,
        false);
}

static void add_names(void)
{
    ADD(RECORD_NAME, stored_name, HELD_NAME, TENANT_A, ID(HELD_NAME), ID(CHILD), .linger = HOUR,
        .count = 2, .metadata_bytes = 4, .is_sealed = true, .is_evictable = true);
    append((uint64_t[]){ID(SEALED), ID(MAPPED)}, 2 * sizeof(uint64_t));
    APPEND_TEXTS("metaweights\0job\0train");
    ADD(RECORD_NAME_USE, stored_name_use, HELD_NAME, HOUR, 2);
    ADD(RECORD_NAME, stored_name, LINGERING_NAME, TENANT_A, ID(LINGERING_NAME), ID(ENDED_LEASE),
        .linger = MINUTE, .count = 1, .is_sealed = true, .is_evictable = true);
    append((uint64_t[]){ID(STRANDED)}, sizeof(uint64_t));
    APPEND_TEXTS("cache");
    ADD(RECORD_NAME_USE, stored_name_use, LINGERING_NAME, MINUTE, 1);
    ADD(RECORD_NAME, stored_name, EMPTY_NAME, TENANT_B, ID(EMPTY_NAME), ID(JOB), .is_sealed = true,
        .is_kept = true);
    APPEND_TEXTS("cache");
    ADD(RECORD_NAME_USE, stored_name_use, EMPTY_NAME, 0, 0);
    ADD(RECORD_NAME, stored_name, DRAFT_NAME, TENANT_A, ID(DRAFT_NAME), .writer_id = ID(PARENT));
    APPEND_TEXTS("draft");
}

/* One entry lies on two pages, and one was cleared. */
static void add_cache(void)
{
    uint64_t page = large_arena(RICH_BUDGET_BYTES) + 32 * MIB, small_page = page + 8 * MIB;
    uint64_t others_page = small_page + 2 * MIB;
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_DEVICE, page, 8 * MIB, 17);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_DEVICE, small_page, 2 * MIB, 18);
    ADD(RECORD_EXTENT, stored_extent, 0, HEAP_DEVICE, others_page, 2 * MIB, 19);
    ADD(RECORD_NAMESPACE, stored_namespace, NAMESPACE_OF_A, TENANT_A);
    APPEND_TEXTS("llama");
    ADD(RECORD_NAMESPACE, stored_namespace, NAMESPACE_OF_B, TENANT_B);
    APPEND_TEXTS("llama");

    ADD(RECORD_ENTRY, stored_entry, FIRST_ENTRY, NAMESPACE_OF_A, 100, 1);
    append(&(struct stored_fragment){page, 128}, sizeof(struct stored_fragment));
    APPEND_TEXTS("key");
    ADD(RECORD_ENTRY, stored_entry, FIRST_ENTRY + 1, NAMESPACE_OF_A, 3 * MIB, 2);
    append((struct stored_fragment[]){{page + 6 * MIB, 2 * MIB}, {small_page, MIB}},
           2 * sizeof(struct stored_fragment));
    APPEND_TEXTS("cut");
    ADD(RECORD_ENTRY, stored_entry, FIRST_ENTRY + 2, NAMESPACE_OF_B, 2 * MIB, 1);
    append(&(struct stored_fragment){others_page, 2 * MIB}, sizeof(struct stored_fragment));
    APPEND_TEXTS("key");
    ADD(RECORD_ENTRY, stored_entry, FIRST_ENTRY + 3, CLEARED_NAMESPACE, 64, 1);
    append(&(struct stored_fragment){page + 128, 64}, sizeof(struct stored_fragment));
    APPEND_TEXTS("old");
}

void rich_journal_draft(struct drafts *out)
{
    memset(out, 0, sizeof *out);
    drafts = out;
    out->summary.now = SECOND;
    for (size_t heap = 0; heap < STORED_HEAPS; heap++) {
        out->summary.heaps[heap].peak_active_bytes = RICH_BUDGET_BYTES;
        out->summary.heaps[heap].peak_reserved_bytes = RICH_BUDGET_BYTES;
        out->summary.heaps[heap].pool_misses = 20;
    }
    ADD(RECORD_DEVICE, stored_device, 1, RICH_ID_SLOT, .granule_bytes = RICH_GRANULE_BYTES,
        .layout_bytes = {RICH_BUDGET_BYTES, RICH_BUDGET_BYTES, RICH_BUDGET_BYTES,
                         RICH_BUDGET_BYTES});
    APPEND_TEXTS("GPU-0");
    add_leases();
    add_extents();
    add_allocations();
    add_names();
    ADD(RECORD_RECEIPT, stored_receipt, ANSWER, TENANT_A, MINUTE, 7, 1, .answer_bytes = 5);
    APPEND_TEXTS("replyrequest-1");
    ADD(RECORD_RECEIPT, stored_receipt, REFUSAL, IDLE_TENANT, MINUTE,
        .status = STATUS_OUT_OF_MEMORY, .answer_bytes = 4);
    APPEND_TEXTS("fullrequest-2");
    add_cache();
}
