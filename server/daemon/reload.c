#include "server/daemon/reload.h"

#include <string.h>

#include "common/service/log.h"
#include "common/units.h"

/* Some failures pass with no change to a file, such as a certificate that is not valid yet. */
#define RETRY_INTERVAL (2 * SECOND)

static bool has_same_pair(const struct config *config, const struct config *other)
{
    return other && other->certificate && strcmp(config->certificate, other->certificate) == 0 &&
           strcmp(config->key, other->key) == 0;
}

/* Reads the files, and tries a handshake with a certificate that is new. */
static gpupool_error *load(struct reloader *reloader, struct config **out)
{
    struct config *config = NULL;
    TRY(config_load(reloader->flags, reloader->config, &reloader->files, &config));
    if (config->certificate && !has_same_pair(config, reloader->config)) {
        gpupool_error *error = error_wrap(rpc_tls_try(config->certificate, config->key),
                                          "%s: no client could connect", config->options.tls_cert);
        if (error) {
            config_free(config);
            return error;
        }
    }
    *out = config;
    return NULL;
}

gpupool_error *reloader_init(struct reloader *reloader, const struct options *flags)
{
    *reloader = (struct reloader){.flags = flags};
    TRY(load(reloader, &reloader->config));
    reloader->at_start = reloader->config->options;
    return NULL;
}

void reloader_destroy(struct reloader *reloader)
{
    config_free(reloader->config);
    error_free(reloader->failure);
}

static bool has_tls(const struct reloader *reloader, const struct config *config)
{
    return config->certificate && reloader->at_start.tls_cert[0];
}

/* All of it or nothing. */
static gpupool_error *apply(struct reloader *reloader, const struct config *config)
{
    TRY(access_check(reloader->access, config->tenant_config));
    if (has_tls(reloader, config))
        TRY(rpc_server_set_tls(reloader->server, &(struct rpc_tls){config->certificate, config->key,
                                                                   config->client_ca}));
    if (config->tenant_config->tenant_count)
        rpc_server_set_guarded(reloader->server);
    access_set_tenant_config(reloader->access, config->tenant_config);
    rpc_server_review(reloader->server);
    reloader->drain_timeout = config->options.drain_timeout;
    return NULL;
}

static void log_config(const struct reloader *reloader, const char *verb)
{
    const struct config *config = reloader->config;
    size_t count = config->tenant_config->tenant_count;
    char validity[96] = "";
    if (has_tls(reloader, config))
        (void)snprintf(validity, sizeof validity, "; the certificate is valid until %s",
                       format_time(config->expires_at).text);
    if (count == 0)
        log_info("%s the settings: 0 tenants, so every caller is an admin%s", verb, validity);
    else
        log_info("%s the settings: %zu tenant%s%s", verb, count, count == 1 ? "" : "s", validity);
}

gpupool_error *reloader_start(struct reloader *reloader, struct access *access,
                              struct rpc_server *server)
{
    reloader->access = access;
    reloader->server = server;
    TRY(apply(reloader, reloader->config));
    log_config(reloader, "using");
    return NULL;
}

static void adopt(struct reloader *reloader, struct config *config)
{
    char keys[512];
    config_free(reloader->config);
    reloader->config = config;
    options_name_restarts(&reloader->at_start, &config->options, keys, sizeof keys);
    if (*keys)
        log_warning("these changes need a restart: %s", keys);
    log_config(reloader, "reloaded");
}

static void reload(struct reloader *reloader, bool is_retry)
{
    struct config *config = NULL;
    INVARIANT(!is_retry || reloader->failure);
    gpupool_error *error = load(reloader, &config);
    if (!error)
        error = apply(reloader, config);
    if (!error) {
        adopt(reloader, config);
    } else {
        config_free(config);
        if (!is_retry || strcmp(error->message, reloader->failure->message) != 0)
            log_error("cannot reload, so the old settings stay: %s", error->message);
    }
    error_free(reloader->failure);
    reloader->failure = error;
    reloader->tried_at = monotonic_ns();
}

void reloader_reload(struct reloader *reloader)
{
    reload(reloader, false);
}

void reloader_check(struct reloader *reloader)
{
    enum watched_files_state state = watched_files_check(&reloader->files);
    if (state == FILES_CHANGED)
        reload(reloader, false);
    else if (state == FILES_SAME && reloader->failure &&
             monotonic_ns() - reloader->tried_at > RETRY_INTERVAL)
        reload(reloader, true);

    const struct config *config = reloader->config;
    if (has_tls(reloader, config) && wall_ns() > config->expires_at &&
        reloader->logged_expiry != config->expires_at) {
        reloader->logged_expiry = config->expires_at;
        log_error("the certificate in use has expired, so new TLS connections fail; replace %s",
                  config->options.tls_cert);
    }
}
