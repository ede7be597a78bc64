#include "common/rpc/direct/link.h"

#include <string.h>

#include "common/iov_reader.h"

static size_t count_bytes(const struct link_buffer *buffer)
{
    return buffer->end - buffer->start;
}

static void consume(struct link_buffer *buffer, size_t count)
{
    buffer->start += count;
    if (buffer->start == buffer->end) {
        buffer->start = 0;
        buffer->end = 0;
    }
}

void link_open(struct link *link, int fd)
{
    /* The buffers stay untouched, and so cost no memory until they are used. */
    link->socket = (struct socket_end){.fd = fd};
    link->tls = (struct tls_end){0};
    link->ring = (struct ring){0};
    link->in.start = link->in.end = 0;
    link->out.start = link->out.end = 0;
}

void link_close(struct link *link)
{
    tls_end_close(&link->tls);
    ring_close(&link->ring);
}

void link_use_ring(struct link *link, struct ring ring)
{
    INVARIANT(!link->tls.session && !link_has_ring(link) && count_bytes(&link->out) == 0);
    link->ring = ring;
    consume(&link->in, count_bytes(&link->in));
}

void link_note_input(struct link *link)
{
    link->socket.is_drained = false;
    uint8_t wake_ups[256];
    if (link_has_ring(link))
        (void)socket_end_receive(&link->socket, &(struct iovec){wake_ups, sizeof wake_ups}, 1);
}

/* ---- Receiving ---- */

static size_t take_buffered(struct link_buffer *in, uint8_t *target, size_t size)
{
    size_t count = min_u64(size, count_bytes(in));
    memcpy(target, in->bytes + in->start, count);
    consume(in, count);
    return count;
}

static size_t receive_plain(struct link *link, uint8_t *target, size_t size)
{
    struct link_buffer *in = &link->in;
    size_t done = take_buffered(in, target, size);
    if (done == size)
        return done;
    if (size - done >= sizeof in->bytes)
        return done +
               socket_end_receive(&link->socket, &(struct iovec){target + done, size - done}, 1);
    in->end = socket_end_receive(&link->socket, &(struct iovec){in->bytes, sizeof in->bytes}, 1);
    return done + take_buffered(in, target + done, size - done);
}

size_t link_receive(struct link *link, void *target, size_t size)
{
    if (link_has_ring(link))
        return ring_receive(&link->ring, target, size);
    if (link->tls.session)
        return tls_end_receive(&link->tls, target, size);
    return receive_plain(link, target, size);
}

static bool is_plain(const struct link *link)
{
    return !link_has_ring(link) && !link->tls.session;
}

size_t link_receive_parts(struct link *link, const struct iovec *parts, size_t count)
{
    size_t done = 0, total = iov_total_bytes(parts, count);
    for (size_t i = 0; i < count; i++) {
        if (is_plain(link) && count_bytes(&link->in) == 0 && total - done >= sizeof link->in.bytes)
            return done + socket_end_receive(&link->socket, parts + i, count - i);
        size_t moved = link_receive(link, parts[i].iov_base, parts[i].iov_len);
        done += moved;
        if (moved < parts[i].iov_len)
            break;
    }
    return done;
}

/* ---- Sending ---- */

/* Sends what is buffered and then the parts, and returns how many bytes of the latter went. */
static size_t send_through(struct link *link, const struct iovec *parts, size_t count,
                           bool has_more)
{
    struct link_buffer *out = &link->out;
    size_t buffered = count_bytes(out), sent;
    if (link->tls.session) {
        INVARIANT(count == 1);
        sent = tls_end_send(&link->tls, out->bytes + out->start, buffered);
        if (sent == buffered)
            sent += tls_end_send(&link->tls, parts->iov_base, parts->iov_len);
    } else {
        struct iovec all[1 + LINK_MAX_PARTS];
        INVARIANT(count <= LINK_MAX_PARTS);
        all[0] = (struct iovec){out->bytes + out->start, buffered};
        memcpy(all + 1, parts, count * sizeof *parts);
        sent = socket_end_send(&link->socket, all, 1 + count, has_more);
    }
    consume(out, min_u64(sent, buffered));
    return subtract_floor(sent, buffered);
}

static bool has_room(const struct link_buffer *out, size_t size)
{
    return size <= sizeof out->bytes - out->end;
}

size_t link_send(struct link *link, const void *source, size_t size, bool is_last)
{
    if (link_has_ring(link))
        return ring_send(&link->ring, source, size);
    struct link_buffer *out = &link->out;
    if (!has_room(out, size))
        return send_through(link, &(struct iovec){(void *)source, size}, 1, !is_last);
    memcpy(out->bytes + out->end, source, size);
    out->end += size;
    return size;
}

size_t link_send_parts(struct link *link, const struct iovec *parts, size_t count, bool is_last)
{
    if (is_plain(link) && !has_room(&link->out, iov_total_bytes(parts, count)))
        return send_through(link, parts, count, !is_last);
    size_t done = 0;
    for (size_t i = 0; i < count; i++) {
        size_t moved =
            link_send(link, parts[i].iov_base, parts[i].iov_len, is_last && i + 1 == count);
        done += moved;
        if (moved < parts[i].iov_len)
            break;
    }
    return done;
}

bool link_flush(struct link *link)
{
    if (link_has_ring(link)) {
        ring_flush(&link->ring);
        return true;
    }
    if (count_bytes(&link->out) > 0)
        (void)send_through(link, &(struct iovec){0}, 1, false);
    return count_bytes(&link->out) == 0 && (!link->tls.session || tls_end_flush(&link->tls));
}
