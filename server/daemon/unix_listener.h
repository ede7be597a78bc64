/* A unix listener's place in the file system: its folder, its lock file, its socket and the map
 * socket beside that. */
#pragma once

#include <sys/stat.h>
#include <sys/un.h>

#include "common/address.h"

struct socket_file {
    struct sockaddr_un name;
    struct stat made;
};

struct listener {
    struct address address; /* As bound: a literal host and the real port. */
    int fd;
    bool is_loopback;

    /* For a unix socket. */
    gid_t group;
    uid_t folder_owner; /* At the start. */
    int lock_fd;        /* Or -1. */
    int map_fd;         /* Or -1, if the path leaves no room for a map socket. */
    struct socket_file file, map_file;
    bool is_lost; /* It could not be made again. */
};

gpupool_error *listener_in_use(const char *address);

/* Makes whichever of them is missing. A socket's descriptor keeps its number. */
gpupool_error *unix_listener_open(struct listener *listener);

/* Whether the paths still lead to this listener's sockets and lock. */
bool unix_listener_is_whole(const struct listener *listener);

/* The first removes the socket's file, and the second all else. They leave a file alone that has
 * become another's. */
void unix_listener_remove(const struct listener *listener);
void unix_listener_close(struct listener *listener);
