#include "server/daemon/simulation.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/own_files.h"
#include "common/service/log.h"

#define DRIVER_FOLDER "../lib/gpupool/simulated"
/* Where no file can be. */
#define NO_FOLDER "/dev/null/"

static const struct address *first_socket(const struct options *options)
{
    if (options->vault.text[0])
        return &options->vault;
    for (size_t i = 0; i < options->listen_count; i++)
        if (address_is_unix(&options->listen[i]))
            return &options->listen[i];
    return NULL;
}

/* Through this file, processes share the count of the GPUs' memory. The UUIDs derive from its path,
 * so they last as long as a vault's memory does, and differ between daemons and between nodes. */
static gpupool_error *name_state_file(const struct options *options, char *out, size_t size)
{
    const struct address *socket = first_socket(options);
    char folder[PATH_MAX] = NO_FOLDER;
    const char *path = socket ? socket->path : options->listen[0].text, *gap = "";
    if (*path == '/') {
        *folder = '\0';
    } else if (socket) {
        if (!getcwd(folder, sizeof folder))
            return error_new(STATUS_INTERNAL, "cannot name the current folder: %s",
                             strerror(errno));
        gap = "/";
    }
    int length = snprintf(out, size, "%s%s%s.gpus-", folder, gap, path);
    (void)snprintf(out + length, size - (size_t)length, "%.140s", options->node_name);
    for (char *at = strchr(out + length, '/'); at; at = strchr(at, '/'))
        *at = '_';
    return NULL;
}

gpupool_error *simulation_prepare(const struct options *options)
{
    char state[2 * PATH_MAX];
    TRY(name_state_file(options, state, sizeof state));
    /* It would name real GPUs. */
    unsetenv("CUDA_VISIBLE_DEVICES");
    if (setenv("FAKE_CUDA_DEVICES", options->simulate, 1) != 0 ||
        setenv("FAKE_CUDA_STATE", state, 1) != 0)
        return error_no_memory();
    return NULL;
}

/* The driver would overwrite the file, and trusts what is in it. */
static gpupool_error *make_state_file(const char *path)
{
    struct stat status;
    if (strncmp(path, NO_FOLDER, strlen(NO_FOLDER)) == 0)
        return NULL;
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (fd >= 0)
        close(fd);
    else if (errno != EEXIST)
        log_warning("cannot make %s, so only this process's use of the simulated GPUs counts: %s",
                    path, strerror(errno));
    else if (lstat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid() ||
             status.st_nlink != 1)
        return error_new(STATUS_WRONG_STATE, "%s is not a plain file of this user's; remove it",
                         path);
    return NULL;
}

/* Once it is loaded, the backend gets it when it asks for that name. */
static gpupool_error *load(const char *folder, const char *soname)
{
    char path[2 * PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", folder, soname);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return error_new(STATUS_NOT_FOUND, "cannot load the simulated driver: %s", dlerror());
    if (dlopen(soname, RTLD_NOW | RTLD_NOLOAD) != library)
        return error_new(STATUS_WRONG_STATE,
                         "cannot simulate GPUs, since another %s is loaded; check LD_PRELOAD",
                         soname);
    return NULL;
}

static void print_setting(FILE *stream, const char *name, const char *value)
{
    (void)fprintf(stream, " %s='", name);
    for (; *value; value++)
        if (*value == '\'')
            (void)fputs("'\"'\"'", stream);
        else
            (void)fputc(*value, stream);
    (void)fputc('\'', stream);
}

static gpupool_error *tell_clients(const char *folder, const char *gpus, const char *state)
{
    char *settings = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&settings, &size);
    if (!stream)
        return error_no_memory();
    print_setting(stream, "LD_LIBRARY_PATH", folder);
    (void)fputs("${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}", stream);
    print_setting(stream, "FAKE_CUDA_DEVICES", gpus);
    print_setting(stream, "FAKE_CUDA_STATE", state);
    bool is_whole = fclose(stream) == 0;
    if (is_whole)
        log_info("to map their memory or call CUDA on them, a client needs: export%s", settings);
    free(settings);
    return is_whole ? NULL : error_no_memory();
}

gpupool_error *simulation_start(const struct options *options)
{
    char folder[PATH_MAX], state[2 * PATH_MAX];
    TRY(name_state_file(options, state, sizeof state));
    TRY(error_wrap(own_file_find(DRIVER_FOLDER, folder), "cannot simulate GPUs"));
    TRY(make_state_file(state));
    TRY(load(folder, "libcuda.so.1"));
    TRY(load(folder, "libnvidia-ml.so.1"));
    log_warning("the GPUs are SIMULATED: their bytes are in RAM, and they run no kernels");
    return tell_clients(folder, options->simulate, state);
}
