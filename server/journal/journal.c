#include "server/journal/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/invariant.h"
#include "server/journal/checksums.h"

#define FIRST_MAPPING_BYTES (64 * KIB)

/* Between transactions its first `count` slots are all in use, so a journal has no garbage. */
struct region {
    char *base;
    uint64_t mapped_bytes;
    uint32_t count;
    uint32_t touched_count; /* As the header has it. */
};

struct journal {
    int descriptor;
    uint64_t page_bytes;
    struct journal_header *header;
    struct region regions[SLOT_CLASSES];
    uint64_t transaction;  /* The open one. */
    uint64_t commit_index; /* Of the commit that is published. */
    uint64_t records_checksum, live_bytes;
    /* The slots that this transaction has erased. Each one's link is the next. A live slot's link
     * is the address of its `struct record`. */
    struct record erased;
};

_Static_assert(sizeof(struct record) == sizeof(uint64_t), "it has to fit a slot's link");
_Static_assert(sizeof(struct summary) <= MAX_SUMMARY_BYTES, "it has to fit a commit");

/* A process can die between any two stores, so a store that gives meaning to earlier ones must
 * follow them. */
static void store_in_order(_Atomic uint64_t *word, uint64_t value)
{
    atomic_store_explicit(word, value, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
}

static struct slot *slot_at(const struct journal *journal, struct record record)
{
    char *base = journal->regions[record.size_class].base;
    return (void *)(base + (record.number - 1) * slot_bytes_of(record.size_class));
}

static bool is_live(const struct slot *slot)
{
    return stamp_is_visible(atomic_load_explicit(&slot->stamp, memory_order_relaxed), UINT64_MAX);
}

static void set_touched_count(struct journal *journal, uint32_t size_class, uint32_t count)
{
    journal->regions[size_class].touched_count = count;
    store_in_order(&journal->header->slot_counts[size_class], slot_count_word(count));
}

/* ---- Writing and erasing ---- */

static bool map_more(struct journal *journal, uint32_t size_class, uint64_t needed_bytes)
{
    struct region *region = &journal->regions[size_class];
    uint64_t bytes = round_up(2 * needed_bytes, FIRST_MAPPING_BYTES);
    void *base;
    if (bytes > REGION_BYTES)
        return false;
    if (region->base)
        base = mremap(region->base, region->mapped_bytes, bytes, MREMAP_MAYMOVE);
    else
        base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, journal->descriptor,
                    (off_t)region_start(size_class));
    if (base == MAP_FAILED)
        return false;
    region->base = base;
    region->mapped_bytes = bytes;
    return true;
}

/* False if there is no room for one. */
static bool add_slot(struct journal *journal, uint64_t size, struct record *out)
{
    uint32_t size_class = 0;
    while (slot_bytes_of(size_class) < sizeof(struct slot) + size)
        size_class++;
    INVARIANT(size_class < SLOT_CLASSES);
    struct region *region = &journal->regions[size_class];
    uint64_t needed_bytes = (region->count + UINT64_C(1)) * slot_bytes_of(size_class);
    if (needed_bytes > region->mapped_bytes && !map_more(journal, size_class, needed_bytes))
        return false;
    region->count++;
    if (region->count > region->touched_count)
        set_touched_count(journal, size_class, region->count);
    *out = (struct record){size_class, region->count};
    return true;
}

void journal_write(struct journal *journal, struct record *record, enum record_kind kind,
                   const struct iovec *parts, size_t part_count)
{
    uint64_t size = 0;
    for (size_t i = 0; i < part_count; i++)
        size += parts[i].iov_len;
    journal_erase(journal, record);
    if (journal_is_abandoned(journal) || !add_slot(journal, size, record)) {
        journal->header->abandoned = JOURNAL_ABANDONED;
        return;
    }
    struct slot *slot = slot_at(journal, *record);
    uint8_t *end = slot->bytes;
    for (size_t i = 0; i < part_count; i++)
        if (parts[i].iov_len)
            end = mempcpy(end, parts[i].iov_base, parts[i].iov_len);
    slot->kind_and_size = (uint32_t)kind << SLOT_SIZE_BITS | (uint32_t)size;
    slot->checksum = slot_checksum(slot);
    slot->link = (uintptr_t)record;
    store_in_order(&slot->stamp, birth_stamp(journal->transaction));
    journal->records_checksum += slot->checksum;
    journal->live_bytes += size;
}

void journal_erase(struct journal *journal, struct record *record)
{
    if (!journal || record->number == 0)
        return;
    struct slot *slot = slot_at(journal, *record);
    INVARIANT(is_live(slot) && slot->link == (uintptr_t)record);
    bool was_visible = slot->stamp != birth_stamp(journal->transaction);
    store_in_order(&slot->stamp, was_visible ? death_stamp(journal->transaction) : 0);
    journal->records_checksum -= slot->checksum;
    SUBTRACT(journal->live_bytes, slot_size(slot));
    memcpy(&slot->link, &journal->erased, sizeof slot->link);
    journal->erased = *record;
    *record = (struct record){0};
}

/* ---- Committing ---- */

static void publish(struct journal *journal)
{
    store_in_order(&journal->header->published, 2 * journal->transaction + journal->commit_index);
    journal->transaction++;
}

/* Moves its region's last record there, in a transaction of its own. */
static void fill_hole(struct journal *journal, struct record hole)
{
    struct region *region = &journal->regions[hole.size_class];
    struct record last = {hole.size_class, region->count};
    while (last.number > 0 && !is_live(slot_at(journal, last)))
        last.number--;
    region->count = last.number;
    if (last.number < hole.number)
        return;

    struct slot *from = slot_at(journal, last), *to = slot_at(journal, hole);
    size_t start = offsetof(struct slot, link);
    memcpy((char *)to + start, (char *)from + start, sizeof *from - start + slot_size(from));
    store_in_order(&to->stamp, birth_stamp(journal->transaction));
    store_in_order(&from->stamp, death_stamp(journal->transaction));
    publish(journal);
    *(struct record *)(uintptr_t)to->link = hole;
    region->count--;
}

void journal_commit(struct journal *journal, const struct summary *summary)
{
    journal->commit_index = 1 - journal->commit_index;
    struct commit *commit = &journal->header->commits[journal->commit_index];
    commit->records_checksum = journal->records_checksum;
    commit->summary_bytes = sizeof *summary;
    memcpy(commit->summary, summary, sizeof *summary);
    commit->checksum = commit_checksum(commit);
    publish(journal);

    while (journal->erased.number) {
        struct record hole = journal->erased;
        memcpy(&journal->erased, &slot_at(journal, hole)->link, sizeof journal->erased);
        fill_hole(journal, hole);
    }
}

/* ---- Its size ---- */

static uint64_t pages_for(const struct journal *journal, uint32_t size_class, uint32_t count)
{
    return round_up(count * slot_bytes_of(size_class), journal->page_bytes);
}

void journal_trim(struct journal *journal)
{
    INVARIANT(journal->erased.number == 0);
    for (uint32_t size_class = 0; size_class < SLOT_CLASSES; size_class++) {
        const struct region *region = &journal->regions[size_class];
        uint64_t used = pages_for(journal, size_class, region->count);
        uint64_t touched = pages_for(journal, size_class, region->touched_count);
        if (used == touched)
            continue;
        set_touched_count(journal, size_class, region->count);
        (void)fallocate(journal->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                        (off_t)(region_start(size_class) + used), (off_t)(touched - used));
    }
}

struct journal_size journal_size(const struct journal *journal)
{
    struct journal_size size = {journal->page_bytes, journal->live_bytes};
    for (uint32_t size_class = 0; size_class < SLOT_CLASSES; size_class++)
        size.bytes += pages_for(journal, size_class, journal->regions[size_class].touched_count);
    return size;
}

/* ---- Its start and its end ---- */

static gpupool_error *map_header(struct journal *journal)
{
    journal->descriptor = memfd_create("gpupool-journal", MFD_CLOEXEC);
    void *header = MAP_FAILED;
    if (journal->descriptor >= 0 && ftruncate(journal->descriptor, JOURNAL_FILE_BYTES) == 0)
        header = mmap(NULL, sizeof *journal->header, PROT_READ | PROT_WRITE, MAP_SHARED,
                      journal->descriptor, 0);
    if (header == MAP_FAILED)
        return error_new(STATUS_LIMIT_EXCEEDED, "cannot make a journal: %s", strerror(errno));
    journal->header = header;
    return NULL;
}

gpupool_error *journal_create(struct journal **out, int *out_descriptor)
{
    struct journal *journal = calloc(1, sizeof *journal);
    if (!journal)
        return error_no_memory();
    gpupool_error *error = map_header(journal);
    if (error) {
        if (journal->descriptor >= 0)
            close(journal->descriptor);
        free(journal);
        return error;
    }
    journal->page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    journal->transaction = 1;
    memcpy(journal->header->magic, JOURNAL_MAGIC, sizeof journal->header->magic);
    journal->header->version = JOURNAL_VERSION;
    for (uint32_t size_class = 0; size_class < SLOT_CLASSES; size_class++)
        set_touched_count(journal, size_class, 0);
    *out = journal;
    *out_descriptor = journal->descriptor;
    return NULL;
}

void journal_close(struct journal *journal)
{
    if (!journal)
        return;
    for (uint32_t size_class = 0; size_class < SLOT_CLASSES; size_class++)
        if (journal->regions[size_class].base)
            munmap(journal->regions[size_class].base, journal->regions[size_class].mapped_bytes);
    munmap(journal->header, sizeof *journal->header);
    free(journal);
}

bool journal_is_abandoned(const struct journal *journal)
{
    return journal->header->abandoned != 0;
}

void journal_abandon_file(int descriptor)
{
    /* The page is there already, so this cannot fail. */
    if (pwrite(descriptor, &(uint64_t){JOURNAL_ABANDONED}, sizeof(uint64_t),
               offsetof(struct journal_header, abandoned)) < 0)
        INVARIANT(false);
}
