/* gpupool get: copies a name's bytes to a file. Its lease holds the memory meanwhile, so an rm
 * does not disturb it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/support/command.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/name_locations.h"
#include "client/cli/support/or_exit.h"
#include "client/cli/support/output_file.h"
#include "client/cli/support/progress.h"

struct get {
    struct cli *cli;
    const char *name, *path;
    gpupool_contents *contents;
    char *buffer;
    uint64_t size_bytes, done_bytes;
    struct progress progress;
};

static bool is_stdout(const char *path)
{
    return strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
}

static gpupool_error *write_buffer(const struct get *get, int fd, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, get->buffer + done, size - done);
        TRY(interrupt_check());
        if (count >= 0) {
            done += (size_t)count;
        } else if (errno != EINTR) {
            const char *shown_path = is_stdout(get->path) ? "stdout" : get->path;
            return error_new(STATUS_INTERNAL, "cannot write %s: %s", shown_path, strerror(errno));
        }
    }
    return NULL;
}

static gpupool_error *copy_block(struct get *get, int fd, const char *block, size_t size)
{
    for (size_t at = 0; at < size; at += COPY_PIECE_BYTES) {
        size_t count = min_u64(size - at, COPY_PIECE_BYTES);
        /* On a terminal, the bar would be drawn over the bytes. */
        if (!isatty(fd))
            progress_copy(&get->progress, get->done_bytes, get->size_bytes);
        TRY(gpupool_read(get->cli->client, get->buffer, block + at, count));
        TRY(write_buffer(get, fd, count));
        get->done_bytes += count;
    }
    return NULL;
}

static gpupool_error *copy_all(struct get *get, int fd)
{
    const gpupool_contents *contents = get->contents;
    gpupool_error *error = NULL;
    for (size_t i = 0; i < contents->count; i++)
        get->size_bytes += contents->sizes[i];
    for (size_t i = 0; i < contents->count && !error; i++)
        error = copy_block(get, fd, contents->pointers[i], contents->sizes[i]);
    progress_clear(&get->progress);
    INVARIANT(error || get->done_bytes == get->size_bytes);
    return error;
}

static gpupool_error *fetch(struct get *get, const struct name_locations *locations)
{
    const struct name_location *location = NULL;
    gpupool_lease *lease = NULL;
    struct output_file file;
    TRY(name_locations_find(locations, get->name, &location));
    if (!location->is_sealed)
        return error_new(STATUS_NOT_FOUND, "\"%s\" is still being written; see gpupool names",
                         get->name);
    interrupt_catch();
    TRY(gpupool_lease_acquire(get->cli->client, location->device, NULL, &lease));
    TRY(gpupool_name_open(lease, get->name, NULL, &get->contents));
    if (is_stdout(get->path)) {
        output_count_item(&get->cli->output);
        return copy_all(get, STDOUT_FILENO);
    }
    TRY(output_file_open(&file, get->path));
    gpupool_error *error = copy_all(get, fileno(file.stream));
    TRY(error_first(error, output_file_close(&file, !error)));
    report_name(get->cli, location, get->name, "copied from", get->size_bytes);
    return NULL;
}

static gpupool_error *check_get(struct options *options)
{
    if (options->json && is_stdout(options->operands.items[1]))
        return error_new(STATUS_INVALID_ARGUMENT, "--json and the file - both need stdout");
    return name_check(options->operands.items[0]);
}

static int run_get(struct cli *cli)
{
    struct get get = {.cli = cli,
                      .name = cli->options.operands.items[0],
                      .path = cli->options.operands.items[1],
                      .buffer = or_exit(malloc(COPY_PIECE_BYTES))};
    struct name_locations locations;
    output_begin(&cli->output, "names");
    if (name_locations_list(cli, &locations) && name_locations_look_up(cli, &locations, get.name))
        output_failure(&cli->output, fetch(&get, &locations));
    name_locations_free(&locations);
    gpupool_contents_free(get.contents);
    free(get.buffer);
    return output_end(&cli->output);
}

const struct command get_command = {
    .name = "get",
    .summary = "copy a name's bytes to a file; - is stdout",
    .flags = TAKES(DEVICE),
    .operands = {"NAME", "FILE"},
    .completion = "FILE",
    .check = check_get,
    .run = run_get,
};
