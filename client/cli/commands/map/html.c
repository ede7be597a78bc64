#include "client/cli/commands/map/html.h"

#include <string.h>

#include "client/cli/support/json.h"
#include "client/cli/support/strings.h"
#include "common/base.h"

/* The data replaces this text of page.html. */
#define DATA_MARK "/* layouts */"

EMBED_FILE(map_page, MAP_PAGE_PATH);

static const char *data_mark(void)
{
    const char *mark = strstr((const char *)map_page, DATA_MARK);
    INVARIANT(mark);
    return mark;
}

/* No "<" may reach the page, where it could end the script. It only occurs inside strings. */
static int write_escaped(const char *text, size_t size, void *file)
{
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '<')
            (void)fputs("\\u003c", file);
        else
            (void)fputc(text[i], file);
    }
    return 0;
}

static void write_text(FILE *file, const char *text)
{
    json_t *value = text_json(text_or(text, ""));
    json_dump_callback(value, write_escaped, file, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    json_decref(value);
}

void html_begin(FILE *file)
{
    (void)fwrite(map_page, 1, (uintptr_t)data_mark() - (uintptr_t)map_page, file);
}

/* The lists are flat, since a browser reads a million small objects slowly. */
void html_add(FILE *file, const struct layout *layout)
{
    (void)fputs("{title:", file);
    write_text(file, layout->title);
    (void)fprintf(file, ",\nhidden:%" PRIu64 ",\ncache:%" PRIu64 ",\nowners:[",
                  layout->hidden_bytes, layout->cache_bytes);
    for (size_t i = 0; i < layout->owner_count; i++) {
        const struct owner *owner = layout->owners[i];
        (void)fprintf(file, "[%" PRIu64 ",%" PRIu64 ",%" PRIu64 ",", owner->lease_id, owner->bytes,
                      owner->block_count);
        write_text(file, owner->labels);
        (void)fputs("],", file);
    }
    (void)fputs("],\nextents:[", file);
    for (size_t i = 0; i < layout->extents.count; i++) {
        const struct layout_item *extent = &layout->extents.items[i];
        (void)fprintf(file, "%" PRIu64 ",%" PRIu64 ",%" PRIu64 ",", extent->position,
                      extent->size_bytes, extent->offset);
    }
    (void)fputs("],\nblocks:[", file);
    for (size_t i = 0; i < layout->blocks.count; i++) {
        const struct layout_item *block = &layout->blocks.items[i];
        (void)fprintf(file, "%" PRIu64 ",%" PRIu64 ",%zu,%" PRIu64 ",", block->position,
                      block->size_bytes, block->owner->rank, block->allocation_id);
        write_text(file, block->label);
        (void)fputc(',', file);
    }
    (void)fputs("]},\n", file);
}

void html_end(FILE *file)
{
    (void)fputs(data_mark() + strlen(DATA_MARK), file);
}
