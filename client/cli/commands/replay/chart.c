#include "client/cli/commands/replay/chart.h"

#include "client/cli/support/terminal.h"

enum { CHART_ROWS = 8 };

/* The rows count from 1 at the bottom. */
static void print_axis(int row, uint64_t top_bytes)
{
    if (row == CHART_ROWS)
        printf("%9s %s", format_size(top_bytes).text, glyph("┤", "+"));
    else if (row == CHART_ROWS / 2)
        printf("%9s %s", format_size(top_bytes / 2).text, glyph("┤", "+"));
    else
        printf("%9s %s", "", glyph("│", "|"));
}

void chart_print(const struct series *solid, const struct series *shaded, size_t count)
{
    INVARIANT(count <= CHART_COLUMNS);
    const char *solid_mark = glyph("█", "#"), *shaded_mark = glyph("░", ".");
    uint64_t top_bytes = 1;
    for (size_t i = 0; i < count; i++)
        top_bytes = max_u64(top_bytes, max_u64(solid->bytes[i], shaded->bytes[i]));

    for (int row = CHART_ROWS; row > 0; row--) {
        double level = (double)top_bytes * (row - 0.5) / CHART_ROWS;
        print_axis(row, top_bytes);
        for (size_t i = 0; i < count; i++) {
            if ((double)solid->bytes[i] >= level)
                (void)fputs(solid_mark, stdout);
            else if ((double)shaded->bytes[i] >= level)
                (void)fputs(shaded_mark, stdout);
            else
                putchar(' ');
        }
        putchar('\n');
    }
    printf("%9s %s", "0", glyph("└", "+"));
    for (size_t i = 0; i < count; i++)
        (void)fputs(glyph("─", "-"), stdout);
    printf("\n%11s%s %s  %s %s\n", "", solid_mark, solid->name, shaded_mark, shaded->name);
}
