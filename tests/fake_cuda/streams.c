/* Streams, copies and fills. Work runs as late as is legal: when someone waits for it. */
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "tests/fake_cuda/fake.h"

enum operation { UPLOAD, DOWNLOAD, COPY, FILL };

struct work {
    enum operation operation;
    uint64_t target, source, size;
    uint8_t value;
    void *staged; /* A pageable upload's bytes, which are taken at once. */
    STAILQ_ENTRY(work) in_stream;
};

struct CUstream_st {
    struct CUctx_st *context;
    bool is_blocking; /* Ordered with the default stream. */
    uint64_t ends_at; /* Its last copy, on the modelled bus. */
    STAILQ_HEAD(, work) queue;
    LIST_ENTRY(CUstream_st) in_driver;
};

static LIST_HEAD(, CUstream_st) streams;

static bool is_live(CUstream wanted)
{
    CUstream stream;
    LIST_FOREACH (stream, &streams, in_driver)
        if (stream == wanted)
            return true;
    return false;
}

static CUstream add_stream(bool is_blocking)
{
    CUstream stream = must_allocate(sizeof *stream);
    stream->context = current_context();
    stream->is_blocking = is_blocking;
    STAILQ_INIT(&stream->queue);
    LIST_INSERT_HEAD(&streams, stream, in_driver);
    return stream;
}

static CUstream default_stream(void)
{
    struct CUctx_st *context = current_context();
    if (!context->default_stream)
        context->default_stream = add_stream(true);
    return context->default_stream;
}

static bool is_default(CUstream stream)
{
    return stream == stream->context->default_stream;
}

#define ENTER_STREAM(stream) \
    ENTER(NEEDS_CONTEXT); \
    if (!(stream) || (stream) == CU_STREAM_LEGACY) \
        (stream) = default_stream(); \
    if (!is_live(stream) || (stream)->context != current_context()) \
    return violation(CUDA_ERROR_INVALID_HANDLE, "this is not a stream of the current context")

static bool ranges_overlap(uint64_t a, uint64_t a_size, uint64_t b, uint64_t b_size)
{
    return a < b + b_size && b < a + a_size;
}

bool streams_use(uint64_t start, uint64_t size)
{
    CUstream stream;
    struct work *work;
    LIST_FOREACH (stream, &streams, in_driver)
        STAILQ_FOREACH (work, &stream->queue, in_stream)
            if (ranges_overlap(start, size, work->target, work->size) ||
                (work->operation != FILL && ranges_overlap(start, size, work->source, work->size)))
                return true;
    return false;
}

static void move_run(const struct work *work, uint64_t done, struct device_run to,
                     struct device_run from, uint64_t size)
{
    static uint8_t relay[64 * KIB];
    if (work->operation == UPLOAD)
        contents_write(to.contents, to.offset, host_pointer(work->source + done), size);
    else if (work->operation == DOWNLOAD)
        contents_read(from.contents, from.offset, host_pointer(work->target + done), size);
    else if (work->operation == FILL)
        contents_fill(to.contents, to.offset, work->value, size);
    for (uint64_t at = 0; work->operation == COPY && at < size; at += sizeof relay) {
        contents_read(from.contents, from.offset + at, relay, min_u64(size - at, sizeof relay));
        contents_write(to.contents, to.offset + at, relay, min_u64(size - at, sizeof relay));
    }
}

/* Checks every byte for a mapping with access and, if told to, moves it. */
static bool walk(const struct work *work, int gpu, bool moves)
{
    bool reads_device = work->operation == DOWNLOAD || work->operation == COPY;
    for (uint64_t done = 0, size; done < work->size; done += size) {
        struct device_run to = {.size = UINT64_MAX}, from = to;
        if ((work->operation != DOWNLOAD && !memory_find(work->target + done, gpu, true, &to)) ||
            (reads_device && !memory_find(work->source + done, gpu, false, &from)))
            return false;
        size = min_u64(work->size - done, min_u64(to.size, from.size));
        if (moves)
            move_run(work, done, to, from, size);
    }
    return true;
}

static CUresult drain(CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    bus_await(stream->ends_at);
    while (!STAILQ_EMPTY(&stream->queue)) {
        struct work *work = STAILQ_FIRST(&stream->queue);
        STAILQ_REMOVE_HEAD(&stream->queue, in_stream);
        if (result == CUDA_SUCCESS && !walk(work, stream->context->gpu, true))
            result =
                become_sticky(violation(CUDA_ERROR_ILLEGAL_ADDRESS, "queued work lost its memory"));
        free(work->staged);
        free(work);
    }
    return result;
}

/* The default stream and the blocking streams of its context wait for each other. */
static CUresult drain_earlier(CUstream stream)
{
    CUresult result = CUDA_SUCCESS;
    CUstream other;
    LIST_FOREACH (other, &streams, in_driver)
        if (other->context == stream->context && other->is_blocking && stream->is_blocking &&
            is_default(other) != is_default(stream) && result == CUDA_SUCCESS)
            result = drain(other);
    return result;
}

static CUresult check_work(const struct work *work, int gpu)
{
    REQUIRE(work->operation != COPY ||
                !ranges_overlap(work->target, work->size, work->source, work->size),
            "the ranges overlap");
    REQUIRE(walk(work, gpu, false), "the range is not all mapped with access");
    if (work->operation == UPLOAD)
        return host_check_copy(work->source, work->size, false);
    if (work->operation == DOWNLOAD)
        return host_check_copy(work->target, work->size, true);
    return CUDA_SUCCESS;
}

static CUresult enqueue(CUstream stream, struct work wanted)
{
    CUresult result = check_work(&wanted, stream->context->gpu);
    if (result == CUDA_SUCCESS)
        result = drain_earlier(stream);
    if (result != CUDA_SUCCESS || wanted.size == 0 || captures_record(stream))
        return result;
    if (wanted.operation == UPLOAD)
        host_log_copy("upload", wanted.source, wanted.size);
    if (wanted.operation == DOWNLOAD)
        host_log_copy("download", wanted.target, wanted.size);
    struct work *work = must_allocate(sizeof *work);
    *work = wanted;
    if (work->operation == UPLOAD && !host_is_pinned(work->source, work->size)) {
        work->staged = memcpy(must_allocate(work->size), host_pointer(work->source), work->size);
        work->source = (uintptr_t)work->staged;
    }
    if (work->operation == UPLOAD || work->operation == DOWNLOAD)
        stream->ends_at =
            bus_book(stream->context->gpu, work->operation == UPLOAD, work->size, stream->ends_at);
    STAILQ_INSERT_TAIL(&stream->queue, work, in_stream);
    return CUDA_SUCCESS;
}

/* The calls that take no stream. Only some of them finish before they return. */
static CUresult enqueue_plain(struct work wanted, bool finishes)
{
    CUresult result = enqueue(default_stream(), wanted);
    return result == CUDA_SUCCESS && finishes ? drain(default_stream()) : result;
}

static struct work copy_of(enum operation operation, uint64_t target, uint64_t source, size_t size)
{
    return (struct work){.operation = operation, .target = target, .source = source, .size = size};
}

static struct work fill_of(uint64_t target, uint8_t value, size_t size)
{
    return (struct work){.operation = FILL, .target = target, .size = size, .value = value};
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr target, const void *source, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    return enqueue(stream, copy_of(UPLOAD, target, (uintptr_t)source, size));
}

CUresult cuMemcpyDtoHAsync_v2(void *target, CUdeviceptr source, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    return enqueue(stream, copy_of(DOWNLOAD, (uintptr_t)target, source, size));
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    return enqueue(stream, copy_of(COPY, target, source, size));
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    return enqueue(stream, fill_of(target, value, size));
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr target, const void *source, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    /* It waits for earlier work, and then only stages a pageable source. */
    CUresult result = drain(default_stream());
    if (result != CUDA_SUCCESS)
        return result;
    return enqueue_plain(copy_of(UPLOAD, target, (uintptr_t)source, size),
                         host_is_pinned((uintptr_t)source, size));
}

CUresult cuMemcpyDtoH_v2(void *target, CUdeviceptr source, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return enqueue_plain(copy_of(DOWNLOAD, (uintptr_t)target, source, size), true);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr target, CUdeviceptr source, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return enqueue_plain(copy_of(COPY, target, source, size), false);
}

CUresult cuMemsetD8_v2(CUdeviceptr target, unsigned char value, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return enqueue_plain(fill_of(target, value, size), memory_is_seen_by_cpu(target));
}

CUresult cuStreamCreate(CUstream *out, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, "unknown flags");
    *out = add_stream(flags != CU_STREAM_NON_BLOCKING);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    ENTER_STREAM(stream);
    CUresult result = is_default(stream) ? drain_earlier(stream) : captures_allow_wait(stream);
    return result == CUDA_SUCCESS ? drain(stream) : result;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    ENTER_STREAM(stream);
    REQUIRE(!is_default(stream), "the default stream cannot be destroyed");
    REQUIRE(STAILQ_EMPTY(&stream->queue), "the stream has work that nobody waited for");
    LIST_REMOVE(stream, in_driver);
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    ENTER(NEEDS_CONTEXT);
    CUresult result = captures_allow_wait(NULL);
    CUstream stream;
    LIST_FOREACH (stream, &streams, in_driver)
        if (stream->context == current_context() && result == CUDA_SUCCESS)
            result = drain(stream);
    return result;
}

void streams_reset_context(struct CUctx_st *context)
{
    CUstream stream = context->default_stream;
    if (!stream)
        return;
    if (!STAILQ_EMPTY(&stream->queue))
        violation(CUDA_SUCCESS, "the last release discards work that nobody waited for");
    while (!STAILQ_EMPTY(&stream->queue)) {
        struct work *work = STAILQ_FIRST(&stream->queue);
        STAILQ_REMOVE_HEAD(&stream->queue, in_stream);
        free(work->staged);
        free(work);
    }
    LIST_REMOVE(stream, in_driver);
    free(stream);
    context->default_stream = NULL;
}

void streams_report_leaks(void)
{
    CUstream stream;
    LIST_FOREACH (stream, &streams, in_driver) {
        if (!is_default(stream)) {
            machine_report("leak: streams");
            return;
        }
    }
}
