/* The steps that move bytes. A worker does a transfer's pieces, among everyone else's steps. */
#include "tests/sim/clients.h"
#include "tests/sim/driver.h"

enum { RANGES = 3, PIECES = 3 };

struct transfer {
    enum topic topic;
    uint8_t value;
    bool is_pinned;
    struct caller caller;
    struct alloc_range ranges[RANGES]; /* For a copy, the target and the source. */
    size_t count;
    struct block *pinned[RANGES];
    uint64_t entered_at, elapsed;
};

static struct transfer transfers[THREAD_COUNT];

static uint64_t range_refusal(const struct transfer *transfer, size_t index, struct block **out)
{
    const struct alloc_range *range = &transfer->ranges[index];
    uint64_t refusal = model_block_refusal(transfer->caller, range->allocation_id, out);
    if (refusal)
        return refusal;
    if (range->offset > (*out)->size_bytes ||
        range->size_bytes > (*out)->size_bytes - range->offset)
        return IS(OUT_OF_RANGE);
    return range->is_target && (*out)->is_sealed ? IS(SEALED) : 0;
}

void transfer_on_enter(void)
{
    struct transfer *transfer = &transfers[thread_current()];
    for (size_t i = 0; i < transfer->count; i++) {
        EXPECT_EQUAL(range_refusal(transfer, i, &transfer->pinned[i]), 0);
        transfer->pinned[i]->pins++;
        if (transfer->ranges[i].is_target)
            transfer->pinned[i]->write_pins++;
    }
    transfer->is_pinned = true;
    transfer->entered_at = monotonic_ns();
}

void transfer_on_move(size_t range, uint64_t offset, uint64_t size, uint64_t address)
{
    const struct transfer *transfer = &transfers[thread_current()];
    struct block *block = transfer->pinned[range];
    uint64_t start = transfer->ranges[range].offset + offset;
    EXPECT(offset + size <= transfer->ranges[range].size_bytes);
    if (transfer->topic == ON_read) {
        check_contents(block, start, size, address);
    } else if (transfer->topic != ON_copy) {
        runs_set(&block->contents, start, size, transfer->value);
    } else {
        uint64_t from = transfer->ranges[1].offset + offset;
        for (uint64_t done = 0, next; done < size; done = next) {
            struct run run = runs_at(&transfer->pinned[1]->contents, from + done);
            next = min_u64(size, run.end - from);
            runs_set(&block->contents, start + done, next - done, run.value);
        }
    }
}

void transfer_on_leave(void)
{
    struct transfer *transfer = &transfers[thread_current()];
    transfer->elapsed = monotonic_ns() - transfer->entered_at;
}

static void pick_range(struct alloc_range *range, uint64_t most_bytes)
{
    const struct block *block = model_block(range->allocation_id);
    uint64_t total = block ? block->size_bytes : KIB;
    uint64_t size = min_u64(most_bytes, one_in(3) ? total : below(total + 1));
    range->size_bytes = size;
    range->offset = one_in(3) ? total - size : below(total - size + 1);
    if (blunders(40))
        range->offset = one_in(2) ? total - size + 1 : UINT64_MAX;
}

/* The daemon never gives the driver a copy whose ranges overlap. */
static void pick_copy(struct alloc_range *target, struct alloc_range *source)
{
    pick_range(source, UINT64_MAX);
    pick_range(target, source->size_bytes);
    uint64_t apart =
        max_u64(source->offset, target->offset) - min_u64(source->offset, target->offset);
    if (source->allocation_id == target->allocation_id)
        target->size_bytes = min_u64(target->size_bytes, apart);
    source->size_bytes = target->size_bytes;
}

static gpupool_error *move_piece(struct transfer *transfer, enum counting kind)
{
    struct alloc_range *ranges = transfer->ranges;
    if (transfer->topic == ON_copy) {
        pick_copy(&ranges[0], &ranges[1]);
        return device_copy(world.device, &ranges[0], &ranges[1]);
    }
    for (size_t i = 0; i < transfer->count; i++)
        pick_range(&ranges[i], transfer->topic == ON_fill ? UINT64_MAX : PIECE_BYTES / RANGES);
    if (transfer->topic == ON_fill)
        return device_fill(world.device, ranges, transfer->value);
    if (transfer->topic == ON_read)
        return device_read(world.device, NULL, ranges, transfer->count, kind);
    return device_write(world.device, ranges, transfer->count,
                        &(struct iov_reader){&(struct iovec){&transfer->value, 1}, 0, 1}, kind);
}

static void count_piece(const struct transfer *transfer, bool is_first)
{
    for (size_t i = 0; i < transfer->count; i++)
        model.moved_bytes += transfer->ranges[i].size_bytes;
    model.moving_time += transfer->elapsed;
    if (is_first && transfer->topic == ON_write)
        model.writes++;
    else if (is_first)
        model.reads++;
}

static bool run_piece(struct transfer *transfer, bool is_first)
{
    struct moment start = moment_now();
    transfer->is_pinned = false;
    transfer->value = (uint8_t)below(256);
    gpupool_error *error = move_piece(transfer, is_first ? COUNT_BYTES_AND_CALL : COUNT_BYTES);
    model_advance();

    uint64_t allowed = transfer->is_pinned ? IS(OK) : 0;
    for (size_t i = 0; i < transfer->count; i++) {
        if (transfer->is_pinned) {
            transfer->pinned[i]->pins--;
            if (transfer->ranges[i].is_target)
                transfer->pinned[i]->write_pins--;
        } else {
            allowed |= range_refusal(transfer, i, &(struct block *){NULL});
        }
    }
    allowed |= excuses_since(start) | (model.has_failed ? IS(DEVICE_FAILED) : 0);
    if (!answer(transfer->topic, error, allowed))
        return false;
    if (transfer->topic == ON_write || transfer->topic == ON_read)
        count_piece(transfer, is_first);
    return true;
}

static void work(void *argument)
{
    uint64_t pieces = world.is_scripted ? 1 : 1 + below(PIECES);
    for (uint64_t done = 0; done < pieces && run_piece(argument, done == 0);)
        done++;
}

static void start(enum topic topic, size_t count)
{
    size_t thread = thread_find_idle_worker();
    if (thread == CLIENTS)
        return;
    struct transfer *transfer = &transfers[thread];
    *transfer = (struct transfer){topic, .caller = pick_holder(), .count = count};
    for (size_t i = 0; i < count; i++)
        transfer->ranges[i] =
            (struct alloc_range){transfer->caller.lease_id, pick_held(transfer->caller),
                                 .scope = scope_of(transfer->caller),
                                 .is_target = topic == ON_copy ? i == 0 : topic != ON_read};
    thread_start(thread, work, transfer);
}

void step_write(void)
{
    start(ON_write, 1 + below(RANGES));
}

void step_read(void)
{
    start(ON_read, 1 + below(RANGES));
}

void step_fill(void)
{
    start(ON_fill, 1);
}

void step_copy(void)
{
    start(ON_copy, 2);
}
