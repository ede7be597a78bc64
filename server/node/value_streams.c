#include "server/node/value_streams.h"

#include <stdlib.h>
#include <string.h>

gpupool_error *value_stream_open(struct value_stream *stream, const struct caller *caller,
                                 enum cache_verb verb, const struct keys_request *request,
                                 bool leads_with_sizes)
{
    *stream = (struct value_stream){.caller = caller};
    TRY(cache_keys_open(&stream->batch, caller, verb, request));
    if (verb == CACHE_PUT)
        return NULL;
    size_t count = stream->batch.count;
    stream->sizes = reallocarray(NULL, count + 1, sizeof *stream->sizes);
    if (!stream->sizes) {
        cache_keys_close(&stream->batch);
        return error_no_memory();
    }
    for (size_t i = 0; i < count; i++)
        stream->sizes[i] = stream->batch.keys[i].size_bytes;
    if (leads_with_sizes)
        stream->unsent_sizes =
            (struct byte_cursor){(uint8_t *)stream->sizes, count * sizeof *stream->sizes};
    return NULL;
}

void value_stream_close(struct value_stream *stream)
{
    cache_keys_close(&stream->batch);
    free(stream->sizes);
}

struct device *value_stream_staging_device(const struct value_stream *stream)
{
    for (size_t i = 0; i < stream->batch.count; i++) {
        const struct batch_key *key = &stream->batch.keys[i];
        if (key->size_bytes && key->device && !key->device->backend->is_host_memory)
            return key->device;
    }
    return NULL;
}

size_t value_stream_next_broken(const struct value_stream *stream, size_t first)
{
    while (first < stream->batch.count &&
           (stream->sizes[first] == 0 || stream->batch.keys[first].is_ok))
        first++;
    return first;
}

/* ---- In place ---- */

static struct value_stream *stream_of_job(struct job *job)
{
    return CONTAINER_OF(job, struct value_stream, batch.page_job.job);
}

static void resume_in_place(struct job *job, gpupool_error *error)
{
    struct value_stream *stream = stream_of_job(job);
    INVARIANT(!error);
    stream->on_page(stream->caller->call);
}

size_t value_stream_move_in_place(struct value_stream *stream, size_t most_bytes,
                                  struct byte_mover mover, void (*on_page)(void *call),
                                  bool *out_waits)
{
    struct byte_cursor *sizes = &stream->unsent_sizes;
    size_t moved_bytes;
    if (sizes->size) {
        moved_bytes = mover_move(mover, sizes->bytes, min_u64(sizes->size, most_bytes));
        cursor_advance(sizes, moved_bytes);
    } else {
        moved_bytes =
            cache_batch_step(&stream->batch, (struct value_bytes){.mover = mover}, most_bytes);
    }
    *out_waits = stream->batch.needs_page;
    if (*out_waits) {
        stream->on_page = on_page;
        cache_batch_ask_for_page(&stream->batch, resume_in_place);
    }
    return moved_bytes;
}

/* ---- In chunks ---- */

static void step_chunk(struct value_stream *stream)
{
    struct chunk *chunk = stream->chunk;
    struct byte_cursor *sizes = &stream->unsent_sizes;
    size_t moved_bytes = min_u64(sizes->size, stream->chunk_left_bytes);
    if (moved_bytes) {
        memcpy(chunk->target, sizes->bytes, moved_bytes);
        cursor_advance(sizes, moved_bytes);
    } else {
        struct value_bytes bytes = {.target = chunk->target,
                                    .source = chunk->target ? NULL : &chunk->source};
        moved_bytes = cache_batch_step(&stream->batch, bytes, stream->chunk_left_bytes);
    }
    SUBTRACT(stream->chunk_left_bytes, moved_bytes);
    if (chunk->target)
        chunk->target += moved_bytes;
}

/* NULL if the next bytes need no device. */
static struct device *next_device(const struct value_stream *stream)
{
    return stream->unsent_sizes.size ? NULL : cache_batch_device(&stream->batch);
}

static void take_turn(struct task *task);

/* Even bytes that need no device stay with their key's, so that another's trouble is not theirs. */
static struct device *device_of_turn(const struct value_stream *stream)
{
    const struct cache_batch *batch = &stream->batch;
    struct device *device = batch->left_bytes ? batch->keys[batch->next].device : NULL;
    return device ? device : stream->caller->node->devices[0];
}

static void queue_turn(struct value_stream *stream)
{
    stream->task = (struct task){.in_queue.tenant = stream->caller->tenant, .run = take_turn};
    workers_submit(&device_of_turn(stream)->workers, &stream->task);
}

static void resume_chunk(struct job *job, gpupool_error *error)
{
    INVARIANT(!error);
    queue_turn(stream_of_job(job));
}

static void take_turn(struct task *task)
{
    struct value_stream *stream = CONTAINER_OF(task, struct value_stream, task);
    struct transfer *transfer = &stream->chunk->transfer;
    gpupool_error *error = caller_check_cancelled(stream->caller);
    if (!error)
        step_chunk(stream);
    while (!error && stream->chunk_left_bytes && !next_device(stream))
        step_chunk(stream);

    if (error || stream->chunk_left_bytes == 0)
        transfer->on_end(transfer, error);
    else if (stream->batch.needs_page)
        cache_batch_ask_for_page(&stream->batch, resume_chunk);
    else
        queue_turn(stream);
}

void value_stream_start_chunk(struct value_stream *stream, struct chunk *chunk, size_t size_bytes,
                              void (*on_end)(struct transfer *transfer, gpupool_error *error))
{
    INVARIANT(size_bytes > 0 && size_bytes <= value_stream_left_bytes(stream));
    chunk->transfer.on_end = on_end;
    stream->chunk = chunk;
    stream->chunk_left_bytes = size_bytes;
    queue_turn(stream);
}
