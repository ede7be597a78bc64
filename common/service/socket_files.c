#include "common/service/socket_files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/interrupter.h"
#include "common/text.h"

static gpupool_error *system_error(const char *action, const char *subject)
{
    return error_new(STATUS_UNAVAILABLE, "cannot %s %s: %s", action, subject, strerror(errno));
}

gpupool_error *address_in_use(const char *address)
{
    return error_new(STATUS_UNAVAILABLE, "%s is already in use; is another %s running there?",
                     address, program_invocation_short_name);
}

struct lock_path {
    char text[ADDRESS_BYTES];
};

static struct lock_path lock_path_of(const struct address *address)
{
    struct lock_path path;
    (void)snprintf(path.text, sizeof path.text, "%s.lock", address->path);
    return path;
}

static gpupool_error *make_folder(const struct address *address, gid_t group)
{
    char copy[sizeof address->path];
    text_copy(copy, sizeof copy, address->path);
    const char *folder = dirname(copy);
    if (mkdir(folder, 0700) != 0) {
        if (errno == EEXIST)
            return NULL;
        return system_error("make the folder", folder);
    }
    if (group != NO_GROUP && (chown(folder, (uid_t)-1, group) != 0 || chmod(folder, 0750) != 0))
        return system_error("give --socket-group the folder", folder);
    return NULL;
}

/* A lock file decides who has the path, since two daemons could both find a socket stale. */
static gpupool_error *take_lock(struct socket_place *place)
{
    struct lock_path path = lock_path_of(&place->address);
    for (;;) {
        int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (fd < 0)
            return system_error("open", path.text);
        if (flock(fd, LOCK_EX | LOCK_NB) != 0) {
            gpupool_error *error;
            if (errno == EWOULDBLOCK)
                error = address_in_use(place->address.text);
            else
                error = system_error("lock", path.text);
            close(fd);
            return error;
        }
        /* A daemon that was just stopping may have removed the file that is now locked. */
        struct stat held;
        if (fstat(fd, &held) != 0 || held.st_nlink > 0) {
            if (place->lock_fd >= 0)
                close(place->lock_fd);
            place->lock_fd = fd;
            return NULL;
        }
        close(fd);
    }
}

/* A stale socket may be replaced, but no file and no other program's live socket. */
static gpupool_error *require_vacant(const struct sockaddr_un *name, int type)
{
    struct stat file;
    if (lstat(name->sun_path, &file) != 0)
        return NULL;
    if (!S_ISSOCK(file.st_mode))
        return error_new(STATUS_UNAVAILABLE, "%s exists and is not a socket", name->sun_path);
    int fd = socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return system_error("probe", name->sun_path);
    bool is_stale =
        connect(fd, (const struct sockaddr *)name, sizeof *name) != 0 && errno == ECONNREFUSED;
    close(fd);
    if (!is_stale)
        return address_in_use(name->sun_path);
    return NULL;
}

static bool leads_to(const char *path, const struct stat *known)
{
    struct stat found;
    return lstat(path, &found) == 0 && found.st_dev == known->st_dev &&
           found.st_ino == known->st_ino;
}

bool socket_place_is_held(const struct socket_place *place)
{
    struct stat held;
    return place->lock_fd >= 0 && fstat(place->lock_fd, &held) == 0 &&
           leads_to(lock_path_of(&place->address).text, &held);
}

bool socket_file_is_there(const struct socket_file *file)
{
    return leads_to(file->name.sun_path, &file->made);
}

static void remove_file(const struct socket_file *file)
{
    if (socket_file_is_there(file))
        unlink(file->name.sun_path);
}

/* Nobody can connect before it listens, and by then the group and the mode are right. */
static gpupool_error *bind_and_listen(int fd, struct socket_file *file, gid_t group)
{
    const char *path = file->name.sun_path;
    unlink(path);
    if (bind(fd, (const struct sockaddr *)&file->name, sizeof file->name) != 0)
        return system_error("listen on", path);
    gpupool_error *error = NULL;
    if (lchown(path, (uid_t)-1, group) != 0 || chmod(path, file->mode) != 0)
        error = system_error("give --socket-group the socket", path);
    else if (listen(fd, LISTEN_BACKLOG) != 0 || lstat(path, &file->made) != 0)
        error = system_error("listen on", path);
    if (error)
        unlink(path);
    return error;
}

/* This closes the old socket, with the connections that wait on it. */
static bool take_place_of(int old, int fresh)
{
    struct interrupter interrupter;
    (void)interrupter_open(&interrupter);
    interrupter_begin(&interrupter);
    bool has_place = dup3(fresh, old, O_CLOEXEC) >= 0;
    interrupter_close(&interrupter);
    return has_place;
}

gpupool_error *socket_file_make(struct socket_file *file, const struct socket_place *place)
{
    if (socket_file_is_there(file))
        return NULL;
    TRY(require_vacant(&file->name, file->type));
    int fresh = socket(AF_UNIX, file->type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fresh < 0)
        return system_error("listen on", file->name.sun_path);
    gpupool_error *error = bind_and_listen(fresh, file, place->group);
    if (!error && file->fd >= 0 && !take_place_of(file->fd, fresh)) {
        error = system_error("listen on", file->name.sun_path);
        remove_file(file);
    }
    if (error || file->fd >= 0)
        close(fresh);
    else
        file->fd = fresh;
    return error;
}

/* Once a folder in /tmp is gone anyone can make it, and could then swap the socket. */
static gpupool_error *require_same_owner(struct socket_place *place)
{
    char copy[sizeof place->address.path];
    text_copy(copy, sizeof copy, place->address.path);
    const char *path = dirname(copy);
    struct stat folder;
    if (lstat(path, &folder) != 0)
        return system_error("examine", path);
    if (place->lock_fd < 0)
        place->folder_owner = folder.st_uid;
    if (folder.st_uid == place->folder_owner || folder.st_uid == geteuid() || folder.st_uid == 0)
        return NULL;
    return error_new(STATUS_UNAVAILABLE, "the folder %s has become another user's", path);
}

gpupool_error *socket_place_take(struct socket_place *place)
{
    TRY(make_folder(&place->address, place->group));
    TRY(require_same_owner(place));
    if (socket_place_is_held(place))
        return NULL;
    return take_lock(place);
}

struct socket_place socket_place_of(const struct address *address, gid_t group)
{
    return (struct socket_place){.address = *address, .group = group, .lock_fd = -1};
}

struct socket_file socket_file_of(const char *path, int type, mode_t mode)
{
    struct socket_file file = {.name.sun_family = AF_UNIX, .type = type, .mode = mode, .fd = -1};
    text_copy(file.name.sun_path, sizeof file.name.sun_path, path);
    return file;
}

void socket_file_close(struct socket_file *file)
{
    if (file->fd < 0)
        return;
    remove_file(file);
    close(file->fd);
    file->fd = -1;
}

void socket_place_leave(struct socket_place *place)
{
    if (socket_place_is_held(place))
        unlink(lock_path_of(&place->address).text);
    if (place->lock_fd >= 0)
        close(place->lock_fd);
    place->lock_fd = -1;
}
