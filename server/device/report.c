#include "server/device/report.h"

#include "server/log.h"

enum { LOGGED_LABEL_BYTES = 512 };

static void report(const char *event, const struct books_config *config, const struct lease *lease,
                   struct log_field size, struct log_field last)
{
    char labels[LOGGED_LABEL_BYTES];
    labels_describe(lease->labels, labels, sizeof labels);
    const struct log_field fields[] = {
        {"tenant", lease->share->tenant->name, 0},
        {"device", NULL, config->device_index},
        {"lease_id", NULL, lease->id},
        size,
        last,
        {"labels", labels, 0},
    };
    log_event(event, fields, COUNT_OF(fields));
}

void report_grant(const struct books_config *config, const struct lease *lease)
{
    report("lease_granted", config, lease,
           (struct log_field){"reserve_bytes", NULL, lease_reserve_bytes(lease)},
           (struct log_field){"parent_lease_id", NULL, lease->parent ? lease->parent->id : 0});
}

void report_loss(const struct books_config *config, const struct lease *lease, enum lease_fate fate,
                 const gpupool_error *why)
{
    static const char *const events[] = {[LEASE_EXPIRED] = "lease_expired",
                                         [LEASE_REVOKED] = "lease_revoked",
                                         [LEASE_LOST] = "lease_lost"};
    report(events[fate], config, lease,
           (struct log_field){"active_bytes", NULL, lease_usage(lease).active_bytes},
           (struct log_field){"message", why->message, 0});
}
