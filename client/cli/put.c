/* gpupool put. Until the seal, all that it has made belongs to its lease and ends with it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/draw.h"
#include "client/cli/interrupt.h"
#include "client/cli/places.h"
#include "common/limits.h"

/* A stream's size is not known, so it becomes a row of blocks of this size and a shorter last. */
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

gpupool_error *check_put(struct cli *cli)
{
    return error_wrap(name_check(cli->name), "--name");
}

static gpupool_error *cannot_read(const struct put *put, const char *why)
{
    return error_new(STATUS_INVALID_ARGUMENT, "cannot read %s: %s", put->path, why);
}

static gpupool_error *open_source(struct put *put)
{
    struct stat file;
    bool is_stdin = strcmp(put->path, "-") == 0;
    put->path = is_stdin ? "stdin" : put->path;
    put->fd = is_stdin ? dup(STDIN_FILENO) : open(put->path, O_RDONLY | O_CLOEXEC);
    if (put->fd < 0 || fstat(put->fd, &file) != 0)
        return cannot_read(put, strerror(errno));
    if (S_ISDIR(file.st_mode))
        return cannot_read(put, strerror(EISDIR));
    if (S_ISREG(file.st_mode))
        put->size_bytes =
            subtract_floor((uint64_t)file.st_size, (uint64_t)lseek(put->fd, 0, SEEK_CUR));
    put->buffer = or_exit(malloc(put->size_bytes ? COPY_STEP_BYTES : STREAM_BLOCK_BYTES));
    return NULL;
}

/* Fewer bytes than `size` mean the end. */
static gpupool_error *fill_buffer(struct put *put, size_t size, size_t *out)
{
    for (*out = 0; *out < size;) {
        TRY(interrupt_check());
        progress_copy(&put->progress, put->done_bytes + *out, put->size_bytes);
        ssize_t count = read(put->fd, put->buffer + *out, size - *out);
        if (count == 0)
            break;
        if (count < 0 && errno != EINTR)
            return cannot_read(put, strerror(errno));
        *out += count < 0 ? 0 : (size_t)count;
    }
    return NULL;
}

static gpupool_error *add_block(struct put *put, size_t size)
{
    gpupool_alloc_options options = {.struct_size = sizeof options, .mappable = put->cli->mappable};
    if (put->block_count == MAX_BATCH_ITEMS)
        return error_new(STATUS_LIMIT_EXCEEDED, "a stream can have at most %s; give a file",
                         format_size(MAX_BATCH_ITEMS * STREAM_BLOCK_BYTES).text);
    TRY(gpupool_alloc(put->lease, size, &options, &put->blocks[put->block_count]));
    put->block_count++;
    return NULL;
}

static gpupool_error *copy_file(struct put *put)
{
    for (size_t count = 1; count; put->done_bytes += count) {
        TRY(fill_buffer(put, COPY_STEP_BYTES, &count));
        if (count != min_u64(COPY_STEP_BYTES, put->size_bytes - put->done_bytes))
            return cannot_read(put, "its size changed while it was read");
        if (count)
            TRY(gpupool_write(put->cli->client, (char *)put->blocks[0] + put->done_bytes,
                              put->buffer, count));
    }
    return NULL;
}

static gpupool_error *copy_stream(struct put *put)
{
    for (size_t count = STREAM_BLOCK_BYTES; count == STREAM_BLOCK_BYTES; put->done_bytes += count) {
        TRY(fill_buffer(put, STREAM_BLOCK_BYTES, &count));
        if (count == 0)
            break;
        TRY(error_wrap(add_block(put, count), "after %s", format_size(put->done_bytes).text));
        TRY(gpupool_write(put->cli->client, put->blocks[put->block_count - 1], put->buffer, count));
    }
    return NULL;
}

static gpupool_error *name_is_taken(const char *name, const struct place *place, bool is_sealed)
{
    return error_new(STATUS_WRONG_STATE, "\"%s\" %s on device %u of %s; %s", name,
                     is_sealed ? "exists" : "is being written", place->properties.index,
                     place->properties.server,
                     is_sealed ? "choose another name, or delete it first with gpupool rm"
                               : "choose another name, or wait; see gpupool names");
}

static gpupool_error *become_writer(struct put *put, const struct place *place)
{
    gpupool_memory_stats stats = {.struct_size = sizeof stats};
    gpupool_open_options options = {
        .struct_size = sizeof options, .mode = GPUPOOL_OPEN_CREATE, .wait_ms = 1};
    gpupool_contents *contents = NULL;
    gpupool_error *error = gpupool_name_open(put->lease, put->cli->name, &options, &contents);
    if (error_is(error, STATUS_DEADLINE_EXCEEDED)) {
        /* If the server answers, what ran out was the wait for a rival who has just begun. */
        gpupool_error_free(error);
        TRY(gpupool_get_memory_stats(put->cli->client, place->device, &stats));
        return name_is_taken(put->cli->name, place, false);
    }
    TRY(error);
    bool is_writer = contents->writer;
    gpupool_contents_free(contents);
    return is_writer ? NULL : name_is_taken(put->cli->name, place, true);
}

/* Takes the name and, for a file, the memory. */
static gpupool_error *claim(struct put *put, const struct place *place)
{
    TRY(gpupool_lease_acquire(put->cli->client, place->device, NULL, &put->lease));
    TRY(become_writer(put, place));
    return put->size_bytes ? add_block(put, put->size_bytes) : NULL;
}

static uint64_t room_at(const struct put *put, const struct place *place)
{
    return min_u64(place->stats.allowance_bytes, put->cli->mappable
                                                     ? place->stats.largest_mappable_bytes
                                                     : place->stats.largest_block_bytes);
}

static bool fits_at(const struct put *put, const struct place *place)
{
    return put->size_bytes && room_at(put, place) >= put->size_bytes;
}

/* The tightest fit first. A stream, and a file that fits nowhere, have most hope in the roomiest.
 */
static int compare_places(const void *first, const void *second, void *put)
{
    const struct place *a = first, *b = second;
    if (fits_at(put, a) != fits_at(put, b))
        return fits_at(put, a) ? -1 : 1;
    int order = compare_u64(room_at(put, a), room_at(put, b));
    if (order == 0)
        return compare_u64(a->device, b->device);
    return fits_at(put, a) ? order : -order;
}

static gpupool_error *claim_best(struct put *put, struct places *places, const struct place **out)
{
    for (size_t i = 0; i < places->count; i++)
        if (places->items[i].has_name)
            return name_is_taken(put->cli->name, &places->items[i], places->items[i].is_sealed);
    qsort_r(places->items, places->count, sizeof *places->items, compare_places, put);
    for (*out = places->items;; ++*out) {
        gpupool_error *error = claim(put, *out);
        bool has_lost_race =
            error_is(error, STATUS_OUT_OF_MEMORY) || error_is(error, STATUS_QUOTA_EXCEEDED);
        if (!has_lost_race || *out + 1 == places->items + places->count || !fits_at(put, *out + 1))
            return error;
        gpupool_error_free(error_first(error, gpupool_lease_release(put->lease)));
        put->lease = NULL;
    }
}

static gpupool_error *store(struct put *put, struct places *places)
{
    gpupool_seal_options options = {.struct_size = sizeof options, .keep = true};
    const struct place *place = NULL;
    TRY(claim_best(put, places, &place));
    gpupool_error *error = put->size_bytes ? copy_file(put) : copy_stream(put);
    progress_clear(&put->progress);
    TRY(error);
    /* A pipe also ends when Ctrl-C kills its writer. */
    TRY(interrupt_check());
    TRY(gpupool_name_seal(put->lease, put->cli->name, put->blocks, put->block_count, &options));
    report_name(put->cli, place, put->cli->name, "stored on", put->done_bytes);
    return NULL;
}

void run_put(struct cli *cli)
{
    struct put put = {.cli = cli, .path = cli->operands.items[0], .fd = -1};
    struct places places = {0};
    output_begin(cli, "names");
    gpupool_error *error = open_source(&put);
    if (!error && places_survey(cli, cli->name, &places)) {
        interrupt_catch(COPY_PATIENCE_SECONDS);
        error = store(&put, &places);
    }
    output_failure(cli, error);
    places_free(&places);
    free(put.buffer);
    if (put.fd >= 0)
        close(put.fd);
}
