/* All the parts of a running daemon. startup.c makes them, main_loop.c keeps them going and
 * shutdown.c ends them, all on the main thread. */
#pragma once

#include "server/daemon/file_watcher.h"
#include "server/daemon/listeners.h"
#include "server/daemon/reload.h"
#include "server/direct/direct.h"
#include "server/grpc/methods.h"
#include "server/http/http.h"
#include "server/map_socket/map_socket.h"
#include "server/node/node.h"

/* It starts zeroed. */
struct daemon {
    struct options options; /* As it started with them. */
    struct reloader reloader;
    struct file_watcher file_watcher;
    struct listeners listeners, http_listeners;

    struct access *access;
    struct node node;

    /* The adapters. */
    struct method_table methods;
    struct rpc_server *server;
    struct direct *direct;
    struct rpc_connections connections;
    struct map_sockets *map_sockets;
    struct http *http;

    size_t own_descriptors;    /* Those that it has with no client. */
    size_t extent_descriptors; /* Those that it sets aside for the extents that a vault keeps. */
    size_t found_descriptors;  /* Those that the vault had at the start. */
    size_t kept_granules;      /* The budgets of the heaps whose extents have descriptors. */
    size_t all_granules;       /* With those of the devices that cannot be kept. */
    uint64_t memory_bytes;     /* The machine's, or its cgroup's. */
};

/* Tells the adapters how many descriptors and buffers their connections may take. It is called
 * again and again, since prlimit may change the limit at any time. */
void daemon_share_out_room(struct daemon *daemon);
