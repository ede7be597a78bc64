#include "server/node/flows.h"

static bool is_write(const struct flow *flow)
{
    return flow->request.use == RANGES_TO_WRITE;
}

/* ---- In place ---- */

static size_t move_in_place(struct flow *flow, size_t most_bytes, struct byte_mover mover)
{
    if (flow->request.values)
        return value_stream_move_in_place(flow->request.values, most_bytes, mover,
                                          flow->request.on_device_done, &flow->is_at_device);
    struct range_cursor ahead = flow->rest;
    struct device *device = range_cursor_device(&ahead, flow->caller->node);
    struct alloc_range range = range_cursor_step(&ahead, min_u64(most_bytes, PIECE_BYTES));
    size_t moved_bytes = 0;
    flow->error = device_move_in_place(device, &range, mover,
                                       counting_for(&flow->counted_on, device), &moved_bytes);
    (void)range_cursor_step(&flow->rest, moved_bytes);
    flow->landed_bytes += moved_bytes;
    return moved_bytes;
}

/* ---- Through stages ---- */

static void on_chunk_done(struct transfer *transfer, gpupool_error *error)
{
    struct stage *stage = CONTAINER_OF(transfer, struct stage, chunk.transfer);
    stage->error = error;
    stage->flow->request.on_device_done(stage->flow->caller->call);
}

/* Gives the stage the next chunk, which is empty if none is left. */
static gpupool_error *assign_chunk(struct flow *flow, struct stage *stage)
{
    size_t size = min_u64(flow->unstaged_bytes, PIECE_BYTES);
    if (size > 0 && !stage->bytes.iov_base) {
        stage->bytes.iov_base =
            staging_take(flow->staging_device, flow->caller->tenant, flow->buffer_bytes);
        if (!stage->bytes.iov_base)
            return error_no_memory();
    }
    stage->bytes.iov_len = size;
    stage->moved_bytes = 0;
    stage->chunk = (struct chunk){.counted_on = &flow->counted_on};
    SUBTRACT(flow->unstaged_bytes, size);
    if (!flow->request.values)
        stage->chunk.cursor = range_cursor_split(&flow->rest, size);
    if (is_write(flow))
        stage->chunk.source = (struct iov_reader){.iov = &stage->bytes, .left_bytes = size};
    else
        stage->chunk.target = stage->bytes.iov_base;
    return NULL;
}

static bool is_near_stage_done(const struct flow *flow)
{
    return flow->near->moved_bytes == flow->near->bytes.iov_len;
}

/* Once both sides have done with their stages, each takes the other's. Only one is ever at the
 * device, so the chunks of a write land in their order. */
static void swap_stages_if_done(struct flow *flow)
{
    if (flow->error || flow->is_at_device || !is_near_stage_done(flow))
        return;
    struct stage *from_device = flow->far;
    flow->far = flow->near;
    flow->near = from_device;
    flow->error = assign_chunk(flow, is_write(flow) ? flow->near : flow->far);
    if (flow->error || flow->far->bytes.iov_len == 0)
        return;
    flow->is_at_device = true;
    if (flow->request.values)
        value_stream_start_chunk(flow->request.values, &flow->far->chunk, flow->far->bytes.iov_len,
                                 on_chunk_done);
    else
        chunk_start(&flow->far->chunk, flow->caller, on_chunk_done);
}

static size_t move_staged(struct flow *flow, size_t most_bytes, struct byte_mover mover)
{
    struct stage *stage = flow->near;
    size_t size = min_u64(most_bytes, stage->bytes.iov_len - stage->moved_bytes);
    size_t moved_bytes =
        mover_move(mover, (char *)stage->bytes.iov_base + stage->moved_bytes, size);
    stage->moved_bytes += moved_bytes;
    swap_stages_if_done(flow);
    return moved_bytes;
}

void flow_resume(struct flow *flow)
{
    INVARIANT(flow->is_at_device);
    flow->is_at_device = false;
    if (!flow->staging_device)
        return;
    if (!flow->far->error)
        flow->landed_bytes += flow->far->bytes.iov_len;
    flow->error = error_first(flow->error, flow->far->error);
    flow->far->error = NULL;
    swap_stages_if_done(flow);
}

/* ---- Either ---- */

/* The first of its devices whose memory is not the host's, or NULL. */
static struct device *find_staging_device(const struct flow *flow)
{
    for (size_t i = 0; i < flow->rest.count; i++) {
        struct device *device = node_device_of(flow->caller->node, flow->rest.ranges[i].lease_id);
        if (!device->backend->is_host_memory)
            return device;
    }
    return NULL;
}

void flow_begin(struct flow *flow, const struct caller *caller, const struct flow_request *request)
{
    *flow = (struct flow){.caller = caller,
                          .request = *request,
                          .counted_on = counted_at_start(caller),
                          .stages = {{.flow = flow}, {.flow = flow}},
                          .near = &flow->stages[0],
                          .far = &flow->stages[1]};
    if (request->values) {
        flow->left_bytes = value_stream_left_bytes(request->values);
        flow->staging_device = value_stream_staging_device(request->values);
    } else {
        flow->error = range_cursor_open(&flow->rest, caller, request->ranges, request->use);
        if (flow->error)
            return;
        flow->left_bytes = flow->rest.left_bytes;
        flow->staging_device = find_staging_device(flow);
    }
    flow->unstaged_bytes = flow->left_bytes;
    flow->buffer_bytes = min_u64(flow->left_bytes, PIECE_BYTES);
    if (flow->staging_device)
        swap_stages_if_done(flow);
}

bool flow_can_move(struct flow *flow)
{
    if (!flow->error && flow->left_bytes)
        flow->error = caller_check_cancelled(flow->caller);
    bool waits_for_device = flow->staging_device ? is_near_stage_done(flow) : flow->is_at_device;
    return !flow->error && flow->left_bytes && !waits_for_device;
}

size_t flow_move(struct flow *flow, size_t most_bytes, struct byte_mover mover)
{
    INVARIANT(!flow->error && flow->left_bytes && most_bytes);
    INVARIANT(!node_has_device_locked(flow->caller->node));
    size_t moved_bytes = flow->staging_device ? move_staged(flow, most_bytes, mover)
                                              : move_in_place(flow, most_bytes, mover);
    SUBTRACT(flow->left_bytes, moved_bytes);
    return moved_bytes;
}

gpupool_error *flow_end(struct flow *flow)
{
    INVARIANT(!flow->is_at_device);
    for (size_t i = 0; i < COUNT_OF(flow->stages) && flow->staging_device; i++)
        staging_give(flow->staging_device, flow->stages[i].bytes.iov_base);
    range_cursor_close(&flow->rest);
    return flow->error;
}
