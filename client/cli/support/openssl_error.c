#include "client/cli/support/openssl_error.h"

#include <openssl/err.h>

#include "client/cli/support/strings.h"

gpupool_error *openssl_error(const char *action)
{
    const char *reason = ERR_reason_error_string(ERR_get_error());
    return error_new(STATUS_INTERNAL, "cannot %s: %s", action, text_or(reason, "OpenSSL failed"));
}
