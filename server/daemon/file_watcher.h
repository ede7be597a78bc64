/* A thread that reloads the config and repairs socket files. A file system can hang, and must then
 * hold up neither the timers nor the signals. */
#pragma once

#include <uv.h>

#include "server/daemon/listeners.h"
#include "server/daemon/reload.h"
#include "server/map_socket/map_socket.h"

/* It starts zeroed. */
struct file_watcher {
    struct reloader *reloader;
    struct listeners *listeners;
    struct node *node;
    struct map_sockets *map_sockets; /* Or NULL. */

    uv_thread_t thread;
    bool has_thread;
    uv_mutex_t lock;
    uv_cond_t changed;
    bool wants_reload, is_stopping;
};

/* The reloader and the listeners are its own until it stops. It tells the node when a socket file
 * is lacking. */
gpupool_error *file_watcher_start(struct file_watcher *watcher, struct reloader *reloader,
                                  struct listeners *listeners, struct node *node,
                                  struct map_sockets *map_sockets);

/* Has it read the files, changed or not. */
void file_watcher_reload(struct file_watcher *watcher);

void file_watcher_stop(struct file_watcher *watcher);
