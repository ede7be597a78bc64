#include "common/rpc/client/diagnosis.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <string.h>

#include "common/rpc/client/tls_probe.h"
#include "common/units.h"

#define HTTP_STATUS_TEXT "http2 header with status: "

/* ---- Certificates ---- */

typedef STACK_OF(X509) certificates;

static certificates *parse_all(const char *text)
{
    certificates *all = sk_X509_new_null();
    if (!all || !text)
        return all;
    BIO *source = BIO_new_mem_buf(text, -1);
    while (source) {
        X509 *certificate = PEM_read_bio_X509(source, NULL, NULL, "");
        if (!certificate)
            break;
        if (!sk_X509_push(all, certificate))
            X509_free(certificate);
    }
    BIO_free(source);
    return all;
}

static struct formatted format_date(const ASN1_TIME *time)
{
    struct tm parts = {0};
    (void)ASN1_TIME_to_tm(time, &parts);
    return format_time((uint64_t)timegm(&parts) * SECOND);
}

static gpupool_error *check_dates(const X509 *certificate, const char *whose)
{
    if (X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0)
        return error_new(STATUS_TLS_FAILED, "%s certificate expired at %s", whose,
                         format_date(X509_get0_notAfter(certificate)).text);
    if (X509_cmp_current_time(X509_get0_notBefore(certificate)) > 0)
        return error_new(STATUS_TLS_FAILED,
                         "%s certificate is not valid until %s; check the clocks", whose,
                         format_date(X509_get0_notBefore(certificate)).text);
    return NULL;
}

static gpupool_error *explain_fault(X509_STORE_CTX *check, const char *ca_file)
{
    int fault = X509_STORE_CTX_get_error(check);
    if (fault == X509_V_ERR_CERT_HAS_EXPIRED || fault == X509_V_ERR_CERT_NOT_YET_VALID)
        return check_dates(X509_STORE_CTX_get_current_cert(check),
                           X509_STORE_CTX_get_error_depth(check) ? "the CA's" : "the server's");
    if (fault == X509_V_ERR_INVALID_PURPOSE)
        return error_new(STATUS_TLS_FAILED, "the server's certificate is not one for a server");
    return error_new(STATUS_TLS_FAILED,
                     "the server's certificate is not signed by the CA in %s (%s)", ca_file,
                     X509_verify_cert_error_string(fault));
}

/* What is wrong with the server's chain, if that can be told. */
static gpupool_error *check_chain(certificates *chain, const char *ca, const char *ca_file)
{
    certificates *trusted = parse_all(ca);
    X509_STORE_CTX *check = X509_STORE_CTX_new();
    gpupool_error *error = NULL;
    if (trusted && check && sk_X509_num(chain) > 0 &&
        X509_STORE_CTX_init(check, NULL, sk_X509_value(chain, 0), chain)) {
        X509_STORE_CTX_set0_trusted_stack(check, trusted);
        X509_STORE_CTX_set_purpose(check, X509_PURPOSE_SSL_SERVER);
        if (X509_verify_cert(check) == 0)
            error = explain_fault(check, ca_file);
    }
    X509_STORE_CTX_free(check);
    sk_X509_pop_free(trusted, X509_free);
    return error;
}

static gpupool_error *explain_distrust(const struct rpc_peer *peer, const struct pems *pems,
                                       const char *shown)
{
    const char *ca_file = credentials_settings(peer->credentials)->ca_file;
    certificates *chain = parse_all(shown);
    gpupool_error *error = check_chain(chain, pems->ca, ca_file);
    sk_X509_pop_free(chain, X509_free);
    if (error)
        return error;
    return error_new(STATUS_TLS_FAILED,
                     "the server's certificate is not signed by the CA in %s, or has expired",
                     ca_file);
}

/* The server speaks TLS and this side found no fault with it, so it is the one that hung up. */
static gpupool_error *explain_rejection(const struct rpc_peer *peer, const struct pems *pems)
{
    const char *cert_file = credentials_settings(peer->credentials)->cert_file;
    if (!cert_file)
        return error_new(STATUS_TLS_FAILED,
                         "the server hung up after the TLS handshake, so it probably requires a "
                         "client certificate; give one (GPUPOOL_TLS_CERT and GPUPOOL_TLS_KEY)");
    certificates *own = parse_all(pems->cert);
    gpupool_error *error = NULL;
    if (sk_X509_num(own) > 0)
        error = check_dates(sk_X509_value(own, 0), "the client");
    sk_X509_pop_free(own, X509_free);
    if (error)
        return error_wrap(error, "%s", cert_file);
    return error_new(STATUS_TLS_FAILED,
                     "the server refused the client certificate in %s; probably it is not "
                     "signed by the server's client CA",
                     cert_file);
}

/* ---- gRPC's text ---- */

static bool was_hung_up_on(const char *text)
{
    return strstr(text, "failed to connect") &&
           (strstr(text, "Socket closed") || strstr(text, "reset by peer") ||
            strstr(text, "Broken pipe") || strstr(text, "alert"));
}

/* Here and below, NULL if TLS is not to blame. */
static gpupool_error *diagnose_tls(const struct rpc_peer *peer, const char *text, uint64_t deadline)
{
    if (strstr(text, "wrong version number") || strstr(text, "WRONG_VERSION_NUMBER"))
        return error_new(STATUS_TLS_FAILED,
                         "the server does not speak TLS on this port; give it a certificate "
                         "(--tls-cert), or connect without a CA (GPUPOOL_TLS_CA)");
    if (strstr(text, "is not in peer certificate"))
        return error_new(STATUS_TLS_FAILED,
                         "the server's certificate is not for the host name %s; use a name that it "
                         "has, as the address or in GPUPOOL_TLS_SERVER_NAME",
                         expected_server_name(peer));
    bool is_distrusted =
        strstr(text, "certificate verify failed") || strstr(text, "CERTIFICATE_VERIFY_FAILED");
    if (!is_distrusted && !was_hung_up_on(text)) {
        const char *openssl_text = strstr(text, "SSL routines");
        if (!openssl_text)
            return NULL;
        return error_new(STATUS_TLS_FAILED, "the TLS handshake failed (%s)", openssl_text);
    }

    struct pems pems;
    char *shown = tls_probe_fetch_chain(peer, deadline);
    gpupool_error *error = NULL;
    ERR_set_mark();
    if (!credentials_copy_pems(peer->credentials, &pems))
        error = error_no_memory();
    else if (is_distrusted)
        error = explain_distrust(peer, &pems, shown);
    else if (shown)
        error = explain_rejection(peer, &pems);
    ERR_pop_to_mark();
    pems_clear(&pems);
    free(shown);
    return error;
}

static gpupool_error *diagnose_plain(const struct rpc_peer *peer, const char *text,
                                     uint64_t deadline)
{
    if (!was_hung_up_on(text))
        return NULL;
    char *shown = tls_probe_fetch_chain(peer, deadline);
    if (!shown)
        return NULL;
    free(shown);
    return error_new(STATUS_TLS_FAILED, "the server speaks TLS, and this client plain text; give "
                                        "the CA that signed its certificate (GPUPOOL_TLS_CA)");
}

static const char *explain_http_status(uint64_t status)
{
    switch (status) {
    case 401:
    case 403:
        return "it does not admit this client";
    case 404:
    case 405:
        return "it does not pass gRPC calls on to gpupoold";
    case 408:
    case 504:
        return "it gave up waiting; check gpupoold, and the proxy's timeouts";
    case 413:
        return "lift its limit on a request's size (in nginx, client_max_body_size 0)";
    case 429:
        return "it limits the rate of requests";
    case 502:
    case 503:
        return "it is overloaded, or cannot reach gpupoold";
    default:
        return "see its log";
    }
}

/* gpupoold answers every call with HTTP's status 200, so any other is from something in between.
 * gRPC gives the number only in its text. NULL if there is none. */
static gpupool_error *diagnose_proxy(grpc_status_code code, const char *text)
{
    const char *found = strstr(text, HTTP_STATUS_TEXT);
    if (!found)
        return NULL;
    uint64_t status = strtoull(found + strlen(HTTP_STATUS_TEXT), NULL, 10);
    return error_new(code == GRPC_STATUS_UNAVAILABLE ? STATUS_UNAVAILABLE : STATUS_PROTOCOL_ERROR,
                     "a proxy refused the call with HTTP status %" PRIu64 ": %s", status,
                     explain_http_status(status));
}

/* gRPC nests its causes, and the innermost is the one that means something to a person. */
static const char *innermost_cause(const char *text)
{
    for (;;) {
        const char *colon = strstr(text, ": ");
        if (!colon || !colon[2])
            return text;
        text = colon + 2;
    }
}

gpupool_error *diagnose(const struct rpc_peer *peer, grpc_status_code code, const char *text,
                        uint64_t deadline)
{
    if (strncmp(text, DNS_FAILED, strlen(DNS_FAILED)) == 0)
        return error_new(STATUS_UNAVAILABLE, "%s", text);
    TRY(diagnose_proxy(code, text));
    /* gRPC has no code for a connection that breaks at some moments of a call. */
    if (code == GRPC_STATUS_UNKNOWN && strstr(text, "Stream removed"))
        code = GRPC_STATUS_UNAVAILABLE;
    if (code == GRPC_STATUS_UNAVAILABLE && !address_is_unix(peer->address)) {
        if (credentials_use_tls(peer->credentials, peer->address))
            TRY(diagnose_tls(peer, text, deadline));
        else
            TRY(diagnose_plain(peer, text, deadline));
    }

    const char *cause = innermost_cause(text);
    if (strstr(text, "http1"))
        return error_new(STATUS_PROTOCOL_ERROR, "this is an HTTP server, not gpupoold");
    switch (code) {
    case GRPC_STATUS_UNAVAILABLE:
        return error_new(STATUS_UNAVAILABLE, "cannot reach the server (%s); is gpupoold running?",
                         cause);
    case GRPC_STATUS_DEADLINE_EXCEEDED:
        return error_new(STATUS_DEADLINE_EXCEEDED, "the server gave up on the call (%s)", cause);
    case GRPC_STATUS_CANCELLED:
        return error_new(STATUS_CANCELLED, "the server cancelled the call (%s)", cause);
    case GRPC_STATUS_RESOURCE_EXHAUSTED:
        return error_new(STATUS_LIMIT_EXCEEDED, "%s", cause);
    case GRPC_STATUS_UNIMPLEMENTED:
        return error_new(STATUS_PROTOCOL_ERROR, "this is some other gRPC service, not gpupoold");
    default:
        return error_new(STATUS_PROTOCOL_ERROR, "unexpected gRPC status %d (%s)", code, cause);
    }
}
