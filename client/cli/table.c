#include "client/cli/table.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

void *or_exit(void *allocated)
{
    if (!allocated) {
        (void)fputs("gpupool: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return allocated;
}

char *text_of(const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return or_exit(length < 0 ? NULL : text);
}

static int width_of(const char *text)
{
    int width = 0;
    for (; *text; text++)
        width += ((unsigned char)*text & 0xC0) != 0x80;
    return width;
}

static void add_cell(struct table *table, const char *text, size_t column, bool is_last)
{
    char *cell = or_exit(text_escape(*text ? text : "-"));
    for (char *at = cell; !is_last && (at = strchr(at, ' '));)
        *at = '_';
    if (width_of(cell) > table->widths[column])
        table->widths[column] = width_of(cell);
    table->cells[table->cell_count++] = cell;
}

void table_heading(struct table *table, const char *heading)
{
    add_cell(table, heading, table->column_count++, false);
}

void table_cell(struct table *table, const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);

    size_t column = table->cell_count % table->column_count;
    add_cell(table, or_exit(length < 0 ? NULL : text), column, column + 1 == table->column_count);
    free(text);
    if (table->cell_count == table->column_count * TABLE_SIZING_ROWS)
        table_flush(table, false);
}

void table_flush(struct table *table, bool discard)
{
    for (size_t i = 0; i < table->cell_count; i++) {
        size_t column = i % table->column_count;
        const char *cell = table->cells[i];
        if (!discard && column + 1 == table->column_count)
            puts(cell);
        else if (!discard)
            printf("%s%*s", cell, table->widths[column] - width_of(cell) + 2, "");
        free(table->cells[i]);
    }
    table->cell_count = 0;
}

void table_end(struct table *table)
{
    table_flush(table, false);
    table->column_count = 0;
    memset(table->widths, 0, sizeof table->widths);
}
