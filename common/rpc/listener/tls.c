#include "common/rpc/listener/tls.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <stdlib.h>
#include <string.h>

#include "common/rpc/direct/protocol.h"
#include "common/rpc/pem.h"

/* HTTP/2 forbids the other suites of TLS 1.2. */
#define CIPHERS "ECDHE+AESGCM:ECDHE+CHACHA20"
/* What a client without an identity can make a handshake hold. */
enum { MAX_CLIENT_CHAIN_BYTES = 32 * KIB };

static const unsigned char protocols[] = ALPN_LIST;

const char *tls_take_failure(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return reason ? reason : "the connection was closed";
}

static int choose_protocol(SSL *session, const unsigned char **out, unsigned char *out_size,
                           const unsigned char *offered, unsigned offered_size, void *unused)
{
    (void)session;
    (void)unused;
    int result = SSL_select_next_proto((unsigned char **)out, out_size, protocols,
                                       sizeof protocols - 1, offered, offered_size);
    return result == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

/* Lets any certificate through the handshake. tls_find_fault gives the verdict afterwards. */
static int put_off_verdict(int is_good, X509_STORE_CTX *check)
{
    (void)is_good;
    (void)check;
    return 1;
}

const char *tls_find_fault(const SSL *session)
{
    long verdict = SSL_get_verify_result(session);
    return verdict == X509_V_OK ? NULL : X509_verify_cert_error_string(verdict);
}

static bool add_authority(SSL_CTX *context, X509 *certificate)
{
    return X509_STORE_add_cert(SSL_CTX_get_cert_store(context), certificate) == 1 &&
           SSL_CTX_add_client_CA(context, certificate) == 1;
}

static bool configure(SSL_CTX *context, const struct rpc_tls *texts)
{
    /* No session is resumed, so each client is checked against the CA of the moment. */
    SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
    SSL_CTX_set_max_cert_list(context, MAX_CLIENT_CHAIN_BYTES);
    SSL_CTX_set_alpn_select_cb(context, choose_protocol, NULL);
    if (texts->client_ca)
        SSL_CTX_set_verify(context, SSL_VERIFY_PEER, put_off_verdict);
    if (SSL_CTX_get_min_proto_version(context) < TLS1_2_VERSION)
        SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    return SSL_CTX_set_cipher_list(context, CIPHERS) == 1 &&
           pem_use_identity(context, texts->certificate, texts->key) &&
           (!texts->client_ca || pem_add_each(context, texts->client_ca, add_authority));
}

gpupool_error *tls_context_new(const struct rpc_tls *texts, SSL_CTX **out)
{
    ERR_clear_error();
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    if (!context || !configure(context, texts)) {
        SSL_CTX_free(context);
        return error_new(STATUS_INVALID_ARGUMENT, "OpenSSL refuses it (%s)", tls_take_failure());
    }
    *out = context;
    return NULL;
}

/* ---- The server's current context ---- */

void tls_server_init(struct tls_server *server)
{
    *server = (struct tls_server){0};
    uv_mutex_init(&server->lock);
}

void tls_server_destroy(struct tls_server *server)
{
    SSL_CTX_free(server->context);
    free(server->client_ca);
    uv_mutex_destroy(&server->lock);
}

gpupool_error *tls_server_set(struct tls_server *server, const struct rpc_tls *given)
{
    struct rpc_tls texts = *given;
    bool would_add_or_remove_ca = (texts.client_ca == NULL) != (server->client_ca == NULL);
    if (server->is_on && would_add_or_remove_ca)
        texts.client_ca = server->client_ca;
    char *client_ca = NULL;
    if (texts.client_ca) {
        client_ca = strdup(texts.client_ca);
        if (!client_ca)
            return error_no_memory();
    }
    SSL_CTX *context;
    gpupool_error *error = tls_context_new(&texts, &context);
    if (error) {
        free(client_ca);
        return error;
    }
    free(server->client_ca);
    server->client_ca = client_ca;

    uv_mutex_lock(&server->lock);
    SSL_CTX_free(server->context); /* Each session has a reference of its own. */
    server->context = context;
    uv_mutex_unlock(&server->lock);
    server->is_on = true;
    return NULL;
}

SSL *tls_server_new_session(struct tls_server *server)
{
    uv_mutex_lock(&server->lock);
    INVARIANT(server->context);
    SSL *session = SSL_new(server->context);
    uv_mutex_unlock(&server->lock);
    return session;
}

/* ---- A client's names ---- */

static void visit_string(const ASN1_STRING *string, void (*visit)(void *, struct rpc_text),
                         void *state)
{
    unsigned char *text;
    int size = ASN1_STRING_to_UTF8(&text, string);
    if (size < 0)
        return;
    visit(state, (struct rpc_text){(const char *)text, (size_t)size});
    OPENSSL_free(text);
}

static void visit_address(const ASN1_STRING *address, void (*visit)(void *, struct rpc_text),
                          void *state)
{
    char text[INET6_ADDRSTRLEN];
    size_t size = (size_t)ASN1_STRING_length(address);
    if (size != sizeof(struct in_addr) && size != sizeof(struct in6_addr))
        return;
    int family = size == sizeof(struct in_addr) ? AF_INET : AF_INET6;
    inet_ntop(family, ASN1_STRING_get0_data(address), text, sizeof text);
    visit(state, (struct rpc_text){text, strlen(text)});
}

static void visit_names(const X509 *certificate, void (*visit)(void *state, struct rpc_text name),
                        void *state)
{
    const X509_NAME *subject = X509_get_subject_name(certificate);
    int index = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
    if (index >= 0)
        visit_string(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, index)), visit, state);

    GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL);
    for (int i = 0; i < sk_GENERAL_NAME_num(names); i++) {
        int type;
        const ASN1_STRING *value = GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(names, i), &type);
        if (type == GEN_DNS || type == GEN_URI || type == GEN_EMAIL)
            visit_string(value, visit, state);
        else if (type == GEN_IPADD)
            visit_address(value, visit, state);
    }
    GENERAL_NAMES_free(names);
}

enum rpc_security tls_describe(const struct connection *connection,
                               void (*visit)(void *state, struct rpc_text name), void *state)
{
    if (!connection->certificate)
        return connection->uses_tls ? RPC_TLS : RPC_PLAIN;
    visit_names(connection->certificate, visit, state);
    return RPC_TLS_WITH_CERTIFICATE;
}
