/* Writes a journal: a ledger's records in a memfd, from which another process can restore it
 * however this one ends. format.h has the layout. One thread at a time may use it.
 *
 * Writing and erasing cannot fail, since a free cannot. Should the journal ever run out of
 * addresses, it marks itself as abandoned and ignores all that follows. */
#pragma once

#include <sys/uio.h>

#include "common/error.h"
#include "server/journal/records.h"

struct journal;

/* Where a thing's record is. All zero is none. The journal changes it when it moves the record, so
 * it must stay at its address until the record is erased. */
struct record {
    uint32_t size_class;
    uint32_t number; /* From 1. */
};

/* The caller owns the descriptor, which must stay open until journal_close. */
gpupool_error *journal_create(struct journal **out, int *out_descriptor);
/* Leaves the file as it was last committed. Takes NULL. */
void journal_close(struct journal *journal);

/* Makes the parts, end to end, the thing's record, in place of any that it had. */
void journal_write(struct journal *journal, struct record *record, enum record_kind kind,
                   const struct iovec *parts, size_t part_count);
/* It does nothing for a NULL journal, or a thing without a record. */
void journal_erase(struct journal *journal, struct record *record);

/* Makes all since the last commit visible at once. */
void journal_commit(struct journal *journal, const struct summary *summary);

/* After a commit: gives the system back the pages that erased records have left. */
void journal_trim(struct journal *journal);

struct journal_size {
    uint64_t bytes;      /* Of memory. */
    uint64_t live_bytes; /* What its records say. */
};

struct journal_size journal_size(const struct journal *journal);
bool journal_is_abandoned(const struct journal *journal);

/* Marks an earlier daemon's journal, so that nothing is ever restored from it again. */
void journal_abandon_file(int descriptor);
