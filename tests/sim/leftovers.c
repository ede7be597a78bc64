/* Looks for what the daemon should not have left behind: bytes in free memory, descriptors, pages
 * of its journal, and host memory. */
#include <sys/stat.h>
#include <unistd.h>

#include "tests/sim/driver.h"
#include "tests/sim/model.h"
#include "tests/sim/process.h"
#include "tests/sim/vault.h"

/* The header, and the last page of each size of record that the simulator's clients cause. */
enum { SPARE_JOURNAL_PAGES = 14 };

static void check_holes(struct pool *pool)
{
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        for (struct span *hole = span_set_first(&pool->arenas[i].ready); hole;
             hole = span_set_next(hole)) {
            for (uint64_t at = pool->base + hole->start; at < pool->base + span_end(hole);) {
                struct run run = memory_load(at);
                if (run.value != 0)
                    fail("free memory holds %d (%d is garbage)", run.value, GARBAGE);
                at = run.end;
            }
        }
    }
}

void check_free_memory(void)
{
    struct ledger *ledger = &world.device->ledger;
    if (model.has_failed)
        return;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        check_holes(&ledger->heaps[heap].pool);
    for (struct reservation *own = reservation_from(ledger, 0); own;
         own = reservation_from(ledger, span_end(own->offsets)))
        check_holes(&own->pool);
}

/* ---- Descriptors ---- */

static uint64_t expected_deposits(void)
{
    uint64_t journals = 1, count = journals;
    if (world.is_host)
        count += driver.region_count - driver.dedicated_count;
    else
        count += memory_count_kept_extents();
    EACH_BLOCK (block) {
        bool has_export = block->is_mappable && block->heap == HEAP_DEVICE && !world.is_host;
        if (block->is_mappable || block->is_wrapped)
            count += has_export ? 2 : 1;
        count += block->mappings;
    }
    return count;
}

void check_descriptors(void)
{
    EXPECT_EQUAL(vault_count(), world.has_vault ? expected_deposits() : 0);
    EXPECT_EQUAL(descriptor_count(), vault_count());
    expect_vault_in_step();
    tally(ON_descriptors_recounted);
}

/* ---- The journal ---- */

WRAP(void, journal_trim, (struct journal * journal))
{
    real_journal_trim(journal);
    struct journal_size size = journal_size(journal);
    EXPECT_WITHIN(size.bytes, size.live_bytes,
                  3 * size.live_bytes + SPARE_JOURNAL_PAGES * (uint64_t)sysconf(_SC_PAGESIZE));
    tally(ON_journal_measured);
}

/* Its file takes no more than it says. */
void check_journal_file(void)
{
    const struct device *device = world.device;
    struct stat file;
    EXPECT(fstat(deposits_find(device->config.deposits, device->journal_key), &file) == 0);
    EXPECT_WITHIN((uint64_t)file.st_blocks * 512, 0, journal_size(device->ledger.journal).bytes);
}

void expect_journal_empty(void)
{
    uint64_t account_bytes = sizeof(struct stored_account) + sizeof "tenant0";
    EXPECT_WITHIN(journal_size(world.device->ledger.journal).live_bytes, 0,
                  sizeof(struct stored_device) + sizeof "" + TENANTS * account_bytes);
}

/* ---- Host memory ---- */

void expect_nothing_left(void)
{
    for (struct model_tenant *tenant = model.tenants; tenant < model.tenants + TENANTS; tenant++) {
        dedup_table_destroy(&tenant->real.dedup_table);
#define EXPECT_NONE_HERE(name, limit) EXPECT_EQUAL(tenant->real.name, tenant->elsewhere.name);
        TENANT_LIMITS(EXPECT_NONE_HERE)
    }
    EXPECT_EQUAL(live_mallocs, 0);
}
