/* How much of a node's state would outlast a restart. */
#pragma once

#include "server/node/node.h"

struct vault_status {
    bool is_configured;
    bool holds_any;                  /* A vault is there, and keeps some device. */
    char shortfall[SHORTFALL_BYTES]; /* Why a configured one does not hold it all, or empty. */
    uint64_t descriptor_count, fill_count;
};

static inline bool vault_holds_all(const struct vault_status *status)
{
    return status->is_configured && !status->shortfall[0];
}

struct vault_status node_vault_status(const struct node *node);

struct journal_stats {
    uint64_t bytes, live_bytes, restore_count;
};

/* All zero for a device that no vault keeps. */
struct journal_stats node_journal_stats(const struct node *node, size_t device);
