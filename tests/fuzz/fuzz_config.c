/* The config file. It is refused by name or it is sound, and Windows' habits change neither. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "server/config/config.h"
#include "tests/fuzz/fuzz.h"

#define FOLDER "/fuzz/"
#define PATH FOLDER "gpupoold.conf"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

static const char *file_text;

/* In the place of sources.c, so that no path in an input is ever opened. */
gpupool_error *watched_files_read(struct watched_files *sources, const char *path, char **out)
{
    if (sources->count++)
        return error_new(STATUS_INVALID_ARGUMENT, "cannot read %s, which " PATH " names", path);
    *out = strdup(file_text);
    if (!*out)
        return error_no_memory();
    return NULL;
}

static void check_options(const struct options *options)
{
    REQUIRE(options->listen_count >= 1 && options->listen_count <= MAX_LISTEN_ADDRESSES);
    for (size_t i = 0; i < options->listen_count; i++)
        REQUIRE(!address_is_unix(&options->listen[i]) || *options->listen[i].path == '/');
    REQUIRE(!address_is_unix(&options->metrics));
    REQUIRE(options->host_memory_bytes >= 2 * MIB && options->host_memory_bytes <= 2 * TIB);
    /* No TLS file can be read here, and one that is named must never be passed over. */
    REQUIRE(!*options->tls_cert && !*options->tls_key && !*options->tls_client_ca);
    REQUIRE(strcmp(options->config, PATH) == 0 && !options->wants_check && !options->wants_help);
}

static void check_tenant_config(const struct tenant_config *tenant_config, const char *text)
{
    size_t identities = 0;
    for (size_t i = 0; i < tenant_config->tenant_count; i++) {
        const struct tenant_settings *tenant = &tenant_config->tenants[i];
        REQUIRE(*tenant->name && strstr(text, tenant->name));
        REQUIRE(tenant->role >= ROLE_OBSERVER && tenant->role <= ROLE_ADMIN);
        REQUIRE(tenant->role != ROLE_ADMIN || strcasestr(text, "admin"));
        REQUIRE(tenant->token_count && !tenant->certificate_count);
        for (size_t k = 0; k < i; k++)
            REQUIRE(strcasecmp(tenant->name, tenant_config->tenants[k].name) != 0);
        identities += tenant->token_count;
    }
    REQUIRE(identities == tenant_config->identity_count &&
            !tenant_config_find(tenant_config, credential_of(true, "", 0)));
}

/* What --check-config would say, from malloc. */
static char *load(const char *text, struct options *out)
{
    static const struct options flags = {.config = PATH, .host_memory_bytes = GIB};
    static struct watched_files sources;
    struct config *config = NULL;
    char *verdict = NULL;
    size_t size;
    FILE *stream = open_memstream(&verdict, &size);
    REQUIRE(stream);
    file_text = text;
    gpupool_error *error = config_load(&flags, NULL, &sources, &config);
    if (error) {
        REQUIRE_OF(error->message, error->status == STATUS_INVALID_ARGUMENT && !config);
        REQUIRE_OF(error->message, strstr(error->message, PATH));
        REQUIRE_OF(error->message, !is_utf8(text) || is_utf8(error->message));
        (void)fputs(error->message, stream);
    } else {
        check_options(&config->options);
        check_tenant_config(config->tenant_config, text);
        config_print(config, stream);
    }
    *out = error ? flags : config->options;
    (void)fclose(stream);
    error_free(error);
    config_free(config);
    return verdict;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct options first, second;
    char *text = input_text((struct input){data, size});
    bool has_mark = strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0;
    char *from_windows = with_crlf(has_mark ? "" : BYTE_ORDER_MARK, text);
    char *verdict = load(text, &first);
    char *other_verdict = load(from_windows, &second);
    REQUIRE_OF(other_verdict, strcmp(verdict, other_verdict) == 0);

    char changed[256];
    options_name_restarts(&first, &second, changed, sizeof changed);
    REQUIRE_OF(changed, !*changed);
    free(other_verdict);
    free(verdict);
    free(from_windows);
    free(text);
    return 0;
}
