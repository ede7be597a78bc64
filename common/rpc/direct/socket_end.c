#include "common/rpc/direct/socket_end.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "common/rpc/sockets.h"

enum { KEEPALIVE_SECONDS = 30, KEEPALIVE_RETRY_SECONDS = 5 };

static void note_failure(struct socket_end *end)
{
    if (errno == EAGAIN || errno == EINTR)
        return;
    end->has_ended = true;
    end->failure = errno;
}

size_t socket_end_receive(struct socket_end *end, void *target, size_t size)
{
    INVARIANT(size > 0);
    if (end->is_drained)
        return 0;
    if (end->interrupter)
        interrupter_begin(end->interrupter);
    ssize_t count = recv(end->fd, target, size, end->may_sleep_once ? 0 : MSG_DONTWAIT);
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
