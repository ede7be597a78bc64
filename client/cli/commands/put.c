/* gpupool put: stores a file under a name. Until the name is sealed, all that the command has made
 * belongs to its lease, and ends with it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/support/command.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/name_locations.h"
#include "client/cli/support/or_exit.h"
#include "client/cli/support/progress.h"
#include "common/units.h"

/* A stream's size is not known, so it is stored in blocks of this size and a shorter last one. */
#define STREAM_BLOCK_BYTES (64 * MIB)

struct put {
    struct cli *cli;
    const char *path;
    int fd;
    uint64_t size_bytes; /* 0 for a stream, and for a file that claims to be empty as in /proc. */
    char *buffer;

    gpupool_lease *lease;
    void *blocks[MAX_BATCH_ITEMS];
    size_t block_count;
    uint64_t done_bytes;
    struct progress progress;
};

/* ---- Copying ---- */

static gpupool_error *cannot_read(const struct put *put, const char *why)
{
    return error_new(STATUS_INVALID_ARGUMENT, "cannot read %s: %s", put->path, why);
}

static gpupool_error *open_source(struct put *put)
{
    struct stat file;
    if (strcmp(put->path, "-") == 0) {
        put->path = "stdin";
        put->fd = dup(STDIN_FILENO);
    } else {
        put->fd = open(put->path, O_RDONLY | O_CLOEXEC);
    }
    if (put->fd < 0 || fstat(put->fd, &file) != 0)
        return cannot_read(put, strerror(errno));
    if (S_ISDIR(file.st_mode))
        return cannot_read(put, strerror(EISDIR));
    if (S_ISREG(file.st_mode))
        put->size_bytes =
            subtract_floor((uint64_t)file.st_size, (uint64_t)lseek(put->fd, 0, SEEK_CUR));
    put->buffer = or_exit(malloc(put->size_bytes ? COPY_PIECE_BYTES : STREAM_BLOCK_BYTES));
    return NULL;
}

/* Reads `size` bytes, or fewer if the source ends first. */
static gpupool_error *fill_buffer(struct put *put, size_t size, size_t *out_count)
{
    size_t filled = 0;
    while (filled < size) {
        TRY(interrupt_check());
        progress_copy(&put->progress, put->done_bytes + filled, put->size_bytes);
        ssize_t count = read(put->fd, put->buffer + filled, size - filled);
        if (count == 0)
            break;
        if (count > 0)
            filled += (size_t)count;
        else if (errno != EINTR)
            return cannot_read(put, strerror(errno));
    }
    *out_count = filled;
    return NULL;
}

static gpupool_error *add_block(struct put *put, size_t size)
{
    gpupool_alloc_options options = {.struct_size = sizeof options,
                                     .mappable = put->cli->options.mappable};
    if (put->block_count == MAX_BATCH_ITEMS)
        return error_new(STATUS_LIMIT_EXCEEDED, "a stream can have at most %s; give a file",
                         format_size(MAX_BATCH_ITEMS * STREAM_BLOCK_BYTES).text);
    TRY(gpupool_alloc(put->lease, size, &options, &put->blocks[put->block_count]));
    put->block_count++;
    return NULL;
}

/* It reads once more at the expected end, to notice a file that has grown. */
static gpupool_error *copy_file(struct put *put)
{
    INVARIANT(put->block_count == 1);
    for (;;) {
        size_t count = 0;
        INVARIANT(put->done_bytes <= put->size_bytes);
        TRY(fill_buffer(put, COPY_PIECE_BYTES, &count));
        if (count != min_u64(COPY_PIECE_BYTES, put->size_bytes - put->done_bytes))
            return cannot_read(put, "its size changed while it was read");
        if (count == 0)
            return NULL;
        TRY(gpupool_write(put->cli->client, (char *)put->blocks[0] + put->done_bytes, put->buffer,
                          count));
        put->done_bytes += count;
    }
}

static gpupool_error *copy_stream(struct put *put)
{
    size_t count = 0;
    do {
        TRY(fill_buffer(put, STREAM_BLOCK_BYTES, &count));
        if (count == 0)
            break;
        TRY(error_wrap(add_block(put, count), "after %s", format_size(put->done_bytes).text));
        TRY(gpupool_write(put->cli->client, put->blocks[put->block_count - 1], put->buffer, count));
        put->done_bytes += count;
    } while (count == STREAM_BLOCK_BYTES);
    return NULL;
}

/* ---- Choosing a device, and claiming the name there ---- */

static gpupool_error *name_is_taken(const char *name, const struct name_location *location,
                                    bool is_sealed)
{
    const gpupool_device_properties *device = &location->properties;
    if (is_sealed)
        return error_new(STATUS_WRONG_STATE,
                         "\"%s\" exists on device %u of %s; "
                         "choose another name, or delete it first with gpupool rm",
                         name, device->index, device->server);
    return error_new(STATUS_WRONG_STATE,
                     "\"%s\" is being written on device %u of %s; "
                     "choose another name, or wait; see gpupool names",
                     name, device->index, device->server);
}

static gpupool_error *become_writer(struct put *put, const struct name_location *location)
{
    gpupool_memory_stats stats = {.struct_size = sizeof stats};
    gpupool_open_options options = {
        .struct_size = sizeof options, .mode = GPUPOOL_OPEN_CREATE, .wait_ms = 1};
    gpupool_contents *contents = NULL;
    gpupool_error *error =
        gpupool_name_open(put->lease, put->cli->options.name, &options, &contents);
    if (error_is(error, STATUS_DEADLINE_EXCEEDED)) {
        /* If the server still answers, what ran out was the wait for another writer. */
        error_free(error);
        TRY(gpupool_get_memory_stats(put->cli->client, location->device, &stats));
        return name_is_taken(put->cli->options.name, location, false);
    }
    TRY(error);
    bool is_writer = contents->writer;
    gpupool_contents_free(contents);
    if (!is_writer)
        return name_is_taken(put->cli->options.name, location, true);
    return NULL;
}

/* Takes the name and, for a file, the memory. */
static gpupool_error *claim(struct put *put, const struct name_location *location)
{
    INVARIANT(!put->lease && put->block_count == 0);
    TRY(gpupool_lease_acquire(put->cli->client, location->device, NULL, &put->lease));
    TRY(become_writer(put, location));
    if (put->size_bytes)
        TRY(add_block(put, put->size_bytes));
    return NULL;
}

static uint64_t room_at(const struct put *put, const struct name_location *location)
{
    const gpupool_memory_stats *stats = &location->stats;
    if (put->cli->options.mappable)
        return min_u64(stats->allowance_bytes, stats->largest_mappable_bytes);
    return min_u64(stats->allowance_bytes, stats->largest_block_bytes);
}

static bool fits_at(const struct put *put, const struct name_location *location)
{
    return put->size_bytes && room_at(put, location) >= put->size_bytes;
}

/* The devices where the file fits come first, the tightest first. The rest follow with the roomiest
 * first, since that is the best hope for a stream, or for a file that seems to fit nowhere. */
static int compare_locations(const void *first, const void *second, void *put)
{
    const struct name_location *a = first, *b = second;
    if (fits_at(put, a) != fits_at(put, b))
        return fits_at(put, a) ? -1 : 1;
    if (room_at(put, a) == room_at(put, b))
        return compare_u64(a->device, b->device);
    if (fits_at(put, a))
        return compare_u64(room_at(put, a), room_at(put, b));
    return compare_u64(room_at(put, b), room_at(put, a));
}

/* If someone else takes the room first, it goes on to the next device where the file fits. */
static gpupool_error *claim_best(struct put *put, struct name_locations *locations,
                                 const struct name_location **out)
{
    struct name_location *items = locations->items;
    INVARIANT(locations->count > 0);
    for (size_t i = 0; i < locations->count; i++)
        if (items[i].has_name)
            return name_is_taken(put->cli->options.name, &items[i], items[i].is_sealed);

    qsort_r(items, locations->count, sizeof *items, compare_locations, put);
    for (size_t i = 0;; i++) {
        *out = &items[i];
        gpupool_error *error = claim(put, &items[i]);
        bool lacks_room =
            error_is(error, STATUS_OUT_OF_MEMORY) || error_is(error, STATUS_QUOTA_EXCEEDED);
        bool has_next = i + 1 < locations->count && fits_at(put, &items[i + 1]);
        if (!lacks_room || !has_next)
            return error;
        error_free(error);
        error_free(gpupool_lease_release(put->lease));
        put->lease = NULL;
    }
}

/* ---- The command ---- */

static gpupool_error *store(struct put *put, struct name_locations *locations)
{
    gpupool_seal_options options = {
        .struct_size = sizeof options, .keep = true, .evictable = put->cli->options.evictable};
    const struct name_location *location = NULL;
    TRY(claim_best(put, locations, &location));
    gpupool_error *error;
    if (put->size_bytes)
        error = copy_file(put);
    else
        error = copy_stream(put);
    progress_clear(&put->progress);
    TRY(error);
    /* A pipe also ends when Ctrl-C kills its writer, and half a stream must not be sealed. */
    TRY(interrupt_check());
    TRY(gpupool_name_seal(put->lease, put->cli->options.name, put->blocks, put->block_count,
                          &options));
    report_name(put->cli, location, put->cli->options.name, "stored on", put->done_bytes);
    return NULL;
}

static gpupool_error *check_put(struct options *options)
{
    return error_wrap(name_check(options->name), "--name");
}

static int run_put(struct cli *cli)
{
    struct put put = {.cli = cli, .path = cli->options.operands.items[0], .fd = -1};
    struct name_locations locations = {0};
    output_begin(&cli->output, "names");
    gpupool_error *error = open_source(&put);
    if (!error && name_locations_list(cli, &locations) &&
        name_locations_look_up(cli, &locations, cli->options.name)) {
        interrupt_catch();
        error = store(&put, &locations);
    }
    output_failure(&cli->output, error);
    name_locations_free(&locations);
    free(put.buffer);
    if (put.fd >= 0)
        close(put.fd);
    return output_end(&cli->output);
}

const struct command put_command = {
    .name = "put",
    .summary = "store a file under a name, until rm",
    .details = "Example: gpupool put model.safetensors --name llama\n\nThe file - is stdin.",
    .name_help = "what to call it",
    .flags = TAKES(DEVICE) | TAKES(MAPPABLE) | TAKES(EVICTABLE),
    .needed_flags = TAKES(NAME),
    .operands = {"FILE"},
    .completion = "FILE",
    .check = check_put,
    .run = run_put,
};
