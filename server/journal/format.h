/* How a journal's file is laid out. With records.h it is a stored format: a daemon must restore
 * what any earlier release has left. So a change to either needs a new JOURNAL_VERSION, a reader of
 * the old one, and a fixture in tests/project/stored. Numbers are in the machine's byte order,
 * since a journal never leaves its machine.
 *
 * A journal has one record for each live thing in a ledger, and no history. The file is sparse. Its
 * first page is the header, and each size class has a region: an array of slots of that size.
 *
 * A transaction becomes visible through one store, to `published`. Each slot's stamp names the
 * transaction that wrote or erased it, so a reader passes over whatever a dead daemon had begun. */
#pragma once

#include "common/base.h"

#define JOURNAL_MAGIC "gpupoolJ"
enum { JOURNAL_VERSION = 1 };

/* In the header of one that no longer follows its ledger. */
#define JOURNAL_ABANDONED UINT64_C(0x4E4F444E41424121)

enum { SLOT_CLASSES = 32, MAX_SUMMARY_BYTES = 1024 };
#define REGION_BYTES (64 * GIB)
#define JOURNAL_FILE_BYTES ((SLOT_CLASSES + 1) * REGION_BYTES)

/* Two sizes for each power of two, from 64 bytes to 3 MiB. */
static inline uint64_t slot_bytes_of(uint32_t size_class)
{
    return (size_class % 2 ? UINT64_C(96) : UINT64_C(64)) << (size_class / 2);
}

static inline uint64_t region_start(uint32_t size_class)
{
    return (size_class + 1) * REGION_BYTES;
}

/* What a transaction leaves besides its records. */
struct commit {
    uint64_t checksum;         /* XXH3 of the next two fields and the summary. */
    uint64_t records_checksum; /* The sum of the checksums of all visible records. */
    uint64_t summary_bytes;
    uint8_t summary[MAX_SUMMARY_BYTES];
};

struct journal_header {
    char magic[8];
    uint64_t version; /* These two stay where they are in every version. */
    uint64_t abandoned;
    /* Twice the last transaction's number, plus the index of its commit. */
    _Atomic uint64_t published;
    /* Of each region, how many slots may be in use. The upper half is the complement of that. */
    _Atomic uint64_t slot_counts[SLOT_CLASSES];
    struct commit commits[2];
};

static inline uint64_t slot_count_word(uint32_t count)
{
    return (uint64_t)(uint32_t)~count << 32 | count;
}

struct slot {
    /* Twice the number of the transaction that wrote it, or one more than twice that of the one
     * that erased it. 0 if it was never visible. */
    _Atomic uint64_t stamp;
    uint64_t link;          /* The writer's. It means nothing to a reader. */
    uint32_t checksum;      /* The low half of XXH3 of the next field and the bytes. */
    uint32_t kind_and_size; /* The record's kind is the top byte. */
    uint8_t bytes[];
};

enum { SLOT_SIZE_BITS = 24 };

static inline uint32_t slot_size(const struct slot *slot)
{
    return slot->kind_and_size & ((UINT32_C(1) << SLOT_SIZE_BITS) - 1);
}

static inline uint64_t birth_stamp(uint64_t transaction)
{
    return 2 * transaction;
}

static inline uint64_t death_stamp(uint64_t transaction)
{
    return 2 * transaction + 1;
}

static inline bool stamp_is_visible(uint64_t stamp, uint64_t last_transaction)
{
    if (stamp % 2)
        return stamp / 2 > last_transaction;
    return stamp != 0 && stamp / 2 <= last_transaction;
}
