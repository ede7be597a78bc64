/* Puts and gets. A worker moves a few pieces of one among everyone else's steps, and then its
 * client may stall for any time, or die. */
#include "tests/sim/cache.h"
#include "tests/sim/driver.h"

enum { STREAMS = 5 };

/* One key of a stream. */
struct item {
    struct value value; /* What is put, or was found. */
    uint64_t start;     /* Among the stream's bytes. */
    uint64_t moved_bytes, clear_count;
    bool is_begun, is_judged, was_evicted;
};

enum stream_state { STREAM_UNUSED, STREAM_MOVING, STREAM_WAITS_FOR_PAGE, STREAM_STALLED };

struct stream {
    enum stream_state state;
    struct cache_batch real;
    struct batch_key keys[BATCH_KEYS];
    size_t slots[BATCH_KEYS];
    struct item items[BATCH_KEYS];
    uint64_t position;
    struct moment moment;
    uint64_t allocs; /* The device heap's, when it last asked for a page. */
    bool is_in_place, is_abandoned, never_stalls;
    bool must_fit, has_room, has_spare_room; /* The last two are as in put_at_work. */
};

static struct stream streams[STREAMS];
static struct stream *stream_of_thread[THREAD_COUNT + 1];

#define EACH_STREAM(stream) \
    for (struct stream *stream = streams; stream < streams + STREAMS; stream++)

static size_t tenant_of(const struct stream *stream)
{
    return tenant_of_slot(stream->slots[0]);
}

static bool is_excused(const struct stream *stream)
{
    return excuses_since(stream->moment) || driver.is_lost;
}

/* ---- The answers ---- */

static void judge_get(const struct stream *stream, size_t index)
{
    const struct item *item = &stream->items[index];
    bool is_gone = cache_model.values[stream->slots[index]].serial != item->value.serial;
    if (stream->keys[index].is_ok) {
        EXPECT_EQUAL(item->moved_bytes, item->value.size_bytes);
        cache_model.hits++;
        tally(ON_get);
        return;
    }
    if (!is_gone && !stream->is_abandoned && !is_excused(stream))
        fail("a get has missed value %" PRIu64 ", which is there", item->value.serial);
    if (is_gone && item->moved_bytes)
        tally(ON_value_went_during_get);
    cache_model.misses++;
}

static void judge_put(const struct stream *stream, size_t index)
{
    const struct item *item = &stream->items[index];
    struct value *present = &cache_model.values[stream->slots[index]];
    bool was_cleared = item->clear_count != cache_model.clear_counts[stream->slots[index] / KEYS];
    if (!stream->keys[index].is_ok) {
        if (stream->must_fit && !is_excused(stream))
            fail("a put has failed, although there is room for it");
        if (stream->is_abandoned)
            tally(ON_putter_died);
        else if (was_cleared || item->was_evicted)
            tally(was_cleared ? ON_cleared_during_put : ON_evicted_during_put);
        else if (!is_excused(stream))
            tally(ON_put_found_no_room);
        cache_model.failed_puts++;
        return;
    }
    if (present->serial) {
        tally(item->moved_bytes ? ON_put_overtaken : ON_put_of_present_key);
        return;
    }
    EXPECT(!was_cleared && !item->was_evicted && item->moved_bytes == item->value.size_bytes);
    *present = item->value;
    cache_model.puts++;
    tally(ON_put);
    if (stream->has_room && !stream->has_spare_room)
        tally(ON_kept_equal_share);
    else if (stream->must_fit)
        tally(stream->has_room ? ON_kept_room_for_put : ON_kept_put_by_evicting);
}

/* After each hold of the lock, and before any other thread runs. */
static void review(struct stream *stream)
{
    for (size_t i = 0; i < stream->real.count; i++) {
        const struct batch_key *key = &stream->keys[i];
        struct item *item = &stream->items[i];
        if (item->is_judged || !key->is_begun)
            continue;
        if (!item->is_begun) {
            item->is_begun = true;
            item->clear_count = cache_model.clear_counts[stream->slots[i] / KEYS];
            EXPECT(!cache_model.values[stream->slots[i]].serial || key->is_ok);
        }
        item->is_judged = !key->entry;
        if (item->is_judged)
            (stream->real.verb == CACHE_GET ? judge_get : judge_put)(stream, i);
    }
}

static void close_stream(struct stream *stream)
{
    stream->is_abandoned = stream->real.left_bytes > 0;
    cache_batch_end(&stream->real);
    review(stream);
    for (size_t i = 0; i < stream->real.count; i++)
        EXPECT(stream->items[i].is_judged || !stream->keys[i].is_ok);
    stream->state = STREAM_UNUSED;
}

/* ---- The bytes ---- */

bool stream_is_moving(void)
{
    return stream_of_thread[thread_current()] != NULL;
}

void stream_on_enter(void)
{
    review(stream_of_thread[thread_current()]);
}

void stream_on_move(uint64_t offset_in_piece, uint64_t size, uint64_t address)
{
    struct stream *stream = stream_of_thread[thread_current()];
    uint64_t position = stream->position + offset_in_piece;
    struct item *item = stream->items;
    while (position >= item->start + item->value.size_bytes)
        EXPECT(++item < stream->items + stream->real.count);
    EXPECT(!item->is_judged && position + size <= item->start + item->value.size_bytes);
    if (stream->real.verb == CACHE_PUT)
        value_store(item->value, position - item->start, size, address);
    else
        value_expect(item->value, position - item->start, size, address);
    item->moved_bytes += size;
}

/* Like a connection, it may take only some of the bytes. */
static size_t move_in_place(void *state, const struct iovec *parts, size_t count)
{
    struct stream *stream = state;
    size_t size = iov_total_bytes(parts, count);
    size_t moved_bytes = blunders(4) ? below(size + 1) : size;
    review(stream);
    if (!stream->keys[stream->real.next].entry) {
        EXPECT(stream->real.verb == CACHE_PUT || ((const char *)parts->iov_base)[size - 1] == 0);
        return moved_bytes;
    }
    thread_yield();
    for (size_t done = 0; done < moved_bytes; done += parts++->iov_len)
        stream_on_move(done, min_u64(parts->iov_len, moved_bytes - done),
                       (uintptr_t)parts->iov_base);
    return moved_bytes;
}

/* The driver moves no real bytes, so the buffer shows only those of a get that are passed over. */
static size_t move_through_buffer(struct stream *stream, size_t most_bytes)
{
    static char buffers[STREAMS][PIECE_BYTES];
    char *buffer = buffers[stream - streams];
    if (stream->real.verb == CACHE_PUT) {
        struct iov_reader source = {&(struct iovec){buffer, most_bytes}, 0, most_bytes};
        size_t moved_bytes =
            cache_batch_step(&stream->real, (struct value_bytes){.source = &source}, most_bytes);
        EXPECT_EQUAL(source.left_bytes, most_bytes - moved_bytes);
        return moved_bytes;
    }
    const struct batch_key *key = &stream->keys[stream->real.next];
    buffer[0] = 1;
    size_t moved_bytes =
        cache_batch_step(&stream->real, (struct value_bytes){.target = buffer}, most_bytes);
    EXPECT(key->entry || key->is_ok || buffer[0] == 0);
    return moved_bytes;
}

static void move_piece(struct stream *stream)
{
    size_t most_bytes =
        min_u64(blunders(8) ? 1 + below(PIECE_BYTES) : PIECE_BYTES, stream->real.left_bytes);
    struct value_bytes in_place = {.mover = {move_in_place, stream}};
    stream->position += stream->is_in_place ? cache_batch_step(&stream->real, in_place, most_bytes)
                                            : move_through_buffer(stream, most_bytes);
    review(stream);
}

/* ---- Its turns ---- */

static void resume(struct stream *stream);

/* What the other tenants must give up to it, if it needs that. */
static uint64_t owed_bytes(size_t tenant)
{
    return subtract_floor(cache_share_bytes(tenant), cache_page_bytes(tenant) + 2 * LARGEST_PAGE);
}

/* An allocation may have taken the page that another tenant gave up. */
static void check_share(const struct stream *stream)
{
    if (!is_excused(stream) && !driver.has_unusable_memory &&
        stream->allocs == model.heaps[HEAP_DEVICE].allocs)
        EXPECT_EQUAL(owed_bytes(tenant_of(stream)), 0);
}

static void on_page(struct job *job, gpupool_error *error)
{
    struct stream *stream = CONTAINER_OF(job, struct stream, real.page_job.job);
    EXPECT(!error);
    if (!stream->real.page_job.has_got_any) {
        check_share(stream);
        cache_model.asks_again_at[tenant_of(stream)] = model.now + 250 * MILLISECOND;
    }
    device_note_job_done();
    resume(stream);
}

static void work(void *argument)
{
    struct stream *stream = argument;
    stream_of_thread[thread_current()] = stream;
    do
        move_piece(stream);
    while (stream->real.left_bytes && !stream->real.needs_page &&
           (stream->never_stalls || !one_in(16)));
    stream_of_thread[thread_current()] = NULL;

    if (stream->real.needs_page) {
        stream->state = STREAM_WAITS_FOR_PAGE;
        stream->allocs = model.heaps[HEAP_DEVICE].allocs;
        cache_batch_ask_for_page(&stream->real, on_page);
    } else if (stream->real.left_bytes) {
        stream->state = STREAM_STALLED;
    } else {
        close_stream(stream);
    }
}

static void resume(struct stream *stream)
{
    size_t thread = thread_find_idle_worker();
    stream->state = thread == CLIENTS ? STREAM_STALLED : STREAM_MOVING;
    if (stream->state == STREAM_MOVING)
        thread_start(thread, work, stream);
}

void step_resume_stream(void)
{
    struct stream *stream = &streams[below(STREAMS)];
    if (stream->state != STREAM_STALLED)
        return;
    if (one_in(4))
        close_stream(stream);
    else
        resume(stream);
}

/* ---- Its start ---- */

/* NULL if too many are open, and then one of those goes on. */
static struct stream *open_stream(enum cache_verb verb, size_t slot)
{
    EACH_STREAM(stream)
    {
        if (stream->state != STREAM_UNUSED)
            continue;
        *stream = (struct stream){.real = {.verb = verb, .keys = stream->keys},
                                  .moment = moment_now(),
                                  .is_in_place = world.is_host && one_in(2),
                                  .never_stalls = world.is_scripted};
        pick_keys(&stream->real, slot, stream->slots);
        return stream;
    }
    step_resume_stream();
    return NULL;
}

static void start_moving(struct stream *stream)
{
    uint64_t total_bytes = 0;
    for (struct item *item = stream->items; item < stream->items + stream->real.count; item++) {
        item->start = total_bytes;
        total_bytes += item->value.size_bytes;
    }
    EXPECT_EQUAL(stream->real.left_bytes, total_bytes);
    if (total_bytes)
        resume(stream);
    else
        close_stream(stream);
}

static uint64_t pick_value_size(void)
{
    static const uint64_t bounds[] = {200, 64 * KIB, MIB, 3 * MIB, 6 * MIB, 20 * MIB};
    if (blunders(8))
        return MIB << below(4);
    return 1 + below(bounds[below(world.is_scripted ? 4 : COUNT_OF(bounds))]);
}

/* Its values have that size, or any for 0. Returns what they count against a quota. */
static uint64_t begin_put(struct stream *stream, uint64_t size_bytes)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < stream->real.count; i++) {
        stream->items[i].value =
            (struct value){++cache_model.serial_count, size_bytes ? size_bytes : pick_value_size()};
        stream->keys[i].size_bytes = (uint32_t)stream->items[i].value.size_bytes;
        bytes += round_up(stream->keys[i].size_bytes, CACHE_UNIT_BYTES);
    }
    cache_batch_begin(&stream->real);
    start_moving(stream);
    return bytes;
}

void step_put(void)
{
    struct stream *stream = open_stream(CACHE_PUT, below(CACHE_SLOTS));
    if (stream)
        begin_put(stream, 0);
}

/* What no tenant's entries have, and nothing else needs. */
static uint64_t spare_bytes(void)
{
    struct ledger *ledger = &world.device->ledger;
    return subtract_floor(
        min_u64(ledger_whole_bytes(ledger, HEAP_DEVICE), ledger->activity.cache_limit_bytes),
        ledger->activity.cache_reserved_bytes);
}

static void put_alone(size_t tenant, uint64_t size_bytes)
{
    run_threads_out();
    streams_abandon();
    check_step();
    run_threads_out();
    struct stream *stream = open_stream(CACHE_PUT, tenant * TENANT_SLOTS + below(TENANT_SLOTS));
    stream->never_stalls = true;
    uint64_t bytes = begin_put(stream, size_bytes);
    /* The last page may be too large for the limit, and small holes stay unused. */
    uint64_t needed_bytes = bytes + bytes / 4 + LARGEST_PAGE;
    uint64_t room_bytes = max_u64(spare_bytes(), owed_bytes(tenant));
    stream->must_fit = world.device->cache_weight && !world.has_small_index &&
                       driver.others_bytes == driver.sampled_others_bytes &&
                       !faults[FAULT_MALLOC].count && !driver.has_unusable_memory &&
                       bytes <= cache_allowed_bytes(tenant) &&
                       needed_bytes <= room_bytes + cache_page_bytes(tenant);
    stream->has_room = stream->must_fit && needed_bytes <= room_bytes &&
                       bytes + cache_charged_bytes(tenant) <= cache_allowed_bytes(tenant) &&
                       model.now >= cache_model.asks_again_at[tenant];
    stream->has_spare_room = needed_bytes <= spare_bytes();
    check_step();
    run_threads_out();
    EXPECT(stream->state == STREAM_UNUSED);
}

/* At times one tenant first fills the cache, so that another needs its share. */
void step_put_alone(void)
{
    size_t tenant = below(TENANTS);
    if (blunders(4) && spare_bytes() < 192 * MIB)
        for (uint64_t count = 2 + spare_bytes() / (16 * MIB); count > 0; count--)
            put_alone((tenant + 1) % TENANTS, 10 * MIB + below(MIB));
    put_alone(tenant, 0);
}

void step_get(void)
{
    struct stream *stream = open_stream(CACHE_GET, pick_slot());
    if (!stream)
        return;
    for (size_t i = 0; i < stream->real.count; i++) {
        struct value value = cache_model.values[stream->slots[i]];
        bool wants_other_size = blunders(12);
        if (wants_other_size || one_in(2))
            stream->keys[i].size_bytes = (uint32_t)value.size_bytes + wants_other_size;
        if (wants_other_size && value.serial)
            tally(ON_get_of_other_size);
        stream->items[i] = (struct item){.value = wants_other_size ? (struct value){0} : value,
                                         .is_begun = true,
                                         .is_judged = wants_other_size || !value.serial};
        cache_model.misses += stream->items[i].is_judged && stream->keys[i].device;
    }
    cache_batch_begin(&stream->real);
    for (size_t i = 0; i < stream->real.count; i++)
        EXPECT_EQUAL(stream->keys[i].size_bytes, stream->items[i].value.size_bytes);
    start_moving(stream);
}

/* ---- All of them ---- */

void streams_abandon(void)
{
    EACH_STREAM(stream)
    {
        if (stream->state == STREAM_STALLED)
            close_stream(stream);
        EXPECT(stream->state == STREAM_UNUSED);
    }
}

void streams_cut_off(void)
{
    EACH_STREAM(stream)
    {
        if (stream->state != STREAM_UNUSED && stream->real.verb == CACHE_PUT && stream->position)
            tally(ON_crash_in_put);
        stream->state = STREAM_UNUSED;
    }
    memset(stream_of_thread, 0, sizeof stream_of_thread);
}

uint64_t streams_unfinished_bytes(size_t tenant)
{
    uint64_t bytes = 0;
    EACH_STREAM(stream)
    {
        if (stream->state == STREAM_UNUSED || stream->real.verb != CACHE_PUT ||
            tenant_of(stream) != tenant)
            continue;
        for (size_t i = 0; i < stream->real.count; i++)
            if (stream->keys[i].is_begun && !stream->items[i].is_judged)
                bytes += round_up(stream->keys[i].size_bytes, CACHE_UNIT_BYTES);
    }
    return bytes;
}

void streams_note_eviction(const struct cache_entry *unfinished)
{
    EACH_STREAM(stream)
    for (size_t i = 0; stream->state != STREAM_UNUSED && i < stream->real.count; i++)
        stream->items[i].was_evicted |= stream->keys[i].entry == unfinished;
}

struct put_at_work put_at_work(void)
{
    const struct job *job = thread_current() == DEVICE_THREAD ? world.device->running_job : NULL;
    EACH_STREAM(stream)
    {
        bool is_at_work =
            stream == stream_of_thread[thread_current()] || job == &stream->real.page_job.job;
        if (is_at_work && stream->real.verb == CACHE_PUT)
            return (struct put_at_work){true, stream->has_room && !is_excused(stream),
                                        stream->has_spare_room, tenant_of(stream)};
    }
    return (struct put_at_work){0};
}
