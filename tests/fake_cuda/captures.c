/* Graph capture, as far as other calls can spoil it. No graph is ever run. */
#include "tests/fake_cuda/fake.h"

/* The fake has one capture at a time. */
static CUstream capturing;
static const struct CUctx_st *capturing_context;
static bool is_spoiled;

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "unknown mode");
    REQUIRE(stream && stream != CU_STREAM_LEGACY, "the default stream cannot be captured");
    REQUIRE(!capturing, "the fake has one capture at a time");
    capturing = stream;
    capturing_context = current_context();
    is_spoiled = false;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *out)
{
    static char graph;
    ENTER(NEEDS_CONTEXT);
    REQUIRE(stream && stream == capturing, "the stream is not being captured");
    capturing = NULL;
    *out = is_spoiled ? NULL : (CUgraph)&graph;
    return is_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

bool captures_record(CUstream stream)
{
    return stream == capturing;
}

CUresult captures_allow_wait(CUstream stream)
{
    if (!capturing || (stream ? stream != capturing : current_context() != capturing_context))
        return CUDA_SUCCESS;
    is_spoiled = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}
