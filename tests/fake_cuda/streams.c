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

#define ENTER_STREAM(stream) \
    ENTER(NEEDS_CONTEXT); \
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

static void *host_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address;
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
    for (struct work *work; (work = STAILQ_FIRST(&stream->queue)); free(work)) {
        STAILQ_REMOVE_HEAD(&stream->queue, in_stream);
        if (result == CUDA_SUCCESS && !walk(work, stream->context->gpu, true))
            result =
                become_sticky(violation(CUDA_ERROR_ILLEGAL_ADDRESS, "queued work lost its memory"));
        free(work->staged);
    }
    return result;
}

static CUresult enqueue(CUstream stream, struct work wanted)
{
    REQUIRE(walk(&wanted, stream->context->gpu, false), "the range is not all mapped with access");
    struct work *work = must_allocate(sizeof *work);
    *work = wanted;
    if (work->operation == UPLOAD && !memory_is_pinned(host_pointer(work->source), work->size)) {
        work->staged =
            memcpy(must_allocate(work->size + 1), host_pointer(work->source), work->size);
        work->source = (uintptr_t)work->staged;
    }
    STAILQ_INSERT_TAIL(&stream->queue, work, in_stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr target, const void *source, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    return enqueue(stream, (struct work){.operation = UPLOAD,
                                         .target = target,
                                         .source = (uintptr_t)source,
                                         .size = size});
}

CUresult cuMemcpyDtoHAsync_v2(void *target, CUdeviceptr source, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    return enqueue(stream, (struct work){.operation = DOWNLOAD,
                                         .target = (uintptr_t)target,
                                         .source = source,
                                         .size = size});
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    REQUIRE(!ranges_overlap(target, size, source, size), "the ranges overlap");
    return enqueue(
        stream, (struct work){.operation = COPY, .target = target, .source = source, .size = size});
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream stream)
{
    ENTER_STREAM(stream);
    return enqueue(
        stream, (struct work){.operation = FILL, .target = target, .size = size, .value = value});
}

CUresult cuStreamCreate(CUstream *out, unsigned int flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, "unknown flags");
    CUstream stream = must_allocate(sizeof *stream);
    stream->context = current_context();
    STAILQ_INIT(&stream->queue);
    LIST_INSERT_HEAD(&streams, stream, in_driver);
    *out = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    ENTER_STREAM(stream);
    return drain(stream);
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    ENTER_STREAM(stream);
    REQUIRE(STAILQ_EMPTY(&stream->queue), "the stream has work that nobody waited for");
    LIST_REMOVE(stream, in_driver);
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    ENTER(NEEDS_CONTEXT);
    CUresult result = CUDA_SUCCESS;
    CUstream stream;
    LIST_FOREACH (stream, &streams, in_driver)
        if (stream->context == current_context() && result == CUDA_SUCCESS)
            result = drain(stream);
    return result;
}

void streams_report_leaks(void)
{
    if (!LIST_EMPTY(&streams))
        machine_report("leak: streams");
}
