/* A table on stdout. Its first rows set the widths of the columns, so that a list of any length
 * can be printed as it arrives. */
#pragma once

#include <stddef.h>

#include "common/error.h"

enum { TABLE_MAX_COLUMNS = 16, TABLE_SIZING_ROWS = 256 };

/* All zero is a table without columns. */
struct table {
    size_t column_count;
    int widths[TABLE_MAX_COLUMNS];
    char *cells[TABLE_MAX_COLUMNS * TABLE_SIZING_ROWS]; /* Those that are not printed yet. */
    size_t cell_count;
    /* The last column is cut to keep a row within 80 characters, as long as it stays legible. */
    bool is_narrow;
};

/* Adds a column. All the headings come before the first cell. */
void table_heading(struct table *table, const char *heading);

/* Adds the next cell. Any text is safe, and an empty one is shown as "-". Outside the last column,
 * spaces become underscores, so that awk can split the row. */
PRINTF_LIKE(2) void table_cell(struct table *table, const char *format, ...);

/* Prints the rows that are waiting. The next heading starts another table. */
void table_end(struct table *table);

/* The same, but it drops those rows. */
void table_discard(struct table *table);
