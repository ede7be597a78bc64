#include "server/pool/plan.h"

#include <stdlib.h>

/* The wholly free extents of one size, those in the smallest holes last. They go first, which
 * leaves the large holes backed for later hits. */
struct spares {
    uint64_t *starts;
    size_t count;
};

struct planner {
    struct pool *pool;
    struct plan *plan;
    uint64_t room_bytes;   /* What the driver can still give. */
    uint64_t growth_bytes; /* What the pool may take of that before it turns to its spares. */
    struct spares small, large;
};

static uint64_t large_extent_bytes(const struct pool *pool)
{
    return LARGE_EXTENT_GRANULES * pool->granule_bytes;
}

static struct span *take_exactly(struct span_set *set, uint64_t start, uint64_t size)
{
    return span_set_take(set, span_set_find(set, start), start, size);
}

/* Appends a step. `from` and `to` point to addresses, or are NULL. */
static gpupool_error *add_step(struct pool *pool, struct plan *plan, const uint64_t *from,
                               const uint64_t *to, uint64_t size)
{
    INVARIANT(size == pool->granule_bytes || size == large_extent_bytes(pool));
    if (plan->count == plan->capacity) {
        size_t capacity = 2 * plan->capacity + 16;
        struct step *steps = reallocarray(plan->steps, capacity, sizeof *steps);
        if (!steps)
            return error_no_memory();
        plan->steps = steps;
        plan->capacity = capacity;
    }
    struct step *step = &plan->steps[plan->count++];
    *step = (struct step){0};
    if (from) {
        step->handle = pool_granule_at(pool, *from)->handle;
        step->from = take_exactly(&pool_arena_at(pool, *from)->ready, *from, size);
        if (!step->from)
            return error_no_memory();
        pool->out_bytes += size;
    }
    if (to) {
        step->to = take_exactly(&pool_arena_at(pool, *to)->unbacked, *to, size);
        if (!step->to)
            return error_no_memory();
    }
    return NULL;
}

static gpupool_error *list_spares(struct pool *pool, struct spares *small, struct spares *large)
{
    size_t most = (pool->reserved_bytes - pool->out_bytes) / pool->granule_bytes + 1;
    *small = (struct spares){malloc(most * sizeof(uint64_t)), 0};
    *large = (struct spares){malloc(most * sizeof(uint64_t)), 0};
    if (!small->starts || !large->starts)
        return error_no_memory();
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        for (struct span *hole = span_set_largest(&pool->arenas[i].ready);
             hole && hole->size >= pool->granule_bytes;
             hole = span_set_next_smaller(&pool->arenas[i].ready, hole)) {
            struct interval whole = pool_whole_extents(pool, hole->start, span_end(hole));
            for (uint64_t at = whole.start; at < whole.end; at = pool_extent_at(pool, at).end) {
                if (pool_granule_at(pool, at)->count == 1)
                    small->starts[small->count++] = at;
                else
                    large->starts[large->count++] = at;
            }
        }
    }
    return NULL;
}

/* The smallest interval of free addresses, backed or not, that holds the block. */
static bool find_best_fit(struct arena *arena, uint64_t size, uint64_t alignment, uint64_t *out)
{
    uint64_t best_size = UINT64_MAX;
    for (struct span *gap = span_set_first(&arena->unbacked); gap;) {
        struct span *ready = span_set_find(&arena->ready, gap->start - 1);
        uint64_t start = ready ? ready->start : gap->start;
        uint64_t end;
        do {
            ready = span_set_find(&arena->ready, span_end(gap));
            end = span_end(ready ? ready : gap);
            gap = span_set_next(gap);
        } while (gap && gap->start == end);

        if (round_up(start, alignment) + size <= end && end - start < best_size) {
            best_size = end - start;
            *out = round_up(start, alignment);
        }
    }
    return best_size != UINT64_MAX;
}

/* Fresh addresses, where the block shares no extent and so needs no more than its own granules. */
static bool find_fresh(struct arena *arena, uint64_t size, uint64_t alignment, uint64_t *out)
{
    struct span *gap = span_set_best_fit(&arena->unbacked, size, alignment);
    if (gap)
        *out = round_up(gap->start, alignment);
    return gap != NULL;
}

/* Keeps for the block what is ready of it, and counts the granules that it lacks. */
static gpupool_error *hold_ready_spans(struct pool *pool, struct plan *plan, struct interval block,
                                       uint64_t *out_lacking_bytes)
{
    struct arena *arena = pool_arena_at(pool, block.start);
    *out_lacking_bytes = 0;
    for (uint64_t at = block.start, end; at < block.end; at = end) {
        struct span *ready = span_set_find(&arena->ready, at);
        if (!ready) {
            end = min_u64(span_end(span_set_find(&arena->unbacked, at)), block.end);
            *out_lacking_bytes +=
                round_up(end, pool->granule_bytes) - round_down(at, pool->granule_bytes);
            continue;
        }
        end = min_u64(span_end(ready), block.end);
        struct span *span = span_set_take(&arena->ready, ready, at, end - at);
        if (!span)
            return error_no_memory();
        pool->out_bytes += span->size;
        span_set_give(&plan->held, span);
    }
    return NULL;
}

static gpupool_error *move_spare(struct planner *planner, struct spares *spares, uint64_t *at,
                                 uint64_t size)
{
    INVARIANT(spares->count > 0);
    TRY(add_step(planner->pool, planner->plan, &spares->starts[--spares->count], at, size));
    *at += size;
    return NULL;
}

/* Backs the addresses from *at with one extent, large if that is wanted and can be had. */
static gpupool_error *back_one_extent(struct planner *planner, uint64_t *at, bool wants_large)
{
    uint64_t small_bytes = planner->pool->granule_bytes;
    uint64_t large_bytes = large_extent_bytes(planner->pool);
    uint64_t size = wants_large ? large_bytes : small_bytes;

    if (planner->growth_bytes < size) {
        if (wants_large && planner->large.count)
            return move_spare(planner, &planner->large, at, large_bytes);
        if (planner->small.count)
            return move_spare(planner, &planner->small, at, small_bytes);
        if (planner->room_bytes < size && planner->large.count) {
            TRY(add_step(planner->pool, planner->plan,
                         &planner->large.starts[--planner->large.count], NULL, large_bytes));
            planner->room_bytes += large_bytes;
        }
        if (planner->room_bytes < size)
            size = small_bytes;
    }
    TRY(add_step(planner->pool, planner->plan, NULL, at, size));
    SUBTRACT(planner->room_bytes, size);
    planner->growth_bytes = subtract_floor(planner->growth_bytes, size);
    *at += size;
    return NULL;
}

static gpupool_error *back_block(struct planner *planner, struct interval block, bool is_short)
{
    struct pool *pool = planner->pool;
    struct arena *arena = pool_arena_at(pool, block.start);
    uint64_t end = round_up(block.end, pool->granule_bytes);
    for (uint64_t at = round_down(block.start, pool->granule_bytes); at < end;) {
        struct span *gap = span_set_find(&arena->unbacked, at);
        if (!gap) {
            at += pool->granule_bytes;
            continue;
        }
        /* With memory to spare, the last extent may reach past the block, for the next one. */
        uint64_t limit = span_end(gap);
        if (is_short)
            limit = min_u64(limit, end);
        bool wants_large =
            arena == &pool->arenas[ARENA_LARGE] && at + large_extent_bytes(pool) <= limit;
        TRY(back_one_extent(planner, &at, wants_large));
    }
    return NULL;
}

static gpupool_error *plan_at(struct pool *pool, struct interval block, uint64_t room_bytes,
                              struct plan *plan, uint64_t *out_start)
{
    uint64_t peak = max_u64(pool->peak_out_bytes, pool->out_bytes + block.end - block.start);
    struct planner planner = {
        .pool = pool,
        .plan = plan,
        .room_bytes = room_bytes,
        .growth_bytes = min_u64(room_bytes, subtract_floor(peak + peak / 4, pool->reserved_bytes)),
    };
    uint64_t lacking;
    gpupool_error *error = hold_ready_spans(pool, plan, block, &lacking);
    if (!error && planner.growth_bytes < lacking + large_extent_bytes(pool))
        error = list_spares(pool, &planner.small, &planner.large);

    uint64_t supply = room_bytes + planner.small.count * pool->granule_bytes +
                      planner.large.count * large_extent_bytes(pool);
    if (!error && lacking <= supply)
        error = back_block(&planner, block, room_bytes < lacking + large_extent_bytes(pool));
    *out_start = NOWHERE;
    if (!error && lacking <= supply)
        *out_start = block.start;
    if (error || plan->count == 0)
        plan_commit(plan, 0);
    free(planner.small.starts);
    free(planner.large.starts);
    return error;
}

gpupool_error *plan_block(struct pool *pool, uint64_t size, uint64_t alignment, uint64_t room_bytes,
                          struct plan *out, uint64_t *out_start)
{
    struct arena *arena = pool_arena_for(pool, size);
    uint64_t start = 0;
    room_bytes = round_down(room_bytes, pool->granule_bytes);
    *out = (struct plan){.pool = pool};
    *out_start = NOWHERE;
    if (find_best_fit(arena, size, alignment, &start))
        TRY(plan_at(pool, (struct interval){start, start + size}, room_bytes, out, out_start));
    if (*out_start == NOWHERE && find_fresh(arena, size, alignment, &start))
        TRY(plan_at(pool, (struct interval){start, start + size}, room_bytes, out, out_start));
    return NULL;
}

/* ---- Without new small extents ---- */

/* The last one may reach past the block. It stops where no large one can lie, or be had. */
static gpupool_error *back_with_large(struct planner *planner, struct interval block,
                                      bool *out_is_backed)
{
    struct pool *pool = planner->pool;
    uint64_t large_bytes = large_extent_bytes(pool);
    for (uint64_t at = round_down(block.start, pool->granule_bytes); at < block.end;) {
        struct span *gap = span_set_find(&pool_arena_at(pool, at)->unbacked, at);
        if (gap && at + large_bytes > span_end(gap))
            return NULL;
        if (!gap) {
            at += pool->granule_bytes;
        } else if (planner->large.count) {
            TRY(move_spare(planner, &planner->large, &at, large_bytes));
        } else if (planner->room_bytes >= large_bytes) {
            TRY(add_step(pool, planner->plan, NULL, &at, large_bytes));
            planner->room_bytes -= large_bytes;
            at += large_bytes;
        } else if (planner->small.count) {
            TRY(add_step(pool, planner->plan, &planner->small.starts[--planner->small.count], NULL,
                         pool->granule_bytes));
            planner->room_bytes += pool->granule_bytes;
        } else {
            return NULL;
        }
    }
    *out_is_backed = true;
    return NULL;
}

static gpupool_error *plan_large_at(struct pool *pool, struct interval block, uint64_t room_bytes,
                                    struct plan *plan, uint64_t *out_start)
{
    struct planner planner = {.pool = pool, .plan = plan, .room_bytes = room_bytes};
    uint64_t lacking;
    bool is_backed = false;
    gpupool_error *error = hold_ready_spans(pool, plan, block, &lacking);
    if (!error)
        error = list_spares(pool, &planner.small, &planner.large);
    if (!error)
        error = back_with_large(&planner, block, &is_backed);
    *out_start = is_backed ? block.start : NOWHERE;
    if (!is_backed || plan->count == 0)
        plan_commit(plan, 0);
    free(planner.small.starts);
    free(planner.large.starts);
    return error;
}

gpupool_error *plan_block_on_large(struct pool *pool, uint64_t size, uint64_t alignment,
                                   uint64_t room_bytes, struct plan *out, uint64_t *out_start)
{
    struct arena *arena = pool_arena_for(pool, size);
    uint64_t start = 0, whole_bytes = round_up(size, large_extent_bytes(pool));
    *out = (struct plan){.pool = pool};
    *out_start = NOWHERE;
    if (find_best_fit(arena, size, alignment, &start))
        TRY(plan_large_at(pool, (struct interval){start, start + size}, room_bytes, out,
                          out_start));
    if (*out_start == NOWHERE && find_fresh(arena, whole_bytes, alignment, &start))
        TRY(plan_large_at(pool, (struct interval){start, start + size}, room_bytes, out,
                          out_start));
    return NULL;
}

uint64_t plan_count_new_small_extents(const struct plan *plan)
{
    uint64_t count = 0;
    for (size_t i = 0; i < plan->count; i++)
        if (!plan->steps[i].from && plan->steps[i].to->size == plan->pool->granule_bytes)
            count++;
    return count;
}

/* ---- Other plans ---- */

static bool is_idle(const struct pool *pool, struct interval extent, uint64_t idle_since)
{
    for (uint64_t at = extent.start; at < extent.end; at += pool->granule_bytes)
        if (pool->freed_at[pool_granule_number(pool, at)] > idle_since)
            return false;
    return true;
}

static gpupool_error *plan_releases(struct pool *pool, uint64_t idle_since, size_t max_steps,
                                    uint64_t enough_bytes, struct plan *out)
{
    struct spares spares[2];
    uint64_t out_bytes = pool->out_bytes;
    *out = (struct plan){.pool = pool};
    if (enough_bytes == 0 || pool->reserved_bytes - out_bytes < pool->granule_bytes)
        return NULL;
    gpupool_error *error = list_spares(pool, &spares[0], &spares[1]);
    for (size_t i = 0; i < COUNT_OF(spares); i++) {
        while (!error && spares[i].count && out->count < max_steps &&
               pool->out_bytes - out_bytes < enough_bytes) {
            struct interval extent = pool_extent_at(pool, spares[i].starts[--spares[i].count]);
            if (is_idle(pool, extent, idle_since))
                error = add_step(pool, out, &extent.start, NULL, extent.end - extent.start);
        }
        free(spares[i].starts);
    }
    if (error)
        plan_commit(out, 0);
    else if (out->count)
        pool->peak_out_bytes = out_bytes;
    return error;
}

gpupool_error *plan_trim(struct pool *pool, uint64_t idle_since, size_t max_steps, struct plan *out)
{
    return plan_releases(pool, idle_since, max_steps, UINT64_MAX, out);
}

gpupool_error *plan_release(struct pool *pool, uint64_t bytes, struct plan *out)
{
    return plan_releases(pool, UINT64_MAX, SIZE_MAX, bytes, out);
}

gpupool_error *plan_spares(struct pool *pool, uint64_t bytes, struct plan *out)
{
    *out = (struct plan){.pool = pool};
    while (bytes >= pool->granule_bytes) {
        uint64_t size =
            bytes < large_extent_bytes(pool) ? pool->granule_bytes : large_extent_bytes(pool);
        uint64_t start = 0;
        if (!find_fresh(&pool->arenas[ARENA_LARGE], size, pool->granule_bytes, &start))
            break;
        gpupool_error *error = add_step(pool, out, NULL, &start, size);
        if (error) {
            plan_commit(out, 0);
            return error;
        }
        bytes -= size;
    }
    return NULL;
}

gpupool_error *plan_extent_at(struct pool *pool, struct interval where, struct plan *out)
{
    uint64_t size = where.end - where.start;
    *out = (struct plan){.pool = pool};
    const struct span *gap =
        span_set_find(&pool_arena_at(pool, where.start)->unbacked, where.start);
    if (!gap || where.start % pool->granule_bytes != 0 || size > span_end(gap) - where.start ||
        (size != pool->granule_bytes && size != large_extent_bytes(pool)))
        return NULL;
    gpupool_error *error = add_step(pool, out, NULL, &where.start, size);
    if (error)
        plan_commit(out, 0);
    return error;
}

static void set_extent(struct pool *pool, const struct span *span, uint64_t handle, uint64_t now)
{
    INVARIANT(pool_granule_at(pool, span->start)->count == 0);
    size_t first = pool_granule_number(pool, span->start);
    uint8_t count = (uint8_t)(span->size / pool->granule_bytes);
    for (uint8_t i = 0; i < count; i++) {
        pool->granules[first + i] = (struct granule){handle, count, i};
        pool->freed_at[first + i] = now;
    }
    pool->reserved_bytes += span->size;
}

static void make_unbacked(struct pool *pool, struct span *span)
{
    for (uint64_t at = span->start; at < span_end(span); at += pool->granule_bytes)
        *pool_granule_at(pool, at) = (struct granule){0};
    span_set_give(&pool_arena_at(pool, span->start)->unbacked, span);
}

static void make_ready(struct pool *pool, struct span *span)
{
    span_set_give(&pool_arena_at(pool, span->start)->ready, span);
}

/* For a step's `from`, once the extent has left it. */
static void forget_extent(struct pool *pool, struct span *span)
{
    SUBTRACT(pool->out_bytes, span->size);
    SUBTRACT(pool->reserved_bytes, span->size);
    make_unbacked(pool, span);
}

/* A stuck extent counts as out for good, at the last address that it was given. */
static void commit_stuck_step(struct pool *pool, const struct step *step, uint64_t now)
{
    struct span *stuck = step->from;
    if (step->to) {
        if (step->from)
            forget_extent(pool, step->from);
        else
            pool->extents_created++;
        stuck = step->to;
        set_extent(pool, stuck, step->handle, now);
        pool->out_bytes += stuck->size;
    }
    pool->unusable_bytes += stuck->size;
    free(stuck);
}

static void commit_step(struct pool *pool, const struct step *step, uint64_t now)
{
    if (step->outcome == STEP_STUCK) {
        commit_stuck_step(pool, step, now);
        return;
    }
    if (step->from && step->outcome == STEP_NOT_RUN) {
        SUBTRACT(pool->out_bytes, step->from->size);
        make_ready(pool, step->from);
    } else if (step->from) {
        forget_extent(pool, step->from);
    }
    if (step->to && step->outcome == STEP_DONE) {
        set_extent(pool, step->to, step->handle, now);
        if (!step->from)
            pool->extents_created++;
        make_ready(pool, step->to);
    } else if (step->to) {
        make_unbacked(pool, step->to);
    }
}

void plan_commit(struct plan *plan, uint64_t now)
{
    struct pool *pool = plan->pool;
    for (size_t i = 0; i < plan->count; i++)
        commit_step(pool, &plan->steps[i], now);
    SUBTRACT(pool->out_bytes, plan->held.total_bytes);
    for (struct span *span = span_set_first(&plan->held); span; span = span_set_first(&plan->held))
        make_ready(pool, span_set_take(&plan->held, span, span->start, span->size));
    free(plan->steps);
    *plan = (struct plan){.pool = pool};
}
