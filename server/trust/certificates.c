#include "server/trust/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <string.h>

#include "common/openssl_check.h"
#include "common/units.h"

/* That of RSA with 2048 bits. OpenSSL's usual policy refuses less in the handshake. */
enum { MIN_SECURITY_BITS = 112 };

typedef STACK_OF(X509) certificate_list;

/* Without it, OpenSSL would ask on the terminal. */
static int refuse_passphrase(char *buffer, int size, int is_writing, void *was_asked)
{
    (void)buffer;
    (void)size;
    (void)is_writing;
    if (was_asked)
        *(bool *)was_asked = true;
    return -1;
}

/* The caller frees the list, after a failure too. */
static gpupool_error *read_certificates(struct pem file, certificate_list **out)
{
    BIO *text = BIO_new_mem_buf(file.text, -1);
    *out = sk_X509_new_null();
    ERR_clear_error();
    while (text) {
        X509 *certificate = PEM_read_bio_X509(text, NULL, refuse_passphrase, NULL);
        if (!certificate || sk_X509_push(*out, certificate) <= 0) {
            X509_free(certificate);
            break;
        }
    }
    BIO_free(text);
    bool is_at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
    ERR_clear_error();
    if (!is_at_end)
        return error_new(STATUS_INVALID_ARGUMENT, "%s: certificate %d is damaged or cut short",
                         file.path, sk_X509_num(*out) + 1);
    if (sk_X509_num(*out) <= 0)
        return error_new(STATUS_INVALID_ARGUMENT, "%s has no PEM certificate", file.path);
    return NULL;
}

static uint64_t wall_time_of(const ASN1_TIME *time)
{
    struct tm parts;
    if (!ASN1_TIME_to_tm(time, &parts))
        return 0;
    time_t seconds = timegm(&parts);
    if (seconds < 0)
        return 0;
    /* The year 9999 stands for never, and is beyond what nanoseconds can count. */
    return min_u64((uint64_t)seconds, INT64_MAX / SECOND) * SECOND;
}

static gpupool_error *check_dates(const char *path, const X509 *certificate)
{
    char subject[256];
    uint64_t start = wall_time_of(X509_get0_notBefore(certificate));
    uint64_t end = wall_time_of(X509_get0_notAfter(certificate));
    X509_NAME_oneline(X509_get_subject_name(certificate), subject, sizeof subject);
    if (wall_ns() > end)
        return error_new(STATUS_INVALID_ARGUMENT, "%s: the certificate \"%s\" expired at %s", path,
                         subject, format_time(end).text);
    if (wall_ns() < start)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "%s: the certificate \"%s\" is not valid until %s; is the clock right?",
                         path, subject, format_time(start).text);
    return NULL;
}

static gpupool_error *check_key(struct pem file, const char *chain_path, const X509 *leaf)
{
    bool is_encrypted = false;
    BIO *text = BIO_new_mem_buf(file.text, -1);
    EVP_PKEY *key = NULL;
    if (text)
        key = PEM_read_bio_PrivateKey(text, NULL, refuse_passphrase, &is_encrypted);
    gpupool_error *error = NULL;
    if (!key && is_encrypted)
        error = error_new(STATUS_INVALID_ARGUMENT,
                          "%s has a passphrase; remove it with openssl pkey", file.path);
    else if (!key)
        error = error_new(STATUS_INVALID_ARGUMENT, "%s has no PEM private key", file.path);
    else if (X509_check_private_key(leaf, key) != 1)
        error =
            error_new(STATUS_INVALID_ARGUMENT, "%s is not the key of the first certificate in %s",
                      file.path, chain_path);
    else if (EVP_PKEY_get_security_bits(key) < MIN_SECURITY_BITS)
        error = error_new(STATUS_INVALID_ARGUMENT,
                          "%s: a key of %d bits is too weak; use P-256, or RSA with 2048 or more",
                          file.path, EVP_PKEY_get_bits(key));
    EVP_PKEY_free(key);
    BIO_free(text);
    ERR_clear_error();
    return error;
}

gpupool_error *certificates_check_pair(struct pem chain, struct pem key, uint64_t *out_expires_at)
{
    if (!openssl_offers_tls())
        return error_new(STATUS_INVALID_ARGUMENT, OPENSSL_HAS_NO_TLS);
    certificate_list *all;
    gpupool_error *error = read_certificates(chain, &all);
    if (!error)
        error = check_key(key, chain.path, sk_X509_value(all, 0));
    uint64_t expires_at = UINT64_MAX;
    for (int i = 0; !error && i < sk_X509_num(all); i++) {
        error = check_dates(chain.path, sk_X509_value(all, i));
        expires_at = min_u64(expires_at, wall_time_of(X509_get0_notAfter(sk_X509_value(all, i))));
    }
    sk_X509_pop_free(all, X509_free);
    if (!error)
        *out_expires_at = expires_at;
    return error;
}

/* A bundle may keep a CA that has expired, as long as it has one that has not. */
static gpupool_error *check_any_dates(const char *path, certificate_list *all)
{
    gpupool_error *error = check_dates(path, sk_X509_value(all, 0));
    for (int i = 1; error && i < sk_X509_num(all); i++) {
        error_free(error);
        error = check_dates(path, sk_X509_value(all, i));
    }
    return error;
}

gpupool_error *certificates_check_authorities(struct pem authorities)
{
    certificate_list *all;
    gpupool_error *error = read_certificates(authorities, &all);
    if (!error)
        error = check_any_dates(authorities.path, all);
    sk_X509_pop_free(all, X509_free);
    return error;
}
