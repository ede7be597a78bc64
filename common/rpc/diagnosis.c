/* gRPC reports a wrong CA like an expired certificate, and a refused client like a server that
 * died. So a second handshake, which sends nothing and is always broken off, fetches the server's
 * certificates. They only ever choose the words of an error. */
#include "common/rpc/diagnosis.h"

#include <grpc/support/string_util.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <string.h>

#include "common/units.h"

#define MOST_PROBE_TIME (2 * SECOND)

/* What a server showed. gRPC frees this, perhaps after the prober has given up. */
struct sighting {
    grpc_tls_certificate_verifier_external callbacks; /* gRPC keeps a pointer to them. */
    char *_Atomic chain;
};

static int note_chain(void *data, grpc_tls_custom_verification_check_request *request,
                      grpc_tls_on_custom_verification_check_done_cb done, void *done_argument,
                      grpc_status_code *out_code, char **out_details)
{
    struct sighting *sighting = data;
    const char *chain = request->peer_info.peer_cert_full_chain;
    chain = chain ? chain : request->peer_info.peer_cert;
    (void)done;
    (void)done_argument;
    free(atomic_exchange(&sighting->chain, strdup(chain ? chain : "")));
    *out_code = GRPC_STATUS_UNAUTHENTICATED;
    *out_details = gpr_strdup("only looking");
    return true;
}

static void ignore_cancel(void *data, grpc_tls_custom_verification_check_request *request)
{
    (void)data;
    (void)request;
}

static void free_sighting(void *data)
{
    struct sighting *sighting = data;
    free(sighting->chain);
    free(sighting);
}

/* gRPC 1.51 makes no handshake without roots, even where it checks nothing, and a container may
 * have none. So it gets a certificate that has signed nothing. Later versions lack these calls. */
static void supply_roots(grpc_tls_credentials_options *options)
{
#if __has_include(<grpc/credentials.h>)
    (void)options;
#else
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "ED25519");
    X509 *root = X509_new();
    BIO *sink = BIO_new(BIO_s_mem());
    char *text = NULL;
    if (key && root && sink && X509_gmtime_adj(X509_getm_notBefore(root), 0) &&
        X509_gmtime_adj(X509_getm_notAfter(root), 0) && X509_set_pubkey(root, key) &&
        X509_sign(root, key, NULL) && PEM_write_bio_X509(sink, root) &&
        BIO_write(sink, "", 1) > 0 && BIO_get_mem_data(sink, &text) > 0) {
        grpc_tls_certificate_provider *provider =
            grpc_tls_certificate_provider_static_data_create(text, NULL);
        grpc_tls_credentials_options_set_certificate_provider(options, provider);
        grpc_tls_credentials_options_watch_root_certs(options);
        grpc_tls_certificate_provider_release(provider);
    }
    BIO_free(sink);
    X509_free(root);
    EVP_PKEY_free(key);
#endif
}

static void await_failure(grpc_channel *channel, uint64_t deadline)
{
    grpc_completion_queue *queue = grpc_completion_queue_create_for_pluck(NULL);
    for (grpc_connectivity_state state;
         (state = grpc_channel_check_connectivity_state(channel, 0)) <= GRPC_CHANNEL_CONNECTING &&
         monotonic_ns() < deadline;) {
        grpc_channel_watch_connectivity_state(channel, state, grpc_time(deadline), queue, queue);
        (void)grpc_completion_queue_pluck(queue, queue, grpc_time(0), NULL);
    }
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
}

/* The server's certificates as PEM text from malloc, or NULL if it showed none. */
static char *fetch_chain(const struct rpc_peer *peer, uint64_t deadline)
{
    struct sighting *sighting = monotonic_ns() < deadline ? calloc(1, sizeof *sighting) : NULL;
    if (!sighting)
        return NULL;
    connection_quieten_handshakes();
    sighting->callbacks = (grpc_tls_certificate_verifier_external){sighting, note_chain,
                                                                   ignore_cancel, free_sighting};
    grpc_tls_certificate_verifier *verifier =
        grpc_tls_certificate_verifier_external_create(&sighting->callbacks);
    grpc_tls_credentials_options *options = grpc_tls_credentials_options_create();
    supply_roots(options);
    grpc_tls_credentials_options_set_verify_server_cert(options, false);
    grpc_tls_credentials_options_set_certificate_verifier(options, verifier);
    grpc_channel *channel = connection_dial(peer, grpc_tls_credentials_create(options));
    await_failure(channel, min_u64(deadline, monotonic_ns() + MOST_PROBE_TIME));
    char *chain = atomic_exchange(&sighting->chain, NULL);
    grpc_channel_destroy(channel);
    grpc_tls_certificate_verifier_release(verifier);
    return chain;
}

typedef STACK_OF(X509) certificates;

static certificates *parse_all(const char *text)
{
    certificates *all = sk_X509_new_null();
    BIO *source = all && text ? BIO_new_mem_buf(text, -1) : NULL;
    for (X509 *one; source && (one = PEM_read_bio_X509(source, NULL, NULL, ""));)
        if (!sk_X509_push(all, one))
            X509_free(one);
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
    return error
               ? error
               : error_new(STATUS_TLS_FAILED,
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
    gpupool_error *error =
        sk_X509_num(own) > 0 ? check_dates(sk_X509_value(own, 0), "the client") : NULL;
    sk_X509_pop_free(own, X509_free);
    return error ? error_wrap(error, "%s", cert_file)
                 : error_new(STATUS_TLS_FAILED,
                             "the server refused the client certificate in %s; probably it is not "
                             "signed by the server's client CA",
                             cert_file);
}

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
                         connection_server_name(peer));
    bool is_distrusted =
        strstr(text, "certificate verify failed") || strstr(text, "CERTIFICATE_VERIFY_FAILED");
    if (!is_distrusted && !was_hung_up_on(text))
        return strstr(text, "SSL routines")
                   ? error_new(STATUS_TLS_FAILED, "the TLS handshake failed (%s)",
                               strstr(text, "SSL routines"))
                   : NULL;

    struct pems pems;
    char *shown = fetch_chain(peer, deadline);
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
    char *shown = was_hung_up_on(text) ? fetch_chain(peer, deadline) : NULL;
    if (!shown)
        return NULL;
    free(shown);
    return error_new(STATUS_TLS_FAILED, "the server speaks TLS, and this client plain text; give "
                                        "the CA that signed its certificate (GPUPOOL_TLS_CA)");
}

gpupool_error *diagnose(const struct rpc_peer *peer, grpc_status_code code, const char *text,
                        uint64_t deadline)
{
    if (code == GRPC_STATUS_UNAVAILABLE && !address_is_unix(peer->address))
        TRY(credentials_use_tls(peer->credentials, peer->address)
                ? diagnose_tls(peer, text, deadline)
                : diagnose_plain(peer, text, deadline));

    /* gRPC nests its causes, and the innermost is the one that means something to a person. */
    const char *cause = text;
    for (const char *at = text; (at = strstr(at, ": ")) && at[2];)
        cause = at += 2;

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
