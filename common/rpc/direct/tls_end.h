/* TLS over a socket_end, once the handshake is over or, for a client, from its start.
 *
 * Records are gathered in a buffer and sent together, which saves most of the system calls. It also
 * means that a send never has to be repeated with the same bytes, as OpenSSL would ask, so those
 * may be pool memory that is pinned for just that call. */
#pragma once

#include <openssl/ssl.h>

#include "common/rpc/direct/socket_end.h"

/* All zero is no TLS. */
struct tls_end {
    SSL *session; /* It stays its maker's, who frees it without using it again. */
    struct socket_end *socket;
    uint8_t *records; /* Those that wait to be sent, from `sent_bytes` to `record_bytes`. */
    size_t sent_bytes, record_bytes;
    unsigned reads_left; /* Of the socket, within one receive. */
};

/* After the handshake: whether the two sides have agreed on the direct protocol. */
bool tls_has_chosen_direct(const SSL *session);

/* False without memory. It needs closing either way. */
bool tls_end_open(struct tls_end *end, SSL *session, struct socket_end *socket);
void tls_end_close(struct tls_end *end);

/* Takes a client's handshake as far as the bytes that have come allow. It needs a flush then. */
enum tls_progress { TLS_FAILED, TLS_NEEDS_INPUT, TLS_DONE };
enum tls_progress tls_end_connect(struct tls_end *end);

/* From now on it reads many records at once. The next buffer that OpenSSL makes is large, and it
 * keeps that one. */
void tls_end_read_ahead(struct tls_end *end);

/* A failure ends the socket. Both return how many bytes they moved, which may be none. */
size_t tls_end_receive(struct tls_end *end, void *target, size_t size);
size_t tls_end_send(struct tls_end *end, const void *source, size_t size);

/* False while records still wait. */
bool tls_end_flush(struct tls_end *end);
