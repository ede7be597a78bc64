#include "server/node/vault_status.h"

#include "common/text.h"

static void note_shortfall(struct vault_status *status, const char *shortfall)
{
    if (!status->shortfall[0])
        text_copy(status->shortfall, sizeof status->shortfall, shortfall);
}

struct vault_status node_vault_status(const struct node *node)
{
    if (!node->deposits)
        return (struct vault_status){0};
    struct deposits_status deposits = deposits_status(node->deposits);
    struct vault_status status = {.is_configured = true,
                                  .descriptor_count = deposits.count,
                                  .fill_count = deposits.fill_count};
    note_shortfall(&status, deposits.shortfall);
    note_shortfall(&status, node->unkept_reason);
    for (size_t i = 0; i < node->device_count; i++) {
        if (deposits.has_vault && node->devices[i]->config.deposits)
            status.holds_any = true;
        note_shortfall(&status, device_keeping_status(node->devices[i]).shortfall);
    }
    return status;
}

struct journal_stats node_journal_stats(const struct node *node, size_t device)
{
    struct keeping_status status = device_keeping_status(node->devices[device]);
    return (struct journal_stats){status.journal.bytes, status.journal.live_bytes,
                                  status.restore_count};
}
