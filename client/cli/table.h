/* A table on stdout. Columns are sized by its first rows, so that a list of any length streams. */
#pragma once

#include <stddef.h>

#include "common/error.h"

enum { TABLE_MAX_COLUMNS = 16, TABLE_SIZING_ROWS = 256 };

/* All zero is a table without columns. */
struct table {
    size_t column_count;
    int widths[TABLE_MAX_COLUMNS];
    char *cells[TABLE_MAX_COLUMNS * TABLE_SIZING_ROWS];
    size_t cell_count;
};

/* The headings come first. */
void table_heading(struct table *table, const char *heading);

/* Any text is safe. Outside the last column, spaces become underscores, so that awk can split. */
PRINTF_LIKE(2) void table_cell(struct table *table, const char *format, ...);

/* Prints the rows that are waiting, or with `discard` drops them. */
void table_flush(struct table *table, bool discard);

/* Prints the rows that are waiting. The next heading starts another table. */
void table_end(struct table *table);

/* Ends the program if memory has run out. */
NEVER_NULL void *or_exit(void *allocated);

/* As printf would print it, from malloc. */
NEVER_NULL PRINTF_LIKE(1) char *text_of(const char *format, ...);
