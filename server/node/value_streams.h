/* PutValues and GetValues: the bytes of a batch's values, end to end. The adapter moves them in
 * place or a chunk at a time, as it does those of a Write or a Read, and then ends the call. */
#pragma once

#include "common/byte_cursor.h"
#include "server/node/cache_keys.h"
#include "server/node/chunk.h"

struct value_stream {
    struct cache_batch batch;
    const struct caller *caller;
    /* A get's, one for each key. If it `leads_with_sizes`, they are its first bytes. */
    uint32_t *sizes;
    struct byte_cursor unsent_sizes;

    /* What is under way. */
    struct task task;
    struct chunk *chunk;
    size_t chunk_left_bytes;
    void (*on_page)(void *call);
};

/* The caller and the request must last until it is closed. It needs that only after a success. */
gpupool_error *value_stream_open(struct value_stream *stream, const struct caller *caller,
                                 enum cache_verb verb, const struct keys_request *request,
                                 bool leads_with_sizes);
/* While nothing is under way. */
void value_stream_close(struct value_stream *stream);

static inline uint64_t value_stream_left_bytes(const struct value_stream *stream)
{
    return stream->unsent_sizes.size + stream->batch.left_bytes;
}

/* One of its devices whose memory is not the host's, or NULL if it can all move in place. */
struct device *value_stream_staging_device(const struct value_stream *stream);

/* Lets the mover copy up to `most_bytes`, and returns how many that did. If it sets *out_waits,
 * nothing more can move until the device's thread has called `on_page` with the caller's call. */
size_t value_stream_move_in_place(struct value_stream *stream, size_t most_bytes,
                                  struct byte_mover mover, void (*on_page)(void *call),
                                  bool *out_waits);

/* Has workers move the next `size_bytes`, from the chunk's source or to its target. */
void value_stream_start_chunk(struct value_stream *stream, struct chunk *chunk, size_t size_bytes,
                              void (*on_end)(struct transfer *transfer, gpupool_error *error));

/* For a get that is over: the index of the next key from `first` whose value was announced and
 * then did not come whole, or the count of keys. */
size_t value_stream_next_broken(const struct value_stream *stream, size_t first);
