#include "client/src/base/identity.h"

#include <strings.h>

#include "common/text.h"

static const char *unless_empty(const char *option)
{
    return option && *option ? option : NULL;
}

/* An option that is empty turns the variable off. */
static const char *setting(const char *option, const char *variable)
{
    if (option)
        return unless_empty(option);
    return text_from_environment(variable);
}

static gpupool_error *read_switch(const char *variable, bool *out)
{
    static const struct {
        const char *word;
        bool value;
    } words[] = {{"0", false},  {"1", true},   {"false", false}, {"true", true},
                 {"no", false}, {"yes", true}, {"off", false},   {"on", true}};
    const char *given = text_from_environment(variable);
    char text[32];
    text_copy(text, sizeof text, given ? given : "0");
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text_trim(text), words[i].word) == 0) {
            *out = words[i].value;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "%s must be 1 or 0", variable);
}

gpupool_error *identity_read(const gpupool_options *options, struct credentials **out)
{
    struct credential_settings settings = {
        .ca_file = setting(options->tls_ca, "GPUPOOL_TLS_CA"),
        .cert_file = setting(options->tls_cert, "GPUPOOL_TLS_CERT"),
        .key_file = setting(options->tls_key, "GPUPOOL_TLS_KEY"),
        .server_name = setting(options->tls_server_name, "GPUPOOL_TLS_SERVER_NAME"),
        .is_insecure = options->insecure != 0,
    };
    /* Either way to give a token overrides both of the environment's. */
    if (options->token || options->token_file) {
        settings.token = unless_empty(options->token);
        settings.token_file = unless_empty(options->token_file);
    } else {
        settings.token = text_from_environment("GPUPOOL_TOKEN");
        settings.token_file = text_from_environment("GPUPOOL_TOKEN_FILE");
    }
    if (!settings.is_insecure)
        TRY(read_switch("GPUPOOL_INSECURE", &settings.is_insecure));
    return credentials_new(&settings, out);
}
