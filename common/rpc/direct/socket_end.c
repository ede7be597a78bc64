#include "common/rpc/direct/socket_end.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "common/iov_reader.h"
#include "common/rpc/sockets.h"

enum { KEEPALIVE_SECONDS = 30, KEEPALIVE_RETRY_SECONDS = 5 };

static void note_failure(struct socket_end *end)
{
    if (errno == EAGAIN || errno == EINTR)
        return;
    end->has_ended = true;
    end->failure = errno;
}

static ssize_t receive(int fd, const struct iovec *parts, size_t count, int flags)
{
    /* It is a little faster. */
    if (count == 1)
        return recv(fd, parts->iov_base, parts->iov_len, flags);
    return recvmsg(fd, &(struct msghdr){.msg_iov = (struct iovec *)parts, .msg_iovlen = count},
                   flags);
}

size_t socket_end_receive(struct socket_end *end, const struct iovec *parts, size_t part_count)
{
    size_t size = iov_total_bytes(parts, part_count);
    INVARIANT(size > 0);
    if (end->is_drained)
        return 0;
    if (end->interrupter)
        interrupter_begin(end->interrupter);
    ssize_t count = receive(end->fd, parts, part_count, end->may_sleep_once ? 0 : MSG_DONTWAIT);
    end->may_sleep_once = false;
    if (end->interrupter)
        interrupter_end(end->interrupter);

    if (count < 0) {
        end->is_drained = errno != EINTR;
        note_failure(end);
        return 0;
    }
    if (count == 0)
        end->has_ended = true;
    end->is_drained = (size_t)count < size;
    return (size_t)count;
}

size_t socket_end_send(struct socket_end *end, struct iovec *parts, size_t count, bool has_more)
{
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (has_more ? MSG_MORE : 0);
    ssize_t sent = sendmsg(end->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, flags);
    if (sent >= 0)
        return (size_t)sent;
    note_failure(end);
    return 0;
}

void socket_end_keep_alive(const struct socket_end *end)
{
    socket_set_option(end->fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    socket_set_option(end->fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_SECONDS);
    socket_set_option(end->fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_RETRY_SECONDS);
}
