#include "client/cli/support/progress.h"

#include <unistd.h>

#include "client/cli/support/terminal.h"

enum { BAR_COLUMNS = 30, FIGURE_COLUMNS = 40 };
#define REDRAW_INTERVAL (100 * MILLISECOND)

/* Goes to the start of the line, if it is time to draw. */
static bool begin_drawing(struct progress *progress)
{
    uint64_t now = monotonic_ns();
    if (now - progress->drawn_at < REDRAW_INTERVAL)
        return false;
    progress->drawn_at = now;
    if (!progress->started_at)
        progress->started_at = now;
    return isatty(STDERR_FILENO) && fputc('\r', stderr) != EOF;
}

static void draw_bar(uint64_t done, uint64_t total)
{
    INVARIANT(total > 0);
    const char *full = glyph("█", "#"), *empty = glyph("░", ".");
    double fraction = (double)done / (double)total;
    for (int i = 0; i < BAR_COLUMNS; i++)
        (void)fputs(i < (int)(fraction * BAR_COLUMNS) ? full : empty, stderr);
    (void)fprintf(stderr, " %3.0f%%  ", 100 * fraction);
}

void progress_update(struct progress *progress, uint64_t done, uint64_t total, const char *unit)
{
    if (!begin_drawing(progress))
        return;
    draw_bar(done, total);
    (void)fprintf(stderr, "%s of %s %s", format_count(done).text, format_count(total).text, unit);
    (void)fflush(stderr);
}

void progress_copy(struct progress *progress, uint64_t done_bytes, uint64_t total_bytes)
{
    if (!begin_drawing(progress))
        return;
    double seconds = (double)(progress->drawn_at - progress->started_at) / SECOND;
    if (total_bytes)
        draw_bar(done_bytes, total_bytes);
    int used = fprintf(stderr, "%s", format_size(done_bytes).text);
    if (total_bytes)
        used += fprintf(stderr, " of %s", format_size(total_bytes).text);
    if (seconds > 0)
        used +=
            fprintf(stderr, ", %s/s", format_size((uint64_t)((double)done_bytes / seconds)).text);
    /* The last line may have been longer. */
    (void)fprintf(stderr, "%*s", FIGURE_COLUMNS - used, "");
    (void)fflush(stderr);
}

void progress_clear(struct progress *progress)
{
    if (progress->drawn_at && isatty(STDERR_FILENO)) {
        (void)fprintf(stderr, "\r%79s\r", "");
        (void)fflush(stderr);
    }
    progress->drawn_at = 0;
}
