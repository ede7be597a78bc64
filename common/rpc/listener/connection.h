/* One accepted socket, plain or with TLS, whichever protocol it carries.
 *
 * One thread at a time owns a connection, and only that thread reads, writes or closes it. The
 * acceptor owns it until the handshake is over, and then gives it to a thread of the protocol. */
#pragma once

#include <openssl/ssl.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "common/address.h"
#include "common/byte_cursor.h"
#include "common/interrupter.h"
#include "common/rpc/sockets.h"

/* Peers are told apart by a hash of their host or, on a unix socket, of their process. */
enum { ORIGIN_COUNT = 251 };

struct connection {
    /* Fixed once the handshake is over. */
    int fd;
    char peer[ADDRESS_BYTES];
    unsigned origin; /* Below ORIGIN_COUNT. */
    bool is_unix, uses_tls;
    bool is_direct;    /* It speaks the direct protocol, and not HTTP/2. */
    X509 *certificate; /* The client's, if it showed one. It has been verified. */

    /* For the thread that owns it. */
    pthread_t owner;
    const struct interrupter *interrupter;
    SSL *tls_session;
    bool may_have_more; /* OpenSSL may hold bytes or an end of input that epoll cannot see. */

    /* For acceptor.c. */
    uint64_t accepted_at;
    bool is_ready; /* It has sent its first bytes, and waits for its turn to shake hands. */
    TAILQ_ENTRY(connection) in_unserved, in_ready;

    /* For connection_table.c, under the table's lock. Anyone may read `group`. */
    struct connection_group *_Atomic group;
    bool is_listed; /* In its group. If not, it has been hung up on and will soon be closed. */
    TAILQ_ENTRY(connection) in_group;
    uint64_t since; /* When it joined the group or, in a tenant's group, last began a call. */
    _Atomic size_t call_count; /* A direct connection changes it without the lock. */
};

TAILQ_HEAD(connection_list, connection);

/* Takes the descriptor, unless it gives NULL for lack of memory. */
struct connection *connection_new(int fd, const char *peer, unsigned origin);

/* Makes the calling thread the owner. The interrupter is that thread's. */
void connection_take(struct connection *connection, const struct interrupter *interrupter);

/* The peer and the certificate can still be read after the close, until the free. */
void connection_close_socket(struct connection *connection);
void connection_free(struct connection *connection);

/* None of these four waits, and each is false once the connection has ended. A receive lowers the
 * cursor's size to what came. A send advances the cursor past what went. */
bool connection_receive(struct connection *connection, struct byte_cursor *room);
bool connection_send(struct connection *connection, struct byte_cursor *bytes);
bool socket_receive(int fd, struct byte_cursor *room);
bool socket_send(int fd, struct byte_cursor *bytes);
