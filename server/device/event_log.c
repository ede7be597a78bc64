#include "server/device/event_log.h"

#include "common/service/log.h"

enum { LOGGED_LABEL_BYTES = 512 };

static void log_lease_event(const char *event, const struct ledger_config *config,
                            const struct lease *lease, struct log_field size, struct log_field last)
{
    char labels[LOGGED_LABEL_BYTES];
    labels_describe(lease->labels, labels, sizeof labels);
    const struct log_field fields[] = {
        {"tenant", lease->account->tenant->name, 0},
        {"device", NULL, config->device_index},
        {"lease_id", NULL, lease->id},
        size,
        last,
        {"labels", labels, 0},
    };
    log_event(event, fields, COUNT_OF(fields));
}

void log_lease_granted(const struct ledger_config *config, const struct lease *lease)
{
    log_lease_event(
        "lease_granted", config, lease,
        (struct log_field){"reserve_bytes", NULL, lease_reserve_bytes(lease)},
        (struct log_field){"parent_lease_id", NULL, lease->parent ? lease->parent->id : 0});
}

void log_lease_lost(const struct ledger_config *config, const struct lease *lease,
                    enum lease_fate fate, const gpupool_error *why)
{
    static const char *const events[] = {[LEASE_EXPIRED] = "lease_expired",
                                         [LEASE_REVOKED] = "lease_revoked",
                                         [LEASE_LOST] = "lease_lost"};
    log_lease_event(events[fate], config, lease,
                    (struct log_field){"active_bytes", NULL, lease_usage(lease).active_bytes},
                    (struct log_field){"message", why->message, 0});
}

void log_lease_overrun(const struct ledger_config *config, const struct lease *lease,
                       const gpupool_error *why)
{
    log_lease_event("lease_overrun", config, lease,
                    (struct log_field){"used_bytes", NULL, lease->reservation->report.used_bytes},
                    (struct log_field){"message", why->message, 0});
}

void log_name_evicted(const struct ledger_config *config, const struct name *name,
                      const gpupool_error *why)
{
    const struct log_field fields[] = {
        {"tenant", name->account->tenant->name, 0},
        {"device", NULL, config->device_index},
        {"name", name->text, 0},
        {"active_bytes", NULL, name_active_bytes(name)},
        {"message", why->message, 0},
    };
    log_event("name_evicted", fields, COUNT_OF(fields));
}

void log_name_lost(const struct ledger_config *config, const struct tenant *tenant,
                   const char *text, const gpupool_error *why)
{
    const struct log_field fields[] = {
        {"tenant", tenant->name, 0},
        {"device", NULL, config->device_index},
        {"name", text, 0},
        {"message", why->message, 0},
    };
    log_event("name_lost", fields, COUNT_OF(fields));
}
