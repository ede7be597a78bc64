/* gpupool get. Its lease holds the memory, so an rm in the meantime does not disturb it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/draw.h"
#include "client/cli/interrupt.h"
#include "client/cli/new_file.h"
#include "client/cli/places.h"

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

gpupool_error *check_get(struct cli *cli)
{
    if (cli->json && is_stdout(cli->operands.items[1]))
        return error_new(STATUS_INVALID_ARGUMENT, "--json and the file - both need stdout");
    return name_check(cli->operands.items[0]);
}

static gpupool_error *write_buffer(const struct get *get, int fd, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, get->buffer + done, size - done);
        TRY(interrupt_check());
        if (count < 0 && errno != EINTR)
            return error_new(STATUS_INTERNAL, "cannot write %s: %s",
                             is_stdout(get->path) ? "stdout" : get->path, strerror(errno));
        done += count < 0 ? 0 : (size_t)count;
    }
    return NULL;
}

static gpupool_error *copy_block(struct get *get, int fd, const char *block, size_t size)
{
    for (size_t at = 0, count; at < size; at += count) {
        count = min_u64(size - at, COPY_STEP_BYTES);
        /* The bar would be drawn over the bytes. */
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
    return error;
}

static gpupool_error *fetch(struct get *get, const struct places *places)
{
    const struct place *place = NULL;
    gpupool_lease *lease = NULL;
    struct new_file file;
    TRY(places_find(places, get->name, &place));
    if (!place->is_sealed)
        return error_new(STATUS_NOT_FOUND, "\"%s\" is still being written; see gpupool names",
                         get->name);
    interrupt_catch(COPY_PATIENCE_SECONDS);
    TRY(gpupool_lease_acquire(get->cli->client, place->device, NULL, &lease));
    TRY(gpupool_name_open(lease, get->name, NULL, &get->contents));
    if (is_stdout(get->path)) {
        get->cli->item_count++;
        return copy_all(get, STDOUT_FILENO);
    }
    TRY(new_file_open(&file, get->path));
    gpupool_error *error = copy_all(get, fileno(file.stream));
    TRY(error_first(error, new_file_close(&file, !error)));
    report_name(get->cli, place, get->name, "copied from", get->size_bytes);
    return NULL;
}

void run_get(struct cli *cli)
{
    struct get get = {.cli = cli,
                      .name = cli->operands.items[0],
                      .path = cli->operands.items[1],
                      .buffer = or_exit(malloc(COPY_STEP_BYTES))};
    struct places places;
    output_begin(cli, "names");
    if (places_survey(cli, get.name, &places))
        output_failure(cli, fetch(&get, &places));
    places_free(&places);
    gpupool_contents_free(get.contents);
    free(get.buffer);
}
