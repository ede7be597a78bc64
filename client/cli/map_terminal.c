/* A layout as a grid of cells. Each shows the lease that has the most of it. */
#include <stdlib.h>

#include "client/cli/draw.h"
#include "client/cli/map.h"

enum { COLUMNS = 64, MAX_CELLS = 1024, NAMED_OWNERS = 12 };

/* The owners past the named ones share the last tally. */
struct cell {
    uint64_t bytes[NAMED_OWNERS + 1];
    uint64_t offset;
    size_t extent;
};

static size_t tally_of(const struct owner *owner)
{
    return min_u64(owner->rank, NAMED_OWNERS);
}

static void print_mark(size_t tally, bool is_full)
{
    static const char *const colours[NAMED_OWNERS + 1] = {"32", "34", "35", "33", "36", "31", "92",
                                                          "94", "95", "93", "96", "91", "37"};
    printf("%s%c%s", colour(colours[tally]).text,
           tally == NAMED_OWNERS ? '*' : (int)tally + (is_full ? 'A' : 'a'), colour("0").text);
}

static void print_cell(const struct cell *cell, uint64_t cell_bytes)
{
    size_t best = 0;
    uint64_t total = 0;
    for (size_t i = 0; i <= NAMED_OWNERS; i++) {
        total += cell->bytes[i];
        best = cell->bytes[i] > cell->bytes[best] ? i : best;
    }
    if (total)
        print_mark(best, 2 * total >= cell_bytes);
    else
        putchar(cell->extent % 2 ? ':' : '.');
}

static void fill_cells(const struct layout *layout, struct cell *cells, uint64_t cell_bytes)
{
    for (size_t i = 0; i < layout->extents.count; i++) {
        const struct piece *extent = &layout->extents.items[i];
        for (uint64_t at = round_up(extent->position, cell_bytes);
             at < extent->position + extent->size_bytes; at += cell_bytes)
            cells[at / cell_bytes] =
                (struct cell){.offset = extent->offset + at - extent->position, .extent = i};
    }
    for (size_t i = 0; i < layout->blocks.count; i++) {
        const struct piece *block = &layout->blocks.items[i];
        uint64_t end = min_u64(block->position + block->size_bytes, layout->reserved_bytes);
        for (uint64_t at = block->position, next; at < end; at = next) {
            next = min_u64(round_down(at, cell_bytes) + cell_bytes, end);
            cells[at / cell_bytes].bytes[tally_of(block->owner)] += next - at;
        }
    }
}

static void print_owners(const struct layout *layout)
{
    const struct owner *owner = layout->owners;
    for (; owner && owner->rank < NAMED_OWNERS; owner = owner->hh.next) {
        (void)fputs("  ", stdout);
        print_mark(owner->rank, true);
        int used =
            printf(" %8s in %-7" PRIu64 " ", format_size(owner->bytes).text, owner->block_count);
        if (owner->lease_id)
            used += printf("lease %-16" PRIu64 "  ", owner->lease_id);
        print_cut(stdout, owner->labels ? owner->labels : "", screen_size().columns - used - 3);
        putchar('\n');
    }
    if (owner)
        printf("  * %zu more leases\n", HASH_COUNT(layout->owners) - owner->rank);
}

void draw_layout(const struct layout *layout)
{
    uint64_t cell_bytes = 32 * KIB;
    while (layout->reserved_bytes > cell_bytes * MAX_CELLS)
        cell_bytes *= 2;
    print_cut(stdout, layout->title, INT32_MAX);
    printf("\n%s in %s blocks, on %s in %s extents\n", format_size(layout->active_bytes).text,
           format_count(layout->blocks.count).text, format_size(layout->reserved_bytes).text,
           format_count(layout->extents.count).text);

    struct cell *cells = or_exit(calloc(MAX_CELLS, sizeof *cells));
    size_t count = round_up(layout->reserved_bytes, cell_bytes) / cell_bytes;
    fill_cells(layout, cells, cell_bytes);
    /* Mappable blocks and reservations' pools lie far above the rest. */
    int digits = count ? snprintf(NULL, 0, "%12" PRIx64, cells[count - 1].offset) : 0;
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
    print_owners(layout);
    putchar('\n');
}
