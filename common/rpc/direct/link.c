#include "common/rpc/direct/link.h"

#include <string.h>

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
        (void)socket_end_receive(&link->socket, wake_ups, sizeof wake_ups);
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
        return done + socket_end_receive(&link->socket, target + done, size - done);
    in->end = socket_end_receive(&link->socket, in->bytes, sizeof in->bytes);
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

/* ---- Sending ---- */

/* Sends what is buffered and then the given bytes, and returns how many of the latter went. */
static size_t send_through(struct link *link, const void *source, size_t size, bool has_more)
{
    struct link_buffer *out = &link->out;
    size_t buffered = count_bytes(out), sent;
    if (link->tls.session) {
        sent = tls_end_send(&link->tls, out->bytes + out->start, buffered);
        if (sent == buffered)
            sent += tls_end_send(&link->tls, source, size);
    } else {
        struct iovec parts[] = {{out->bytes + out->start, buffered}, {(void *)source, size}};
        sent = socket_end_send(&link->socket, parts, COUNT_OF(parts), has_more);
    }
    consume(out, min_u64(sent, buffered));
    return subtract_floor(sent, buffered);
}

size_t link_send(struct link *link, const void *source, size_t size, bool is_last)
{
    if (link_has_ring(link))
        return ring_send(&link->ring, source, size);
    struct link_buffer *out = &link->out;
    if (size > sizeof out->bytes - out->end)
        return send_through(link, source, size, !is_last);
    memcpy(out->bytes + out->end, source, size);
    out->end += size;
    return size;
}

bool link_flush(struct link *link)
{
    if (link_has_ring(link)) {
        ring_flush(&link->ring);
        return true;
    }
    if (count_bytes(&link->out) > 0)
        (void)send_through(link, NULL, 0, false);
    return count_bytes(&link->out) == 0 && (!link->tls.session || tls_end_flush(&link->tls));
}
