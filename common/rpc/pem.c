#include "common/rpc/pem.h"

#include <openssl/err.h>

bool pem_add_each(SSL_CTX *context, const char *pem, bool (*add)(SSL_CTX *, X509 *))
{
    BIO *text = BIO_new_mem_buf(pem, -1);
    bool is_good = text != NULL;
    while (is_good) {
        X509 *certificate = PEM_read_bio_X509(text, NULL, NULL, "");
        if (!certificate)
            break;
        is_good = add(context, certificate);
        X509_free(certificate);
    }
    BIO_free(text);
    /* OpenSSL reports the end of the text as an error too. */
    if (!is_good || ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE)
        return false;
    ERR_clear_error();
    return true;
}

static bool add_key(SSL_CTX *context, const char *pem)
{
    BIO *text = BIO_new_mem_buf(pem, -1);
    if (!text)
        return false;
    EVP_PKEY *key = PEM_read_bio_PrivateKey(text, NULL, NULL, "");
    bool is_good = key && SSL_CTX_use_PrivateKey(context, key) == 1;
    EVP_PKEY_free(key);
    BIO_free(text);
    return is_good;
}

static bool add_own(SSL_CTX *context, X509 *certificate)
{
    if (!SSL_CTX_get0_certificate(context))
        return SSL_CTX_use_certificate(context, certificate) == 1;
    return SSL_CTX_add1_chain_cert(context, certificate) == 1;
}

bool pem_use_identity(SSL_CTX *context, const char *certificates, const char *key)
{
    return pem_add_each(context, certificates, add_own) && add_key(context, key);
}
