#include "client/cli/commands/top/frame.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/support/device_format.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/strings.h"
#include "client/cli/support/terminal.h"

enum { HISTORY_LENGTH = 256, HISTORY_MARGIN = 26, INDENT = 2, LEAST_COLUMNS = 40 };

/* The most lines of each kind that a live frame has for a device. */
enum { LIVE_TENANTS = 4, LIVE_DIRECT_USERS = 3 };

struct history {
    size_t device;
    uint64_t count;                        /* Of all frames so far. */
    uint64_t active_bytes[HISTORY_LENGTH]; /* A ring of the latest. */
    struct history *next;
};

enum { SEGMENT_ACTIVE, SEGMENT_CACHED, SEGMENT_OTHER, SEGMENT_PROMISED, SEGMENT_FREE };

/* Those of a device's bar, from the left. */
static const struct segment {
    const char *name, *colour, *unicode, *ascii;
} segments[] = {
    [SEGMENT_ACTIVE] = {"active", BLUE, "█", "#"},
    [SEGMENT_CACHED] = {"cached", SKY, "▓", "="},
    [SEGMENT_OTHER] = {"other", ORANGE, "▒", "+"},
    [SEGMENT_PROMISED] = {"promised", PINK, "▚", "%"},
    [SEGMENT_FREE] = {"free", GREY, "░", "."},
};

/* ---- Lines ---- */

static void end_line(struct frame *frame)
{
    /* Erases what the last frame had on the rest of the line. */
    if (frame->is_live)
        (void)fputs("\x1b[K", frame->stream);
    (void)fputc('\n', frame->stream);
    frame->line_count++;
}

/* The columns that are left on a line. The last column of the screen is not used. */
static int columns_after(const struct frame *frame, int used)
{
    return frame->columns - used - 1;
}

/* The same for text that is cut only in a live frame. */
static int live_columns_after(const struct frame *frame, int used)
{
    if (!frame->is_live)
        return ANY_WIDTH;
    return columns_after(frame, used);
}

/* Draws the rest of a line. `style` is a colour, or NULL for none. */
static void draw_text(struct frame *frame, const char *style, const char *text, int columns)
{
    if (style)
        (void)fputs(colour(style).text, frame->stream);
    print_cut(frame->stream, text, columns);
    if (style)
        (void)fputs(colour(RESET).text, frame->stream);
    end_line(frame);
}

/* Puts the tenant before the text, unless the server has no tenants. From malloc. */
static char *with_tenant(const gpupool_device_info *device, const char *tenant, const char *text)
{
    if (has_tenants(device))
        return text_of("%s  %s", tenant, text);
    return text_of("%s", text);
}

/* ---- How full a device is ---- */

static void draw_bar(struct frame *frame, const gpupool_memory_stats *stats)
{
    uint64_t total = max_u64(stats->device_total_bytes, 1), sum = 0;
    /* A process that ignores gpupool may have taken what was promised. */
    uint64_t promised = min_u64(stats->promised_bytes, stats->device_free_bytes);
    uint64_t bytes[] = {stats->active_bytes, stats->cached_bytes,
                        subtract_floor(total, stats->reserved_bytes + stats->device_free_bytes),
                        promised, stats->device_free_bytes - promised};
    int width = frame->columns - 2 * INDENT, drawn = 0;
    (void)fprintf(frame->stream, "%*s", INDENT, "");
    for (size_t i = 0; i < COUNT_OF(segments); i++) {
        sum = min_u64(sum + bytes[i], total);
        (void)fputs(colour(segments[i].colour).text, frame->stream);
        for (; drawn + 0.5 < (double)sum / (double)total * width; drawn++)
            (void)fputs(glyph(segments[i].unicode, segments[i].ascii), frame->stream);
    }
    (void)fputs(colour(RESET).text, frame->stream);
    end_line(frame);
    for (size_t i = 0; i < COUNT_OF(segments); i++)
        if (i != SEGMENT_PROMISED || promised)
            (void)fprintf(frame->stream, "  %s%s%s %s %s", colour(segments[i].colour).text,
                          glyph(segments[i].unicode, segments[i].ascii), colour(RESET).text,
                          segments[i].name, format_size(bytes[i]).text);
    end_line(frame);
}

static const struct history *add_to_history(struct frame *frame, const gpupool_device_info *device)
{
    struct history *history = frame->histories;
    while (history && history->device != device->device)
        history = history->next;
    if (!history) {
        history = or_exit(calloc(1, sizeof *history));
        history->device = device->device;
        history->next = frame->histories;
        frame->histories = history;
    }
    history->active_bytes[history->count % HISTORY_LENGTH] = device->stats->active_bytes;
    history->count++;
    return history;
}

static void draw_history(struct frame *frame, const struct history *history)
{
    static const char *const levels[][2] = {{"▁", "_"}, {"▂", "."}, {"▃", ":"}, {"▄", "-"},
                                            {"▅", "="}, {"▆", "+"}, {"▇", "*"}, {"█", "#"}};
    INVARIANT(frame->columns > HISTORY_MARGIN);
    uint64_t shown = min_u64(HISTORY_LENGTH, (uint64_t)frame->columns - HISTORY_MARGIN);
    uint64_t first = subtract_floor(history->count, shown), most = 0;
    for (uint64_t i = first; i < history->count; i++)
        most = max_u64(most, history->active_bytes[i % HISTORY_LENGTH]);
    (void)fprintf(frame->stream, "  active, up to %-8s %s", format_size(most).text,
                  colour(segments[SEGMENT_ACTIVE].colour).text);
    for (uint64_t i = first; i < history->count; i++) {
        const char *const *level = levels[history->active_bytes[i % HISTORY_LENGTH] *
                                          (COUNT_OF(levels) - 1) / max_u64(most, 1)];
        (void)fputs(glyph(level[0], level[1]), frame->stream);
    }
    (void)fputs(colour(RESET).text, frame->stream);
    end_line(frame);
}

static void draw_counters(struct frame *frame, const gpupool_memory_stats *stats)
{
    (void)fprintf(frame->stream,
                  "  largest block %s, leases %" PRIu64 ", blocks %s, refused %" PRIu64,
                  format_size(stats->largest_block_bytes).text, stats->live_leases,
                  format_count(stats->num_allocs - stats->num_frees).text, stats->num_oom);
    if (stats->orphaned_bytes)
        (void)fprintf(frame->stream, ", orphaned %s", format_size(stats->orphaned_bytes).text);
    end_line(frame);
    if (stats->unheld_bytes || stats->num_evictions) {
        (void)fprintf(frame->stream, "  unheld names %s, evictable %s, evictions %" PRIu64,
                      format_size(stats->unheld_bytes).text,
                      format_size(stats->evictable_bytes).text, stats->num_evictions);
        end_line(frame);
    }
}

/* Nothing, on a device whose cache nobody has used. */
static void draw_cache(struct frame *frame, const gpupool_memory_stats *stats)
{
    uint64_t gets = stats->cache_hits + stats->cache_misses;
    uint64_t lookups = stats->cache_lookup_hits + stats->cache_lookup_misses;
    if (!stats->cache_entries && !stats->cache_puts && !gets && !lookups)
        return;
    (void)fprintf(frame->stream, "  cache %s, entries %s, evictions %s",
                  format_size(stats->cache_bytes).text, format_count(stats->cache_entries).text,
                  format_count(stats->cache_evictions).text);
    end_line(frame);
    (void)fprintf(frame->stream, "  cache hits %s, misses %s", format_count(stats->cache_hits).text,
                  format_count(stats->cache_misses).text);
    if (lookups)
        (void)fprintf(frame->stream, ", lookups %s (%.0f%% found)", format_count(lookups).text,
                      100 * (double)stats->cache_lookup_hits / (double)lookups);
    end_line(frame);
}

/* ---- Who uses it ---- */

static int compare_tenants(const void *first, const void *second)
{
    const gpupool_tenant_info *const *a = first, *const *b = second;
    int order = compare_u64((*b)->used_bytes, (*a)->used_bytes);
    if (order == 0)
        order = compare_u64((*b)->cache_bytes, (*a)->cache_bytes);
    if (order == 0)
        order = strcmp((*a)->tenant, (*b)->tenant);
    return order;
}

static void draw_tenant(struct frame *frame, const gpupool_tenant_info *tenant)
{
    char quota[64] = "no quota", cache[64] = "";
    if (tenant->quota_bytes != GPUPOOL_UNLIMITED)
        (void)snprintf(quota, sizeof quota, "quota %s", format_size(tenant->quota_bytes).text);
    if (tenant->cache_bytes)
        (void)snprintf(cache, sizeof cache, ", cache %s", format_size(tenant->cache_bytes).text);
    char *text = text_of("  %9s  tenant %s, %s, leases %" PRIu64 ", refused %" PRIu64 "%s",
                         format_size(tenant->used_bytes).text, tenant->tenant, quota,
                         tenant->live_leases, tenant->num_quota_refusals, cache);
    draw_text(frame, NULL, text, live_columns_after(frame, 0));
    free(text);
}

/* The biggest first. */
static void draw_tenants(struct frame *frame, const gpupool_device_info *device)
{
    size_t count = device->tenant_count, shown = frame->is_live ? LIVE_TENANTS : count;
    const gpupool_tenant_info **tenants = or_exit(calloc(count, sizeof *tenants));
    memcpy(tenants, device->tenants, count * sizeof *tenants);
    qsort(tenants, count, sizeof *tenants, compare_tenants);
    for (size_t i = 0; i < min_u64(count, shown); i++)
        draw_tenant(frame, tenants[i]);
    if (count > shown) {
        (void)fprintf(frame->stream, "%13sand %zu more; see gpupool stats", "", count - shown);
        end_line(frame);
    }
    free(tenants);
}

static void draw_holder(struct frame *frame, const gpupool_device_info *device,
                        const gpupool_holder_info *lease)
{
    char *labels = labels_text(lease->labels, lease->label_count);
    char *text = with_tenant(device, lease->tenant, labels);
    int used = fprintf(frame->stream, "  %9s  lease %-16" PRIu64 "  ",
                       format_size(lease->active_bytes).text, lease->lease_id);
    draw_text(frame, NULL, text, columns_after(frame, used));
    free(text);
    free(labels);
}

static void draw_unheld(struct frame *frame, const gpupool_device_info *device,
                        const gpupool_unheld_name_info *name)
{
    const char *kind = name->evictable ? "unheld name, evictable" : "unheld name";
    char *text = with_tenant(device, name->tenant, name->name);
    int used = fprintf(frame->stream, "  %9s  %-22s  ", format_size(name->active_bytes).text, kind);
    draw_text(frame, NULL, text, live_columns_after(frame, used));
    free(text);
}

/* The leases and the unheld names that take the most, in one ranking. */
static void draw_biggest(struct frame *frame, const gpupool_device_info *device)
{
    size_t leases = 0, names = 0;
    size_t count = min_u64(device->holder_count + device->unheld_name_count,
                           min_u64((uint64_t)frame->holder_lines, MAX_HOLDER_LINES));
    for (; leases + names < count; frame->holder_count++) {
        if (names == device->unheld_name_count ||
            (leases < device->holder_count &&
             device->holders[leases]->active_bytes >= device->unheld_names[names]->active_bytes))
            draw_holder(frame, device, device->holders[leases++]);
        else
            draw_unheld(frame, device, device->unheld_names[names++]);
    }
}

static void draw_job(struct frame *frame, const gpupool_device_info *device,
                     const gpupool_lease_info *lease)
{
    const char *relation = "of", *style = NULL;
    if (lease->used_bytes > lease->reserve_bytes) {
        relation = "over";
        style = VERMILION;
    }
    char *use = lease_use_text(lease);
    char *labels = labels_text(lease->labels, lease->label_count);
    char *owner = with_tenant(device, lease->tenant, labels);
    char *text = text_of("  %9s  lease %-16" PRIu64 "  %s its %s  %s", use, lease->id, relation,
                         format_size(lease->reserve_bytes).text, owner);
    draw_text(frame, style, text, live_columns_after(frame, 0));
    free(text);
    free(owner);
    free(labels);
    free(use);
}

static void draw_process(struct frame *frame, const gpupool_process_info *process)
{
    char *text = text_of("  %9s  process %-14" PRIu64 "  %s", format_size(process->used_bytes).text,
                         process->pid, process->name);
    draw_text(frame, NULL, text, live_columns_after(frame, 0));
    free(text);
}

/* The jobs and processes that take the device's memory from CUDA, and not from the daemon. */
static void draw_direct_users(struct frame *frame, const gpupool_device_info *device)
{
    size_t most = frame->is_live ? LIVE_DIRECT_USERS : SIZE_MAX;
    for (size_t i = 0; i < min_u64(device->measured_lease_count, most); i++)
        draw_job(frame, device, device->measured_leases[i]);
    for (size_t i = 0; i < min_u64(device->process_count, most); i++)
        draw_process(frame, device->processes[i]);
}

/* ---- The frame ---- */

void frame_begin(struct frame *frame, FILE *stream, int columns)
{
    frame->stream = stream;
    frame->columns = columns < LEAST_COLUMNS ? LEAST_COLUMNS : columns;
    frame->line_count = 0;
    frame->device_count = 0;
    frame->holder_count = 0;
}

void frame_draw_error(struct frame *frame, const char *text)
{
    draw_text(frame, VERMILION, text, columns_after(frame, 0));
}

void frame_draw_device(struct frame *frame, const gpupool_device_info *device)
{
    const gpupool_device_properties *properties = device->properties;
    char *title = text_of("%s  %u: %s", properties->server, properties->index, properties->name);
    draw_text(frame, BOLD, title, columns_after(frame, 0));
    free(title);

    if (*properties->unavailable_reason) {
        frame_draw_error(frame, properties->unavailable_reason);
    } else {
        draw_bar(frame, device->stats);
        draw_counters(frame, device->stats);
        draw_cache(frame, device->stats);
        if (frame->is_live)
            draw_history(frame, add_to_history(frame, device));
        if (has_tenants(device))
            draw_tenants(frame, device);
        draw_biggest(frame, device);
        draw_direct_users(frame, device);
    }
    end_line(frame);
    frame->device_count++;
}

void frame_forget_histories(struct frame *frame)
{
    struct history *history = frame->histories;
    frame->histories = NULL;
    while (history) {
        struct history *next = history->next;
        free(history);
        history = next;
    }
}
