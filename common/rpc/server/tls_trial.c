/* Tries a certificate and its key in a handshake in memory, before any client depends on them. */
#include <openssl/x509_vfy.h>
#include <openssl/x509v3.h>

#include "common/rpc/listener/tls.h"

static bool advance_handshake(SSL *session)
{
    int result = SSL_do_handshake(session);
    int error = SSL_get_error(session, result);
    return result == 1 || error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
}

static gpupool_error *shake_hands(SSL *server, SSL *client)
{
    BIO *one, *other;
    if (!server || !client || BIO_new_bio_pair(&one, 0, &other, 0) != 1)
        return error_no_memory();
    SSL_set_bio(server, one, one);
    SSL_set_bio(client, other, other);
    SSL_set_accept_state(server);
    SSL_set_connect_state(client);
    while (!SSL_is_init_finished(client) || !SSL_is_init_finished(server)) {
        if (advance_handshake(client) && advance_handshake(server))
            continue;
        const char *failure = tls_take_failure(), *fault = tls_find_fault(client);
        return error_new(STATUS_INVALID_ARGUMENT, "a trial handshake fails (%s)",
                         fault ? fault : failure);
    }
    return NULL;
}

/* A client that has the issuer checks this. Later releases of OpenSSL check it nowhere else. */
static bool is_weakly_signed(X509 *certificate)
{
    enum { LEAST_BITS = 112 };
    int bits;
    return !(X509_get_extension_flags(certificate) & EXFLAG_SS) &&
           X509_get_signature_info(certificate, NULL, NULL, &bits, NULL) == 1 && bits < LEAST_BITS;
}

/* The daemon does not have the CA that its clients trust, so any issuer will do. */
static int forgive_issuer(int is_good, X509_STORE_CTX *check)
{
    int fault = X509_STORE_CTX_get_error(check);
    if (fault != X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY &&
        fault != X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE &&
        fault != X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT &&
        fault != X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN)
        return is_good;
    bool is_weak = is_weakly_signed(X509_STORE_CTX_get_current_cert(check));
    X509_STORE_CTX_set_error(check, is_weak ? X509_V_ERR_CA_MD_TOO_WEAK : X509_V_OK);
    return !is_weak;
}

gpupool_error *rpc_tls_try(const char *certificate, const char *key)
{
    SSL_CTX *server_context;
    TRY(tls_context_new(&(struct rpc_tls){certificate, key, NULL}, &server_context));
    SSL_CTX *client_context = SSL_CTX_new(TLS_client_method());
    if (client_context) {
        SSL_CTX_set_security_level(client_context, 2);
        SSL_CTX_set_verify(client_context, SSL_VERIFY_PEER, forgive_issuer);
    }
    SSL *server = SSL_new(server_context), *client = SSL_new(client_context);
    gpupool_error *error = shake_hands(server, client);
    SSL_free(client);
    SSL_free(server);
    SSL_CTX_free(client_context);
    SSL_CTX_free(server_context);
    return error;
}
