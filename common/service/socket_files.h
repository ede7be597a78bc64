/* A unix listener's place in the file system: its folder, its lock file and its sockets. */
#pragma once

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "common/address.h"

/* Not SOMAXCONN, which is 128 in the headers of glibc 2.28. The kernel may allow fewer. */
enum { LISTEN_BACKLOG = 4096 };

#define NO_GROUP ((gid_t)-1)

/* The folder and the lock file, which go with one address. */
struct socket_place {
    struct address address;
    gid_t group;
    uid_t folder_owner; /* When it was first taken. */
    int lock_fd;        /* Or -1. */
};

struct socket_file {
    struct sockaddr_un name;
    int type;
    mode_t mode;
    int fd; /* Or -1. */
    struct stat made;
};

/* Neither touches the file system. */
struct socket_place socket_place_of(const struct address *address, gid_t group);
struct socket_file socket_file_of(const char *path, int type, mode_t mode);

gpupool_error *address_in_use(const char *address);

/* Each makes whatever is missing, so it also repairs. A socket's descriptor keeps its number. */
gpupool_error *socket_place_take(struct socket_place *place);
gpupool_error *socket_file_make(struct socket_file *file, const struct socket_place *place);

/* Whether the path still leads to what was made. */
bool socket_place_is_held(const struct socket_place *place);
bool socket_file_is_there(const struct socket_file *file);

/* These leave a file alone that has become another's. */
void socket_file_close(struct socket_file *file);
void socket_place_leave(struct socket_place *place);
