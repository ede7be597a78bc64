#include "client/cli/draw.h"

#include <langinfo.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#include "client/cli/table.h"
#include "common/text.h"

enum { BAR_COLUMNS = 30, FIGURE_COLUMNS = 40, CHART_ROWS = 8 };
#define REDRAW_INTERVAL (100 * MILLISECOND)

const char *glyph(const char *unicode, const char *ascii)
{
    return strcmp(nl_langinfo(CODESET), "UTF-8") == 0 ? unicode : ascii;
}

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
    double share = total ? (double)done / (double)total : 1;
    for (int i = 0; i < BAR_COLUMNS; i++)
        (void)fputs(i < (int)(share * BAR_COLUMNS) ? glyph("█", "#") : glyph("░", "."), stderr);
    (void)fprintf(stderr, " %3.0f%%  ", 100 * share);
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
    int used = fprintf(stderr, "%s%s%s", format_size(done_bytes).text, total_bytes ? " of " : "",
                       total_bytes ? format_size(total_bytes).text : "");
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

void draw_chart(const uint64_t *front, const uint64_t *back, size_t count, const char *front_name,
                const char *back_name)
{
    const char *solid = glyph("█", "#"), *shaded = glyph("░", ".");
    uint64_t top = 1;
    for (size_t i = 0; i < count; i++)
        top = max_u64(top, max_u64(front[i], back[i]));

    for (int row = CHART_ROWS; row > 0; row--) {
        double level = (double)top * (row - 0.5) / CHART_ROWS;
        bool has_label = row == CHART_ROWS || row == CHART_ROWS / 2;
        printf("%9s %s", has_label ? format_size(row == CHART_ROWS ? top : top / 2).text : "",
               has_label ? glyph("┤", "+") : glyph("│", "|"));
        for (size_t i = 0; i < count; i++)
            (void)fputs((double)front[i] >= level  ? solid
                        : (double)back[i] >= level ? shaded
                                                   : " ",
                        stdout);
        putchar('\n');
    }
    printf("%9s %s", "0", glyph("└", "+"));
    for (size_t i = 0; i < count; i++)
        (void)fputs(glyph("─", "-"), stdout);
    printf("\n%11s%s %s  %s %s\n", "", solid, front_name, shaded, back_name);
}

struct formatted colour(const char *code)
{
    const char *term = getenv("TERM"), *refusal = getenv("NO_COLOR");
    struct formatted out = {{0}};
    if (isatty(STDOUT_FILENO) && !(refusal && *refusal) && !(term && strcmp(term, "dumb") == 0))
        (void)snprintf(out.text, sizeof out.text, "\x1b[%sm", code);
    return out;
}

struct screen screen_size(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0 || size.ws_row == 0)
        return (struct screen){80, 24};
    return (struct screen){size.ws_col, size.ws_row};
}

int print_cut(FILE *stream, const char *text, int columns)
{
    char *safe = or_exit(text_escape(text));
    int used = 0;
    size_t length = 0, total = strlen(safe);
    while (length < total) {
        wchar_t character = L'?';
        size_t bytes = mbrtowc(&character, safe + length, total - length, &(mbstate_t){0});
        int width = wcwidth(character) < 0 ? 1 : wcwidth(character);
        if (used + width > columns)
            break;
        used += width;
        length += bytes > total ? 1 : bytes;
    }
    (void)fwrite(safe, 1, length, stream);
    free(safe);
    return used;
}
