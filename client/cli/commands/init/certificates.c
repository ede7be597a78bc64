#include "client/cli/commands/init/certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/cli/commands/init/hosts.h"
#include "client/cli/support/openssl_error.h"
#include "client/cli/support/strings.h"
#include "common/base.h"

enum { SERIAL_BITS = 127 };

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
    X509 *made = or_exit(X509_new());
    subject->certificate = made;
    subject->key = EVP_EC_gen("P-256");
    bool is_good = subject->key && X509_set_version(made, X509_VERSION_3) &&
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
    bool is_certificate_closed = fclose(certificate) == 0;
    bool is_key_closed = fclose(key) == 0;
    return is_good && is_certificate_closed && is_key_closed;
}

/* As OpenSSL reads them: "DNS:gpu-1,IP:10.0.0.7". From malloc. */
static char *alternative_names(const struct words *hosts)
{
    char *names = NULL;
    INVARIANT(hosts->count > 0);
    for (size_t i = 0; i < hosts->count; i++) {
        const char *host = hosts->items[i];
        text_join(&names, ",", "%s:%s", is_ip_address(host) ? "IP" : "DNS", host);
    }
    return names;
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
    if (!is_good)
        return openssl_error("make the certificates");
    return NULL;
}

void certificates_free(struct certificates *certificates)
{
    free(certificates->ca);
    free(certificates->ca_key);
    free(certificates->server);
    free(certificates->server_key);
}
