#include "server/daemon/file_watcher.h"

/* It looks at the files on a timer, since no notification covers swapped links and every file
 * system. */
#define CHECK_INTERVAL (200 * MILLISECOND)

static void run(void *argument)
{
    struct file_watcher *watcher = argument;
    uv_mutex_lock(&watcher->lock);
    while (!watcher->is_stopping) {
        bool wants_reload = watcher->wants_reload;
        watcher->wants_reload = false;
        uv_mutex_unlock(&watcher->lock);

        if (wants_reload)
            reloader_reload(watcher->reloader);
        else
            reloader_check(watcher->reloader);
        bool has_socket_files = listeners_repair(watcher->listeners);
        map_sockets_rewatch(watcher->map_sockets);
        watcher->node->lacks_socket_file = !has_socket_files;

        uv_mutex_lock(&watcher->lock);
        if (!watcher->wants_reload && !watcher->is_stopping)
            uv_cond_timedwait(&watcher->changed, &watcher->lock, CHECK_INTERVAL);
    }
    uv_mutex_unlock(&watcher->lock);
}

gpupool_error *file_watcher_start(struct file_watcher *watcher, struct reloader *reloader,
                                  struct listeners *listeners, struct node *node,
                                  struct map_sockets *map_sockets)
{
    *watcher = (struct file_watcher){
        .reloader = reloader, .listeners = listeners, .node = node, .map_sockets = map_sockets};
    uv_mutex_init(&watcher->lock);
    uv_cond_init(&watcher->changed);
    watcher->has_thread = uv_thread_create(&watcher->thread, run, watcher) == 0;
    if (!watcher->has_thread)
        return error_no_thread();
    return NULL;
}

static void raise_flag(struct file_watcher *watcher, bool *flag)
{
    uv_mutex_lock(&watcher->lock);
    *flag = true;
    uv_cond_signal(&watcher->changed);
    uv_mutex_unlock(&watcher->lock);
}

void file_watcher_reload(struct file_watcher *watcher)
{
    INVARIANT(watcher->has_thread);
    raise_flag(watcher, &watcher->wants_reload);
}

void file_watcher_stop(struct file_watcher *watcher)
{
    if (!watcher->has_thread)
        return;
    raise_flag(watcher, &watcher->is_stopping);
    uv_thread_join(&watcher->thread);
    uv_cond_destroy(&watcher->changed);
    uv_mutex_destroy(&watcher->lock);
    watcher->has_thread = false;
}
