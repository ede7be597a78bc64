#include "common/rpc/direct/tls_end.h"

#include <errno.h>
#include <openssl/err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/rpc/direct/protocol.h"

/* The most that one record takes on the wire. */
enum { RECORD_BYTES = SSL3_RT_MAX_PLAIN_LENGTH + 512 };
enum { BUFFER_BYTES = 8 * RECORD_BYTES };
/* Or a peer could keep one receive going for ever, with records that carry no data. */
enum { MAX_READS = 16 };

/* ---- What OpenSSL reads from and writes to ---- */

static int read_socket(BIO *bio, char *target, size_t size, size_t *out_count)
{
    struct tls_end *end = BIO_get_data(bio);
    BIO_clear_retry_flags(bio);
    *out_count = 0;
    if (end->reads_left > 0) {
        end->reads_left--;
        *out_count = socket_end_receive(end->socket, &(struct iovec){target, size}, 1);
    }
    if (*out_count == 0 && !end->socket->has_ended)
        BIO_set_retry_read(bio);
    return *out_count > 0;
}

static int gather_record(BIO *bio, const char *source, size_t size, size_t *out_count)
{
    struct tls_end *end = BIO_get_data(bio);
    BIO_clear_retry_flags(bio);
    *out_count = min_u64(size, BUFFER_BYTES - end->record_bytes);
    memcpy(end->records + end->record_bytes, source, *out_count);
    end->record_bytes += *out_count;
    if (*out_count == 0)
        BIO_set_retry_write(bio);
    return *out_count > 0;
}

static long control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio;
    (void)number;
    (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

/* NULL without memory. It lasts as long as the process. */
static const BIO_METHOD *find_method(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static BIO_METHOD *method;
    pthread_mutex_lock(&lock);
    if (!method) {
        method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "gpupool");
        if (method) {
            BIO_meth_set_read_ex(method, read_socket);
            BIO_meth_set_write_ex(method, gather_record);
            BIO_meth_set_ctrl(method, control);
        }
    }
    const BIO_METHOD *found = method;
    pthread_mutex_unlock(&lock);
    return found;
}

/* ---- The end ---- */

bool tls_has_chosen_direct(const SSL *session)
{
    const unsigned char *name;
    unsigned size;
    SSL_get0_alpn_selected(session, &name, &size);
    return size == strlen(DIRECT_ALPN) && memcmp(name, DIRECT_ALPN, size) == 0;
}

bool tls_end_open(struct tls_end *end, SSL *session, struct socket_end *socket)
{
    *end = (struct tls_end){.session = session, .socket = socket, .records = malloc(BUFFER_BYTES)};
    const BIO_METHOD *method = find_method();
    BIO *bio = end->records && method ? BIO_new(method) : NULL;
    if (!bio)
        return false;
    BIO_set_data(bio, end);
    BIO_set_init(bio, true);
    SSL_set_bio(session, bio, bio);
    return true;
}

void tls_end_close(struct tls_end *end)
{
    free(end->records);
    *end = (struct tls_end){0};
}

enum tls_progress tls_end_connect(struct tls_end *end)
{
    end->reads_left = MAX_READS;
    if (SSL_connect(end->session) == 1)
        return TLS_DONE;
    return !end->socket->has_ended && SSL_want_read(end->session) ? TLS_NEEDS_INPUT : TLS_FAILED;
}

void tls_end_read_ahead(struct tls_end *end)
{
    SSL_set_read_ahead(end->session, 1);
    SSL_set_default_read_buffer_len(end->session, BUFFER_BYTES);
    SSL_clear_mode(end->session, SSL_MODE_RELEASE_BUFFERS);
}

static void note_failure(struct tls_end *end)
{
    ERR_clear_error();
    if (!end->socket->has_ended)
        end->socket->failure = EPROTO;
    end->socket->has_ended = true;
}

size_t tls_end_receive(struct tls_end *end, void *target, size_t size)
{
    size_t done = 0;
    end->reads_left = MAX_READS;
    while (done < size && (!end->socket->is_drained || SSL_has_pending(end->session))) {
        size_t count;
        if (!SSL_read_ex(end->session, (uint8_t *)target + done, size - done, &count)) {
            if (end->socket->has_ended || !SSL_want_read(end->session))
                note_failure(end);
            break;
        }
        done += count;
    }
    return done;
}

static bool send_records(struct tls_end *end, bool has_more)
{
    struct iovec rest = {end->records + end->sent_bytes, end->record_bytes - end->sent_bytes};
    if (rest.iov_len > 0)
        end->sent_bytes += socket_end_send(end->socket, &rest, 1, has_more);
    if (end->sent_bytes < end->record_bytes)
        return false;
    end->sent_bytes = 0;
    end->record_bytes = 0;
    return true;
}

size_t tls_end_send(struct tls_end *end, const void *source, size_t size)
{
    size_t done = 0;
    while (done < size) {
        if (end->record_bytes + RECORD_BYTES > BUFFER_BYTES && !send_records(end, true))
            break;
        size_t count;
        if (!SSL_write_ex(end->session, (const uint8_t *)source + done,
                          min_u64(size - done, SSL3_RT_MAX_PLAIN_LENGTH), &count)) {
            note_failure(end);
            break;
        }
        done += count;
    }
    return done;
}

bool tls_end_flush(struct tls_end *end)
{
    return send_records(end, false);
}
