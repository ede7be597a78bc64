#include "client/cli/support/table.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/support/strings.h"
#include "common/base.h"
#include "common/text.h"

enum { GAP_COLUMNS = 2, NARROW_COLUMNS = 80, LEGIBLE_COLUMNS = 14 };
#define CUT_MARK "+"

/* Counts the characters of UTF-8 text. */
static int width_of(const char *text)
{
    int width = 0;
    for (; *text; text++) {
        bool continues_character = ((unsigned char)*text & 0xC0) == 0x80;
        if (!continues_character)
            width++;
    }
    return width;
}

static void add_cell(struct table *table, const char *text, size_t column, bool is_last)
{
    INVARIANT(table->cell_count < COUNT_OF(table->cells));
    char *cell = or_exit(text_escape(*text ? text : "-"));
    for (char *at = cell; *at && !is_last; at++)
        if (*at == ' ')
            *at = '_';
    if (width_of(cell) > table->widths[column])
        table->widths[column] = width_of(cell);
    table->cells[table->cell_count++] = cell;
}

static void print_last_cell(const struct table *table, const char *cell)
{
    int room = NARROW_COLUMNS;
    for (size_t i = 0; i + 1 < table->column_count; i++)
        room -= table->widths[i] + GAP_COLUMNS;
    if (room < LEGIBLE_COLUMNS)
        room = LEGIBLE_COLUMNS;
    if (!table->is_narrow || width_of(cell) <= room) {
        puts(cell);
        return;
    }
    const char *end = cell + strlen(cell);
    while (width_of(cell) - width_of(end) > room - (int)strlen(CUT_MARK))
        end--;
    printf("%.*s" CUT_MARK "\n", (int)(end - cell), cell);
}

static void drop_cells(struct table *table)
{
    for (size_t i = 0; i < table->cell_count; i++)
        free(table->cells[i]);
    table->cell_count = 0;
}

static void print_rows(struct table *table)
{
    INVARIANT(table->cell_count == 0 || table->cell_count % table->column_count == 0);
    for (size_t i = 0; i < table->cell_count; i++) {
        size_t column = i % table->column_count;
        const char *cell = table->cells[i];
        if (column + 1 == table->column_count)
            print_last_cell(table, cell);
        else
            printf("%s%*s", cell, table->widths[column] - width_of(cell) + GAP_COLUMNS, "");
    }
    drop_cells(table);
}

void table_heading(struct table *table, const char *heading)
{
    INVARIANT(table->column_count < TABLE_MAX_COLUMNS);
    INVARIANT(table->cell_count == table->column_count);
    add_cell(table, heading, table->column_count, false);
    table->column_count++;
}

void table_cell(struct table *table, const char *format, ...)
{
    INVARIANT(table->column_count > 0);
    va_list arguments;
    va_start(arguments, format);
    char *text = text_of_va(format, arguments);
    va_end(arguments);

    size_t column = table->cell_count % table->column_count;
    add_cell(table, text, column, column + 1 == table->column_count);
    free(text);
    if (table->cell_count == table->column_count * TABLE_SIZING_ROWS)
        print_rows(table);
}

void table_discard(struct table *table)
{
    drop_cells(table);
    table->column_count = 0;
    memset(table->widths, 0, sizeof table->widths);
}

void table_end(struct table *table)
{
    print_rows(table);
    table_discard(table);
}
