#include "client/cli/commands/map/grid.h"

#include <stdlib.h>

#include "client/cli/support/strings.h"
#include "client/cli/support/terminal.h"

/* Only the largest owners get a letter. All the others are shown as one, by a star. */
enum { COLUMNS = 64, MAX_CELLS = 1024, NAMED_OWNERS = 12, OTHER_OWNERS = NAMED_OWNERS };

struct cell {
    uint64_t bytes[NAMED_OWNERS + 1]; /* By the owner's mark. */
    uint64_t offset;
    size_t extent; /* The index of the extent in which the cell starts. */
};

static size_t mark_of(const struct owner *owner)
{
    return min_u64(owner->rank, OTHER_OWNERS);
}

/* The smaller owners have only their letters, since more colours could not be told apart. */
static void print_mark(size_t mark, bool is_full)
{
    static const char *const colours[] = {BLUE, ORANGE, SKY, VERMILION, PINK};
    const char *code = DEFAULT_COLOUR;
    if (mark < COUNT_OF(colours))
        code = colours[mark];
    int letter = (is_full ? 'A' : 'a') + (int)mark;
    if (mark == OTHER_OWNERS)
        letter = '*';
    printf("%s%c%s", colour(code).text, letter, colour(RESET).text);
}

static void print_cell(const struct cell *cell, uint64_t cell_bytes)
{
    size_t best = 0;
    uint64_t total = 0;
    for (size_t i = 0; i <= NAMED_OWNERS; i++) {
        total += cell->bytes[i];
        if (cell->bytes[i] > cell->bytes[best])
            best = i;
    }
    if (total)
        print_mark(best, 2 * total >= cell_bytes);
    else
        putchar(cell->extent % 2 ? ':' : '.');
}

static void fill_cells(const struct layout *layout, struct cell *cells, uint64_t cell_bytes)
{
    for (size_t i = 0; i < layout->extents.count; i++) {
        const struct layout_item *extent = &layout->extents.items[i];
        for (uint64_t at = round_up(extent->position, cell_bytes);
             at < extent->position + extent->size_bytes; at += cell_bytes)
            cells[at / cell_bytes] =
                (struct cell){.offset = extent->offset + at - extent->position, .extent = i};
    }
    for (size_t i = 0; i < layout->blocks.count; i++) {
        const struct layout_item *block = &layout->blocks.items[i];
        uint64_t end = min_u64(block->position + block->size_bytes, layout->reserved_bytes);
        for (uint64_t at = block->position; at < end;) {
            uint64_t next = min_u64(round_down(at, cell_bytes) + cell_bytes, end);
            cells[at / cell_bytes].bytes[mark_of(block->owner)] += next - at;
            at = next;
        }
    }
}

static void print_owners(const struct layout *layout)
{
    for (size_t i = 0; i < min_u64(layout->owner_count, NAMED_OWNERS); i++) {
        const struct owner *owner = layout->owners[i];
        (void)fputs("  ", stdout);
        print_mark(owner->rank, true);
        int used =
            printf(" %8s in %-7" PRIu64 " ", format_size(owner->bytes).text, owner->block_count);
        if (owner->lease_id)
            used += printf("lease %-16" PRIu64 "  ", owner->lease_id);
        print_cut(stdout, text_or(owner->labels, ""), screen_size().columns - used - 3);
        putchar('\n');
    }
    if (layout->owner_count > NAMED_OWNERS)
        printf("  * %zu more leases\n", layout->owner_count - NAMED_OWNERS);
}

void grid_print(const struct layout *layout)
{
    uint64_t cell_bytes = 32 * KIB;
    while (layout->reserved_bytes > cell_bytes * MAX_CELLS)
        cell_bytes *= 2;
    print_cut(stdout, layout->title, ANY_WIDTH);
    printf("\n%s in %s blocks, on %s in %s extents\n", format_size(layout->active_bytes).text,
           format_count(layout->blocks.count).text, format_size(layout->reserved_bytes).text,
           format_count(layout->extents.count).text);

    struct cell *cells = or_exit(calloc(MAX_CELLS, sizeof *cells));
    size_t count = round_up(layout->reserved_bytes, cell_bytes) / cell_bytes;
    INVARIANT(count <= MAX_CELLS);
    fill_cells(layout, cells, cell_bytes);
    /* The last offset sets the width, since mappable blocks and reservations lie far up. */
    int digits = 0;
    if (count)
        digits = snprintf(NULL, 0, "%12" PRIx64, cells[count - 1].offset);
    for (size_t i = 0; i < count; i++) {
        if (i % COLUMNS == 0)
            printf("%*" PRIx64 "  ", digits, cells[i].offset);
        print_cell(&cells[i], cell_bytes);
        if (i % COLUMNS == COLUMNS - 1 || i + 1 == count)
            putchar('\n');
    }
    free(cells);
    if (count)
        printf("A cell is %s. Lower case is under half full; . and : are free, by extent.\n",
               format_size(cell_bytes).text);
    if (layout->hidden_bytes)
        printf("Other tenants hold %s, which is not drawn.\n",
               format_size(layout->hidden_bytes).text);
    if (layout->cache_bytes)
        printf("The cache fills %s of the free extents, and gives way to any request.\n",
               format_size(layout->cache_bytes).text);
    print_owners(layout);
    putchar('\n');
}
