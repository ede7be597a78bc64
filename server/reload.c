#include "server/reload.h"

#include <string.h>

#include "common/units.h"

/* Some failures pass with no change to a file, such as a certificate that is not valid yet. */
#define RETRY_INTERVAL (2 * SECOND)

gpupool_error *reloader_init(struct reloader *reloader, const struct options *flags)
{
    *reloader = (struct reloader){.flags = flags};
    TRY(config_load(flags, NULL, &reloader->sources, &reloader->config));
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
    TRY(access_check(reloader->access, config->roster));
    if (has_tls(reloader, config))
        TRY(rpc_server_set_tls(reloader->server, &(struct rpc_tls){config->certificate, config->key,
                                                                   config->client_ca}));
    access_set_roster(reloader->access, config->roster);
    rpc_server_review(reloader->server);
    return NULL;
}

static void log_config(const struct reloader *reloader, const char *verb)
{
    const struct config *config = reloader->config;
    size_t count = config->roster->tenant_count;
    bool is_tls = has_tls(reloader, config);
    log_info("%s the settings: %zu tenant%s%s%s%s", verb, count, count == 1 ? "" : "s",
             count ? "" : ", so every caller is an admin",
             is_tls ? "; the certificate is valid until " : "",
             is_tls ? format_time(config->expires_at).text : "");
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
    gpupool_error *error =
        config_load(reloader->flags, reloader->config, &reloader->sources, &config);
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

void reloader_look(struct reloader *reloader)
{
    enum sources_state state = sources_look(&reloader->sources);
    if (state == SOURCES_CHANGED)
        reload(reloader, false);
    else if (state == SOURCES_SAME && reloader->failure &&
             monotonic_ns() - reloader->tried_at > RETRY_INTERVAL)
        reload(reloader, true);

    const struct config *config = reloader->config;
    if (has_tls(reloader, config) && wall_ns() > config->expires_at &&
        reloader->expiry_told != config->expires_at) {
        reloader->expiry_told = config->expires_at;
        log_error("the certificate in use has expired, so new TLS connections fail; replace %s",
                  config->options.tls_cert);
    }
}
