#include "server/config/config.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/text.h"
#include "common/units.h"
#include "server/trust/certificates.h"

struct parser {
    struct config *config;
    char folder[PATH_MAX];
    enum { IN_NO_SECTION, IN_SERVER, IN_TENANT } section;
};

static gpupool_error *open_section(struct parser *parser, const struct ini_entry *entry)
{
    if (strcasecmp(entry->heading, "server") == 0) {
        parser->section = IN_SERVER;
        return NULL;
    }
    size_t length = strcspn(entry->heading, " \t");
    if (length != strlen("tenant") || strncasecmp(entry->heading, "tenant", length) != 0)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "unknown section [%s]; there are [server] and [tenant NAME]",
                         entry->heading);
    parser->section = IN_TENANT;
    return tenant_config_add_tenant(parser->config->tenant_config,
                                    text_trim(entry->heading + length), entry->line);
}

static gpupool_error *take_entry(void *state, const struct ini_entry *entry)
{
    struct parser *parser = state;
    if (entry->heading)
        return open_section(parser, entry);
    if (parser->section == IN_NO_SECTION)
        return error_new(STATUS_INVALID_ARGUMENT, "a key must follow [server] or [tenant NAME]");
    if (parser->section == IN_SERVER)
        return options_set_key(&parser->config->options, entry, parser->folder);
    return tenant_config_set_key(parser->config->tenant_config, entry);
}

static gpupool_error *read_file(struct config *config, struct watched_files *files)
{
    const char *path = config->options.config, *last_slash = strrchr(path, '/');
    struct parser parser = {.config = config};
    /* Links are not followed: a mounted Secret's real folder goes with its next update. */
    if (last_slash)
        memcpy(parser.folder, path, (size_t)(last_slash + 1 - path));
    char *text;
    TRY(watched_files_read(files, path, &text));
    gpupool_error *error = ini_read(path, text, take_entry, &parser);
    free(text);
    if (error)
        return error;
    bool has_client_ca = config->options.tls_client_ca[0] != '\0';
    return tenant_config_finish(config->tenant_config, path, has_client_ca);
}

static bool is_same(const char *text, const char *other)
{
    return other && strcmp(text, other) == 0;
}

static gpupool_error *read_tls(struct config *config, const struct config *previous,
                               struct watched_files *files)
{
    const struct options *options = &config->options;
    TRY(watched_files_read(files, options->tls_cert, &config->certificate));
    TRY(watched_files_read(files, options->tls_key, &config->key));
    if (previous && is_same(config->certificate, previous->certificate) &&
        is_same(config->key, previous->key))
        config->expires_at = previous->expires_at;
    else
        TRY(certificates_check_pair((struct pem){options->tls_cert, config->certificate},
                                    (struct pem){options->tls_key, config->key},
                                    &config->expires_at));

    if (!options->tls_client_ca[0])
        return NULL;
    TRY(watched_files_read(files, options->tls_client_ca, &config->client_ca));
    if (previous && is_same(config->client_ca, previous->client_ca))
        return NULL;
    return certificates_check_authorities((struct pem){options->tls_client_ca, config->client_ca});
}

static gpupool_error *fill(struct config *config, const struct config *previous,
                           struct watched_files *files)
{
    const char *path = config->options.config;
    config->tenant_config = calloc(1, sizeof *config->tenant_config);
    if (!config->tenant_config)
        return error_no_memory();
    if (*path)
        TRY(read_file(config, files));
    gpupool_error *error = options_finish(&config->options);
    if (error && *path)
        return error_wrap(error, "%s", path);
    if (error)
        return error;
    if (config->options.tls_cert[0])
        return read_tls(config, previous, files);
    return NULL;
}

gpupool_error *config_load(const struct options *flags, const struct config *previous,
                           struct watched_files *files, struct config **out)
{
    struct config *config = calloc(1, sizeof *config);
    if (!config)
        return error_no_memory();
    config->options = *flags;
    files->count = 0;
    gpupool_error *error = fill(config, previous, files);
    if (error)
        config_free(config);
    else
        *out = config;
    return error;
}

void config_free(struct config *config)
{
    if (!config)
        return;
    tenant_config_free(config->tenant_config);
    free(config->certificate);
    free(config->key);
    free(config->client_ca);
    free(config);
}

void config_print(const struct config *config, FILE *stream)
{
    for (size_t i = 0; i < config->options.listen_count; i++) {
        const struct address *address = &config->options.listen[i];
        (void)fputs("listen: ", stream);
        text_print_safely(stream, address->text);
        if (config->certificate && !address_is_unix(address))
            (void)fputs(" with TLS", stream);
        (void)fputc('\n', stream);
    }
    if (config->certificate)
        (void)fprintf(stream, "certificate: valid until %s\n",
                      format_time(config->expires_at).text);
    if (config->options.simulate[0])
        (void)fprintf(stream, "SIMULATED GPUs: %s\n", text_escaped(config->options.simulate).text);
    tenant_config_print(config->tenant_config, stream);
    (void)fputs("the config is valid\n", stream);
}
