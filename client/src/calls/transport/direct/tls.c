#include "client/src/calls/transport/direct/tls.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <poll.h>

#include "common/rpc/pem.h"

/* The first is the fastest where the CPU has instructions for AES. */
#define SUITES "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"

static bool add_authority(SSL_CTX *context, X509 *certificate)
{
    return X509_STORE_add_cert(SSL_CTX_get_cert_store(context), certificate) == 1;
}

static bool configure(SSL_CTX *context, const struct pems *pems)
{
    static const unsigned char protocols[] = ALPN_LIST;
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN);
    return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
           SSL_CTX_set_ciphersuites(context, SUITES) == 1 &&
           SSL_CTX_set_alpn_protos(context, protocols, sizeof protocols - 1) == 0 &&
           pem_add_each(context, pems->ca, add_authority) &&
           (!pems->cert || pem_use_identity(context, pems->cert, pems->key));
}

static bool expect_name(SSL *session, const char *name)
{
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), name) == 1)
        return true;
    SSL_set_hostflags(session,
                      X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS | X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
    return *name && *name != '.' && SSL_set1_host(session, name) == 1 &&
           SSL_set_tlsext_host_name(session, name) == 1;
}

static SSL *new_session(const struct rpc_peer *peer, uint64_t *out_pem_version)
{
    struct pems pems;
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    SSL *session = NULL;
    if (credentials_copy_pems(peer->credentials, &pems) && context && configure(context, &pems))
        session = SSL_new(context);
    *out_pem_version = pems.cert ? pems.version : 0;
    pems_clear(&pems);
    SSL_CTX_free(context);
    return session;
}

static bool run_handshake(struct direct_connection *connection)
{
    struct link *link = &connection->link;
    for (;;) {
        link_note_input(link);
        enum tls_progress progress = tls_end_connect(&link->tls);
        if (progress == TLS_FAILED || !direct_flush(connection))
            return false;
        if (progress == TLS_DONE)
            return true;
        if (!direct_await_socket(connection, POLLIN))
            return false;
    }
}

bool direct_shake_hands(struct direct_connection *connection, const struct rpc_peer *peer)
{
    struct link *link = &connection->link;
    ERR_set_mark();
    SSL *session = new_session(peer, &connection->pem_version);
    bool is_done = false;
    if (session && tls_end_open(&link->tls, session, &link->socket)) {
        tls_end_read_ahead(&link->tls);
        is_done = expect_name(session, expected_server_name(peer)) && run_handshake(connection);
    }
    ERR_pop_to_mark();
    return is_done;
}
