/* OpenSSL can be left without any algorithm by its config file. It then blames each key that it is
 * given, and gRPC 1.80 crashes. */
#pragma once

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdbool.h>

#define OPENSSL_HAS_NO_TLS "OpenSSL offers no TLS with its settings; check OPENSSL_CONF"

static inline bool openssl_offers_tls(void)
{
    ERR_set_mark();
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    ERR_pop_to_mark();
    bool is_made = context != NULL;
    SSL_CTX_free(context);
    return is_made;
}
