#include "client/cli/credentials.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

/* By this a scanner for leaked secrets can know a token. */
#define TOKEN_PREFIX "gpupool_"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-_"

enum { TOKEN_BYTES = 32, SERIAL_BITS = 127, MAX_DNS_NAME = 253, MAX_DNS_LABEL = 63 };

static gpupool_error *openssl_error(const char *action)
{
    const char *reason = ERR_reason_error_string(ERR_get_error());
    return error_new(STATUS_INTERNAL, "cannot %s: %s", action, reason ? reason : "OpenSSL failed");
}

/* ---- Hosts ---- */

static bool is_ip_address(const char *host)
{
    struct in6_addr address;
    return inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
}

static bool is_dns_name(const char *host)
{
    if (strlen(host) > MAX_DNS_NAME)
        return false;
    for (const char *label = strncmp(host, "*.", 2) == 0 ? host + 2 : host;;) {
        size_t length = strspn(label, NAME_CHARACTERS);
        if (length == 0 || length > MAX_DNS_LABEL || *label == '-')
            return false;
        /* What ends in a number is a mistyped address. */
        if (label[length] != '.')
            return !label[length] && strspn(label, "0123456789") < length;
        label += length + 1;
    }
}

gpupool_error *host_normalize(char **host)
{
    char *text = *host;
    size_t length = strlen(text);
    for (char *at = text; *at; at++)
        *at = (char)(isascii(*at) ? tolower(*at) : *at);
    if (length > 2 && text[0] == '[' && text[length - 1] == ']') {
        text[length - 1] = '\0';
        *host = ++text;
    } else if (length > 1 && text[length - 1] == '.') {
        text[length - 1] = '\0';
    }
    if (strcmp(text, "0.0.0.0") == 0 || strcmp(text, "::") == 0)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "no client connects to %s; give the names or addresses that they use",
                         text);
    if (is_ip_address(text) || is_dns_name(text))
        return NULL;
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not a DNS name or an IP address%s", text,
                     strchr(text, ':') ? "; leave out any scheme or port" : "");
}

static char *alternative_names(const struct words *hosts)
{
    char *text = NULL;
    size_t size;
    FILE *stream = or_exit(open_memstream(&text, &size));
    for (size_t i = 0; i < hosts->count; i++)
        (void)fprintf(stream, "%s%s:%s", i ? "," : "",
                      is_ip_address(hosts->items[i]) ? "IP" : "DNS", hosts->items[i]);
    (void)fclose(stream);
    return or_exit(text);
}

/* ---- Certificates ---- */

struct identity {
    EVP_PKEY *key;
    X509 *certificate;
};

struct extension {
    int nid;
    const char *value;
};

static bool add_extension(X509 *certificate, X509 *issuer, const struct extension *wanted)
{
    X509V3_CTX context = {0};
    X509V3_set_ctx(&context, issuer, certificate, NULL, NULL, 0);
    X509_EXTENSION *extension = X509V3_EXT_nconf_nid(NULL, &context, wanted->nid, wanted->value);
    bool is_added = extension && X509_add_ext(certificate, extension, -1);
    X509_EXTENSION_free(extension);
    return is_added;
}

/* The serial number goes into the name too, so that two CAs are never taken for each other. */
static bool set_serial_and_subject(X509 *certificate, const char *title)
{
    BIGNUM *serial = or_exit(BN_new());
    bool is_set = BN_rand(serial, SERIAL_BITS, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) &&
                  BN_to_ASN1_INTEGER(serial, X509_get_serialNumber(certificate));
    char *digits = or_exit(BN_bn2hex(serial)), *name = text_of("%s %.8s", title, digits);
    is_set = is_set && X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN",
                                                  MBSTRING_UTF8, (uint8_t *)name, -1, -1, 0);
    free(name);
    OPENSSL_free(digits);
    BN_free(serial);
    return is_set;
}

/* The CA is its own issuer. A certificate holds from yesterday, for clocks that are behind. */
static bool issue(struct identity *subject, const struct identity *issuer, const char *title,
                  const struct extension *extensions, size_t count)
{
    X509 *made = subject->certificate = or_exit(X509_new());
    bool is_good = (subject->key = EVP_EC_gen("P-256")) && X509_set_version(made, X509_VERSION_3) &&
                   set_serial_and_subject(made, title) && X509_set_pubkey(made, subject->key) &&
                   X509_set_issuer_name(made, X509_get_subject_name(issuer->certificate)) &&
                   X509_time_adj_ex(X509_getm_notBefore(made), -1, 0, NULL) &&
                   X509_time_adj_ex(X509_getm_notAfter(made), 366 * CERTIFICATE_YEARS, 0, NULL);
    for (size_t i = 0; is_good && i < count; i++)
        is_good = add_extension(made, issuer->certificate, &extensions[i]);
    return is_good && X509_sign(made, issuer->key, EVP_sha256());
}

static bool encode(const struct identity *identity, char **out_certificate, char **out_key)
{
    size_t certificate_size, key_size;
    FILE *certificate = or_exit(open_memstream(out_certificate, &certificate_size));
    FILE *key = or_exit(open_memstream(out_key, &key_size));
    bool is_good = PEM_write_X509(certificate, identity->certificate) &&
                   PEM_write_PrivateKey(key, identity->key, NULL, NULL, 0, NULL, NULL);
    is_good &= fclose(certificate) == 0;
    is_good &= fclose(key) == 0;
    return is_good;
}

gpupool_error *certificates_make(const struct words *hosts, struct certificates *out)
{
    char *names = alternative_names(hosts);
    /* Strict verifiers insist on the key identifiers, the key usages and what is critical. */
    const struct extension of_ca[] = {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                                      {NID_key_usage, "critical,keyCertSign,cRLSign"},
                                      {NID_subject_key_identifier, "hash"}};
    const struct extension of_server[] = {{NID_basic_constraints, "critical,CA:FALSE"},
                                          {NID_key_usage, "critical,digitalSignature"},
                                          {NID_ext_key_usage, "serverAuth"},
                                          {NID_subject_key_identifier, "hash"},
                                          {NID_authority_key_identifier, "keyid:always"},
                                          {NID_subject_alt_name, names}};
    struct identity ca = {0}, server = {0};
    bool is_good = issue(&ca, &ca, "gpupool CA", of_ca, COUNT_OF(of_ca)) &&
                   issue(&server, &ca, "gpupool server", of_server, COUNT_OF(of_server)) &&
                   encode(&ca, &out->ca, &out->ca_key) &&
                   encode(&server, &out->server, &out->server_key);
    X509_free(server.certificate);
    EVP_PKEY_free(server.key);
    X509_free(ca.certificate);
    EVP_PKEY_free(ca.key);
    free(names);
    return is_good ? NULL : openssl_error("make the certificates");
}

void certificates_free(struct certificates *certificates)
{
    free(certificates->ca);
    free(certificates->ca_key);
    free(certificates->server);
    free(certificates->server_key);
}

/* ---- Tokens ---- */

static void write_hex(char *out, const uint8_t *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        (void)sprintf(out + 2 * i, "%02x", bytes[i]);
}

gpupool_error *token_make(struct token *out)
{
    uint8_t secret[TOKEN_BYTES], hash[SHA256_DIGEST_LENGTH];
    if (RAND_priv_bytes(secret, sizeof secret) != 1)
        return openssl_error("make a token");
    write_hex(stpcpy(out->text, TOKEN_PREFIX), secret, sizeof secret);
    if (!SHA256((const uint8_t *)out->text, strlen(out->text), hash))
        return openssl_error("hash the token");
    write_hex(out->sha256, hash, sizeof hash);
    return NULL;
}
