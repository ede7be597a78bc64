#include "client/src/base/identity.h"

#include "common/environment.h"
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
        TRY(environment_read_switch("GPUPOOL_INSECURE", &settings.is_insecure));
    return credentials_new(&settings, out);
}
