#include "common/rpc/client/tls_probe.h"

#include <grpc/support/string_util.h>
#include <openssl/pem.h>
#include <stdlib.h>
#include <string.h>

#include "common/openssl_check.h"
#include "common/rpc/client/connection.h"

#define MOST_PROBE_TIME (2 * SECOND)

/* Keeps what a server showed. gRPC frees it, perhaps after the probe has given up. */
struct recorder {
    grpc_tls_certificate_verifier_external callbacks; /* gRPC keeps a pointer to them. */
    char *_Atomic chain;
};

static int note_chain(void *data, grpc_tls_custom_verification_check_request *request,
                      grpc_tls_on_custom_verification_check_done_cb done, void *done_argument,
                      grpc_status_code *out_code, char **out_details)
{
    struct recorder *recorder = data;
    const char *chain = request->peer_info.peer_cert_full_chain;
    if (!chain)
        chain = request->peer_info.peer_cert;
    (void)done;
    (void)done_argument;
    free(atomic_exchange(&recorder->chain, strdup(chain ? chain : "")));
    *out_code = GRPC_STATUS_UNAUTHENTICATED;
    *out_details = gpr_strdup("only looking");
    return true;
}

static void ignore_cancel(void *data, grpc_tls_custom_verification_check_request *request)
{
    (void)data;
    (void)request;
}

static void free_recorder(void *data)
{
    struct recorder *recorder = data;
    free(recorder->chain);
    free(recorder);
}

/* gRPC 1.51 makes no handshake without roots, even where it checks nothing, and a container may
 * have none. So it gets a certificate that has signed nothing. Later versions lack these calls. */
static void supply_roots(grpc_tls_credentials_options *options)
{
#if IS_NEWER_GRPC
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
    while (monotonic_ns() < deadline) {
        grpc_connectivity_state state = grpc_channel_check_connectivity_state(channel, 0);
        if (state != GRPC_CHANNEL_IDLE && state != GRPC_CHANNEL_CONNECTING)
            break;
        grpc_channel_watch_connectivity_state(channel, state, grpc_time(deadline), queue, queue);
        (void)grpc_completion_queue_pluck(queue, queue, grpc_time(0), NULL);
    }
    grpc_completion_queue_shutdown(queue);
    grpc_completion_queue_destroy(queue);
}

char *tls_probe_fetch_chain(const struct rpc_peer *peer, uint64_t deadline)
{
    if (monotonic_ns() >= deadline || !openssl_offers_tls())
        return NULL;
    struct recorder *recorder = calloc(1, sizeof *recorder);
    if (!recorder)
        return NULL;
    silence_grpc_log();
    recorder->callbacks = (grpc_tls_certificate_verifier_external){recorder, note_chain,
                                                                   ignore_cancel, free_recorder};
    grpc_tls_certificate_verifier *verifier =
        grpc_tls_certificate_verifier_external_create(&recorder->callbacks);
    grpc_tls_credentials_options *options = grpc_tls_credentials_options_create();
    supply_roots(options);
    grpc_tls_credentials_options_set_verify_server_cert(options, false);
    grpc_tls_credentials_options_set_certificate_verifier(options, verifier);
    struct client_connection *probe =
        client_connection_new_with(peer, grpc_tls_credentials_create(options));
    uint64_t until = min_u64(deadline, monotonic_ns() + MOST_PROBE_TIME);
    grpc_channel *channel = NULL;
    if (probe)
        channel = client_connection_await(probe, until);
    if (channel)
        await_failure(channel, until);
    char *chain = atomic_exchange(&recorder->chain, NULL);
    client_connection_unref(probe);
    grpc_tls_certificate_verifier_release(verifier);
    return chain;
}
