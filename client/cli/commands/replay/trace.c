#include "client/cli/commands/replay/trace.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/or_exit.h"
#include "common/text.h"
#include "common/tree.h"
#include "common/units.h"

#define MAX_LINE_BYTES (4 * MIB)
#define SPACE " \t"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct live_block {
    struct trace_event allocated;
    RB_ENTRY(live_block) in_reader;
    const char *id; /* Its bytes follow the struct. */
};

struct reader {
    struct trace *trace;
    size_t capacity, line;
    RB_HEAD(live_blocks, live_block) live;
    uint64_t live_bytes;
};

static int compare_ids(const struct live_block *a, const struct live_block *b)
{
    return strcmp(a->id, b->id);
}

TREE_DEFINE(live_blocks, live_block, in_reader, compare_ids)

static struct live_block *find_block(const struct reader *reader, const char *id)
{
    return RB_FIND(live_blocks, &reader->live, &(struct live_block){.id = id});
}

static void forget_block(struct reader *reader, struct live_block *block)
{
    RB_REMOVE(live_blocks, &reader->live, block);
    free(block);
}

static void add_event(struct reader *reader, struct trace_event event)
{
    struct trace *trace = reader->trace;
    trace->events = array_grow(trace->events, sizeof event, trace->event_count, &reader->capacity);
    trace->events[trace->event_count++] = event;
}

static gpupool_error *read_allocation(struct reader *reader, const char *id, const char *size_text)
{
    struct live_block *block = find_block(reader, id);
    struct trace_event event = {.block = reader->trace->block_count, .line = reader->line};
    if (block)
        return error_new(STATUS_INVALID_ARGUMENT, "block %s is still live from line %zu", id,
                         block->allocated.line);
    TRY(parse_size(size_text, &event.size_bytes));

    size_t id_size = strlen(id) + 1;
    block = or_exit(calloc(1, sizeof *block + id_size));
    block->allocated = event;
    block->id = memcpy(block + 1, id, id_size);
    RB_INSERT(live_blocks, &reader->live, block);
    add_event(reader, event);
    reader->trace->block_count++;
    reader->live_bytes = add_ceiling(reader->live_bytes, event.size_bytes);
    reader->trace->peak_live_bytes = max_u64(reader->trace->peak_live_bytes, reader->live_bytes);
    return NULL;
}

static gpupool_error *read_free(struct reader *reader, const char *id)
{
    struct live_block *block = find_block(reader, id);
    if (!block)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "block %s is not live: never allocated, or freed already", id);
    add_event(reader, (struct trace_event){true, block->allocated.block,
                                           block->allocated.size_bytes, reader->line});
    reader->live_bytes -= block->allocated.size_bytes;
    forget_block(reader, block);
    return NULL;
}

static gpupool_error *read_line(struct reader *reader, char *line)
{
    if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        line += strlen(BYTE_ORDER_MARK);
    *strchrnul(line, '#') = '\0';
    char shown[61], *rest = NULL;
    line = text_trim(line);
    text_copy(shown, sizeof shown, line);
    const char *verb = strtok_r(line, SPACE, &rest);
    if (!verb)
        return NULL;
    const char *id = strtok_r(NULL, SPACE, &rest);
    if (id && *rest && strcasecmp(verb, "a") == 0)
        return read_allocation(reader, id, text_trim(rest));
    if (id && !*rest && strcasecmp(verb, "f") == 0)
        return read_free(reader, id);
    return error_new(STATUS_INVALID_ARGUMENT, "expected \"a ID BYTES\" or \"f ID\", found \"%s\"",
                     shown);
}

/* Copies the next line to `out`, which has room for the longest. It ends with LF, CRLF or CR. */
static gpupool_error *next_line(FILE *file, char *out)
{
    size_t length = 0;
    int byte = getc_unlocked(file);
    for (; byte != EOF && byte != '\n' && byte != '\r'; byte = getc_unlocked(file)) {
        if (byte == '\0')
            return error_new(STATUS_INVALID_ARGUMENT,
                             "this is not UTF-8 text; is it UTF-16, or compressed?");
        if (length == MAX_LINE_BYTES)
            return error_new(STATUS_INVALID_ARGUMENT, "it is longer than %s; is this a trace?",
                             format_size(MAX_LINE_BYTES).text);
        out[length++] = (char)byte;
    }
    out[length] = '\0';
    if (byte == '\r') {
        int next = getc_unlocked(file);
        if (next != '\n')
            (void)ungetc(next, file);
    }
    return NULL;
}

static gpupool_error *read_lines(struct reader *reader, FILE *file)
{
    gpupool_error *error = NULL;
    char *line = or_exit(malloc(MAX_LINE_BYTES + 1));
    while (!error && !feof(file) && !ferror(file)) {
        reader->line++;
        error = next_line(file, line);
        if (!error)
            error = read_line(reader, line);
    }
    free(line);
    return error;
}

static void free_live_blocks(struct reader *reader)
{
    while (!RB_EMPTY(&reader->live))
        forget_block(reader, RB_ROOT(&reader->live));
}

gpupool_error *trace_load(const char *path, struct trace *out)
{
    struct reader reader = {.trace = out};
    *out = (struct trace){0};
    FILE *file = stdin;
    if (strcmp(path, "-") != 0)
        file = fopen(path, "re");
    if (!file)
        return error_new(STATUS_NOT_FOUND, "cannot open %s: %s", path, strerror(errno));
    gpupool_error *error = read_lines(&reader, file);
    error = error_wrap(error, "%s: line %zu", path, reader.line);
    if (!error && ferror(file))
        error = error_new(STATUS_INVALID_ARGUMENT, "cannot read %s: %s", path, strerror(errno));
    if (!error && out->event_count == 0)
        error = error_new(STATUS_INVALID_ARGUMENT, "%s has no events", path);
    if (file != stdin)
        (void)fclose(file);

    free_live_blocks(&reader);
    return error;
}
