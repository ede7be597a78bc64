#include "common/packet.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Its padding has room for a second descriptor. */
union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

bool packet_address(const char *grpc_path, struct sockaddr_un *out)
{
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    return (size_t)snprintf(out->sun_path, sizeof out->sun_path, "%s.map", grpc_path) <
           sizeof out->sun_path;
}

bool packet_send(int socket, const void *bytes, size_t size, int descriptor)
{
    union control control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, size}, .msg_iovlen = 1};
    if (descriptor >= 0) {
        control.header = (struct cmsghdr){CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

static ssize_t receive(int socket, uint8_t bytes[MAX_PACKET_BYTES], int flags, int *out_descriptor)
{
    union control control;
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, MAX_PACKET_BYTES},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t size = recvmsg(socket, &message, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *out_descriptor = -1;
    if (size < 0)
        return -1;
    int descriptors[sizeof control / sizeof(int)];
    size_t count = 0;
    if (CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS) {
        count = (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(descriptors, CMSG_DATA(&control.header), count * sizeof(int));
    }

    int fault = 0;
    if (count > 1 || message.msg_flags & MSG_TRUNC)
        fault = EMSGSIZE;
    else if (message.msg_flags & MSG_CTRUNC)
        fault = EMFILE;
    if (fault || size == 0) {
        for (size_t i = 0; i < count; i++)
            close(descriptors[i]);
    } else if (count == 1) {
        *out_descriptor = descriptors[0];
    }
    errno = fault;
    return fault ? -1 : size;
}

ssize_t packet_receive(int socket, uint8_t bytes[MAX_PACKET_BYTES], int *out_descriptor)
{
    return receive(socket, bytes, 0, out_descriptor);
}

int packet_peek_descriptor(int socket)
{
    uint8_t unused[MAX_PACKET_BYTES];
    int descriptor;
    (void)receive(socket, unused, MSG_PEEK, &descriptor);
    return descriptor;
}

bool packet_end_input(int socket)
{
    /* With credentials, even an empty packet shows, as control data that has no room. */
    struct msghdr message = {0};
    return shutdown(socket, SHUT_RD) == 0 &&
           setsockopt(socket, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) == 0 &&
           recvmsg(socket, &message, MSG_DONTWAIT | MSG_PEEK) <= 0 &&
           !(message.msg_flags & (MSG_TRUNC | MSG_CTRUNC));
}
