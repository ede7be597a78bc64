/* Gives OpenSSL the certificates and keys of PEM texts. After a failure, its errors say why. */
#pragma once

#include <openssl/ssl.h>
#include <stdbool.h>

bool pem_add_each(SSL_CTX *context, const char *pem, bool (*add)(SSL_CTX *, X509 *));

/* The first certificate is this side's own, and the others are its chain. */
bool pem_use_identity(SSL_CTX *context, const char *certificates, const char *key);
