/* The server's end of TLS, on OpenSSL. */
#pragma once

#include <openssl/ssl.h>
#include <uv.h>

#include "common/rpc/listener/connection.h"
#include "common/rpc/server.h"

/* The certificate and the client CA that new connections get. One thread sets them. */
struct tls_server {
    _Atomic bool is_on;
    char *client_ca; /* The PEM text, or NULL. */
    uv_mutex_t lock;
    SSL_CTX *context; /* Under the lock. */
};

void tls_server_init(struct tls_server *server);
void tls_server_destroy(struct tls_server *server);

/* As rpc_server_set_tls describes. A failure changes nothing. */
gpupool_error *tls_server_set(struct tls_server *server, const struct rpc_tls *given);

/* Only once it is on. NULL without memory. */
SSL *tls_server_new_session(struct tls_server *server);

gpupool_error *tls_context_new(const struct rpc_tls *texts, SSL_CTX **out);

/* Why OpenSSL's last call on this thread failed. It clears the thread's errors. */
const char *tls_take_failure(void);

/* After a handshake: why the client must not be served, or NULL. A bad certificate gets through the
 * handshake, because clients make more sense of a silent close than of an alert. */
const char *tls_find_fault(const SSL *session);

/* How a connection is secured. It shows `visit` the common name of the client's certificate, and
 * each of its alternative names. */
enum rpc_security tls_describe(const struct connection *connection,
                               void (*visit)(void *state, struct rpc_text name), void *state);
