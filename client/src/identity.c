/* A client's credentials, from its options and the environment. */
#include <strings.h>

#include "client/src/client.h"
#include "common/text.h"

/* An option that is empty turns the variable off. */
static const char *setting(const char *option, const char *variable)
{
    if (option)
        return *option ? option : NULL;
    return text_from_environment(variable);
}

static gpupool_error *read_switch(const char *variable, bool *out)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};
    const char *given = text_from_environment(variable);
    char text[32];
    text_copy(text, sizeof text, given ? given : "0");
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text_trim(text), words[i]) == 0) {
            *out = i % 2;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "%s must be 1 or 0", variable);
}

gpupool_error *identity_read(const gpupool_options *options, struct credentials **out)
{
    /* Either way to give a token overrides both of the environment's. */
    const char *token_default = options->token || options->token_file ? "" : NULL;
    struct credential_settings settings = {
        .token = setting(options->token ? options->token : token_default, "GPUPOOL_TOKEN"),
        .token_file = setting(options->token_file ? options->token_file : token_default,
                              "GPUPOOL_TOKEN_FILE"),
        .ca_file = setting(options->tls_ca, "GPUPOOL_TLS_CA"),
        .cert_file = setting(options->tls_cert, "GPUPOOL_TLS_CERT"),
        .key_file = setting(options->tls_key, "GPUPOOL_TLS_KEY"),
        .server_name = setting(options->tls_server_name, "GPUPOOL_TLS_SERVER_NAME"),
        .is_insecure = options->insecure != 0,
    };
    if (!settings.is_insecure)
        TRY(read_switch("GPUPOOL_INSECURE", &settings.is_insecure));
    return credentials_new(&settings, out);
}
