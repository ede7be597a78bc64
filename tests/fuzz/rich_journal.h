/* The records of a sound journal that has something of every kind, in a form that can be edited. */
#pragma once

#include "server/journal/records.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_DRAFTS = 96, DRAFT_WORDS = 48, RICH_ID_SLOT = 1 };

#define RICH_GRANULE_BYTES (2 * MIB)
#define RICH_BUDGET_BYTES (128 * MIB) /* Of each heap. */

/* The tenants' names are "a", "b" and so on. */
enum { RICH_TENANTS = 3 };
/* Of the cache, without those that were cleared. */
enum { RICH_ENTRIES = 3 };

struct draft {
    enum record_kind kind;
    size_t size;
    uint64_t words[DRAFT_WORDS];
};

struct drafts {
    struct summary summary;
    struct draft items[MAX_DRAFTS];
    size_t count;
};

void rich_journal_draft(struct drafts *out);
