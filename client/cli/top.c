/* gpupool top: a live view of all servers. Where stdout is no terminal it prints one frame. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>
#include <uthash.h>

#include "client/cli/cli.h"
#include "client/cli/draw.h"

enum { HISTORY = 256, INDENT = 2, LIVE_HOLDERS = 5, LIVE_TENANTS = 4, PROMISED_SHARE = 3 };

struct history {
    size_t device;
    uint64_t count, active_bytes[HISTORY];
    UT_hash_handle hh;
};

struct top {
    struct cli *cli;
    bool is_live;
    struct history *histories;
    FILE *frame;
    int columns, line_count;
    int holder_lines; /* For each device: as many as fitted last time. */
    int device_count, holder_count;
};

static volatile sig_atomic_t wants_to_quit;

static const struct share {
    const char *name, *colour, *unicode, *ascii;
} shares[] = {{"active", "32", "█", "#"},
              {"cached", "36", "▓", "="},
              {"other", "33", "▒", "+"},
              {"promised", "35", "▚", "%"},
              {"free", "90", "░", "."}};

static void end_line(struct top *top)
{
    (void)fputs(top->is_live ? "\x1b[K\n" : "\n", top->frame);
    top->line_count++;
}

static void draw_bar(struct top *top, const gpupool_memory_stats *stats)
{
    uint64_t total = max_u64(stats->device_total_bytes, 1), sum = 0;
    /* A process that ignores gpupool may have taken what was promised. */
    uint64_t promised = min_u64(stats->promised_bytes, stats->device_free_bytes);
    uint64_t bytes[] = {stats->active_bytes, stats->cached_bytes,
                        subtract_floor(total, stats->reserved_bytes + stats->device_free_bytes),
                        promised, stats->device_free_bytes - promised};
    int width = top->columns - 2 * INDENT, drawn = 0;
    (void)fprintf(top->frame, "%*s", INDENT, "");
    for (size_t i = 0; i < COUNT_OF(shares); i++) {
        sum = min_u64(sum + bytes[i], total);
        (void)fputs(colour(shares[i].colour).text, top->frame);
        for (; drawn + 0.5 < (double)sum / (double)total * width; drawn++)
            (void)fputs(glyph(shares[i].unicode, shares[i].ascii), top->frame);
    }
    (void)fputs(colour("0").text, top->frame);
    end_line(top);
    for (size_t i = 0; i < COUNT_OF(shares); i++)
        if (i != PROMISED_SHARE || promised)
            (void)fprintf(top->frame, "  %s%s%s %s %s", colour(shares[i].colour).text,
                          glyph(shares[i].unicode, shares[i].ascii), colour("0").text,
                          shares[i].name, format_size(bytes[i]).text);
    end_line(top);
}

static void draw_history(struct top *top, const gpupool_device_info *device)
{
    static const char *const levels[][2] = {{"▁", "_"}, {"▂", "."}, {"▃", ":"}, {"▄", "-"},
                                            {"▅", "="}, {"▆", "+"}, {"▇", "*"}, {"█", "#"}};
    struct history *history;
    HASH_FIND(hh, top->histories, &device->device, sizeof device->device, history);
    if (!history) {
        history = or_exit(calloc(1, sizeof *history));
        history->device = device->device;
        HASH_ADD(hh, top->histories, device, sizeof history->device, history);
    }
    history->active_bytes[history->count++ % HISTORY] = device->stats->active_bytes;

    uint64_t first = subtract_floor(history->count, min_u64(HISTORY, (uint64_t)top->columns - 26)),
             most = 0;
    for (uint64_t i = first; i < history->count; i++)
        most = max_u64(most, history->active_bytes[i % HISTORY]);
    (void)fprintf(top->frame, "  active, up to %-8s %s", format_size(most).text,
                  colour(shares[0].colour).text);
    for (uint64_t i = first; i < history->count; i++) {
        const char *const *level =
            levels[history->active_bytes[i % HISTORY] * (COUNT_OF(levels) - 1) / max_u64(most, 1)];
        (void)fputs(glyph(level[0], level[1]), top->frame);
    }
    (void)fputs(colour("0").text, top->frame);
    end_line(top);
}

static int compare_tenants(const void *first, const void *second)
{
    const gpupool_tenant_info *const *a = first, *const *b = second;
    int order = compare_u64((*b)->used_bytes, (*a)->used_bytes);
    return order ? order : strcmp((*a)->tenant, (*b)->tenant);
}

static void draw_tenant(struct top *top, const gpupool_tenant_info *tenant)
{
    bool has_quota = tenant->quota_bytes != GPUPOOL_UNLIMITED;
    char *text = text_of("  %9s  tenant %s, %s%s, leases %" PRIu64 ", refused %" PRIu64,
                         format_size(tenant->used_bytes).text, tenant->tenant,
                         has_quota ? "quota " : "no quota",
                         has_quota ? format_size(tenant->quota_bytes).text : "",
                         tenant->live_leases, tenant->num_quota_refusals);
    print_cut(top->frame, text, top->is_live ? top->columns - 1 : INT32_MAX);
    end_line(top);
    free(text);
}

/* The biggest first. */
static void draw_tenants(struct top *top, const gpupool_device_info *device)
{
    size_t count = device->tenant_count, shown = top->is_live ? LIVE_TENANTS : count;
    const gpupool_tenant_info **tenants = or_exit(calloc(count, sizeof *tenants));
    qsort(memcpy(tenants, device->tenants, count * sizeof *tenants), count, sizeof *tenants,
          compare_tenants);
    for (size_t i = 0; i < min_u64(count, shown); i++)
        draw_tenant(top, tenants[i]);
    if (count > shown) {
        (void)fprintf(top->frame, "%13sand %zu more; see gpupool stats", "", count - shown);
        end_line(top);
    }
    free(tenants);
}

static void draw_holder(struct top *top, const gpupool_holder_info *lease, bool with_tenant)
{
    char *labels = labels_text(lease->labels, lease->label_count);
    int used = fprintf(top->frame, "  %9s  lease %-16" PRIu64 "  ",
                       format_size(lease->active_bytes).text, lease->lease_id);
    char *text =
        text_of("%s%s%s", with_tenant ? lease->tenant : "", with_tenant ? "  " : "", labels);
    print_cut(top->frame, text, top->columns - used - 1);
    end_line(top);
    free(text);
    free(labels);
}

static void draw_complaint(struct top *top, const char *text)
{
    (void)fputs(colour("31").text, top->frame);
    print_cut(top->frame, text, top->columns - 1);
    (void)fputs(colour("0").text, top->frame);
    end_line(top);
}

static void draw_device(struct top *top, const gpupool_device_info *device)
{
    const gpupool_memory_stats *stats = device->stats;
    char title[700];
    top->device_count++;
    (void)snprintf(title, sizeof title, "%s  %u: %s", device->properties->server,
                   device->properties->index, device->properties->name);
    (void)fputs(colour("1").text, top->frame);
    print_cut(top->frame, title, top->columns - 1);
    (void)fputs(colour("0").text, top->frame);
    end_line(top);
    if (device->properties->unavailable_reason[0]) {
        draw_complaint(top, device->properties->unavailable_reason);
        return;
    }
    draw_bar(top, stats);
    (void)fprintf(top->frame, "  largest block %s, leases %" PRIu64 ", blocks %s, refused %" PRIu64,
                  format_size(stats->largest_block_bytes).text, stats->live_leases,
                  format_count(stats->num_allocs - stats->num_frees).text, stats->num_oom);
    if (stats->orphaned_bytes)
        (void)fprintf(top->frame, ", orphaned %s", format_size(stats->orphaned_bytes).text);
    end_line(top);
    if (top->is_live)
        draw_history(top, device);
    if (has_tenants(device))
        draw_tenants(top, device);
    for (size_t i = 0; i < device->holder_count && (int)i < top->holder_lines;
         i++, top->holder_count++)
        draw_holder(top, device->holders[i], has_tenants(device));
}

static int draw_server(const gpupool_server_info *server, void *context)
{
    struct top *top = context;
    if (server->error && top->is_live)
        draw_complaint(top, gpupool_error_message(server->error));
    else if (server->error)
        output_error(top->cli, server->server, server->error);
    top->cli->has_answer |= !server->error;
    for (size_t i = 0; i < server->device_count; i++) {
        if (!is_selected(top->cli, server->devices[i]->properties))
            continue;
        draw_device(top, server->devices[i]);
        end_line(top);
    }
    return 0;
}

/* The frame is made whole first, so that a slow server leaves the last one on the screen. */
static void show_frame(struct top *top)
{
    struct screen screen = screen_size();
    char *text = NULL;
    size_t size;
    top->frame = or_exit(open_memstream(&text, &size));
    top->columns = screen.columns < 40 ? 40 : screen.columns;
    top->line_count = top->device_count = top->holder_count = 0;
    gpupool_error *error = gpupool_list_servers(top->cli->client, draw_server, top);
    if (error || (top->device_count == 0 && top->cli->device))
        draw_complaint(top, error ? gpupool_error_message(error) : "no server has that device");
    gpupool_error_free(error);
    (void)fclose(top->frame);

    const char *end = or_exit(text);
    for (int line = 0; *end && (!top->is_live || line < screen.rows - 1); line++)
        end = strchr(end, '\n') + 1;
    printf("%s%.*s", top->is_live ? "\x1b[H" : "", (int)(end - text), text);
    if (top->is_live) {
        printf("%sq quits\x1b[J", *end ? "more below: narrow it with --server or --device; " : "");
        int spare = (screen.rows - 1 - (top->line_count - top->holder_count)) /
                    (top->device_count ? top->device_count : 1);
        top->holder_lines = spare < 1 ? 1 : spare;
    }
    (void)fflush(stdout);
    free(text);
}

static void on_signal(int number)
{
    wants_to_quit |= number != SIGWINCH;
}

static void wait_for_key(uint64_t interval, bool has_keyboard)
{
    struct pollfd keyboard = {.fd = has_keyboard ? STDIN_FILENO : -1, .events = POLLIN};
    char key = 'q';
    if (poll(&keyboard, 1, (int)min_u64(interval / MILLISECOND, INT32_MAX)) > 0 &&
        (read(STDIN_FILENO, &key, 1) <= 0 || key == 'q' || key == 'Q'))
        wants_to_quit = 1;
}

static void run_live(struct top *top)
{
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGWINCH};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
    struct termios before, raw;
    bool has_keyboard = tcgetattr(STDIN_FILENO, &before) == 0;
    if (has_keyboard) {
        raw = before;
        raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    }
    /* The other screen, with no cursor and no wrapping. */
    (void)fputs("\x1b[?1049h\x1b[?25l\x1b[?7l", stdout);
    while (!wants_to_quit) {
        show_frame(top);
        if (!wants_to_quit)
            wait_for_key(top->cli->interval ? top->cli->interval : SECOND, has_keyboard);
    }
    (void)fputs("\x1b[?7h\x1b[?25h\x1b[?1049l", stdout);
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &before);
}

void run_top(struct cli *cli)
{
    if (cli->json) {
        run_stats(cli);
        return;
    }
    const char *term = getenv("TERM");
    struct top top = {.cli = cli,
                      .is_live = isatty(STDOUT_FILENO) && !(term && strcmp(term, "dumb") == 0),
                      .holder_lines = LIVE_HOLDERS};
    output_begin(cli, "devices");
    (top.is_live ? run_live : show_frame)(&top);
    cli->item_count = 1;
    cli->has_failed |= !top.is_live && top.device_count == 0;

    struct history *history = top.histories;
    HASH_CLEAR(hh, top.histories);
    for (struct history *next; history; history = next) {
        next = history->hh.next;
        free(history);
    }
}
