/* All that the daemon is told: the flags, the config file and the TLS files, read and checked. */
#pragma once

#include "server/config/options.h"
#include "server/config/watched_files.h"
#include "server/trust/tenant_config.h"

struct config {
    struct options options;
    struct tenant_config *tenant_config;
    char *certificate, *key, *client_ca; /* PEM, or NULL. */
    uint64_t expires_at;                 /* The certificate chain, in wall time. */
};

/* TLS texts that `previous` has too are not checked again, so that a certificate which has expired
 * in service does not stand in the way of a change of tenants. `previous` may be NULL. */
gpupool_error *config_load(const struct options *flags, const struct config *previous,
                           struct watched_files *files, struct config **out);
void config_free(struct config *config);

/* What --check-config shows. */
void config_print(const struct config *config, FILE *stream);
