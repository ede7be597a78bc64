#include "client/cli/trace.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <uthash.h>

#include "client/cli/table.h"
#include "common/text.h"
#include "common/units.h"

#define SPACE " \t"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct live_block {
    struct trace_event allocated;
    UT_hash_handle hh;
    char id[];
};

struct reader {
    struct trace *trace;
    size_t capacity, line;
    struct live_block *live;
    uint64_t live_bytes;
};

static void add_event(struct reader *reader, struct trace_event event)
{
    struct trace *trace = reader->trace;
    if (trace->event_count == reader->capacity) {
        reader->capacity = 2 * reader->capacity + 1024;
        trace->events = or_exit(reallocarray(trace->events, reader->capacity, sizeof event));
    }
    trace->events[trace->event_count++] = event;
}

static gpupool_error *read_allocation(struct reader *reader, const char *id, const char *size_text)
{
    struct live_block *block;
    struct trace_event event = {.block = reader->trace->block_count, .line = reader->line};
    HASH_FIND_STR(reader->live, id, block);
    if (block)
        return error_new(STATUS_INVALID_ARGUMENT, "block %s is still live from line %zu", id,
                         block->allocated.line);
    TRY(parse_size(size_text, &event.size_bytes));

    size_t id_size = strlen(id) + 1;
    block = or_exit(calloc(1, sizeof *block + id_size));
    block->allocated = event;
    memcpy(block->id, id, id_size);
    HASH_ADD_KEYPTR(hh, reader->live, block->id, id_size - 1, block);
    add_event(reader, event);
    reader->trace->block_count++;
    reader->live_bytes = add_ceiling(reader->live_bytes, event.size_bytes);
    reader->trace->peak_live_bytes = max_u64(reader->trace->peak_live_bytes, reader->live_bytes);
    return NULL;
}

static gpupool_error *read_free(struct reader *reader, const char *id)
{
    struct live_block *block;
    HASH_FIND_STR(reader->live, id, block);
    if (!block)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "block %s is not live: never allocated, or freed already", id);
    add_event(reader, (struct trace_event){true, block->allocated.block,
                                           block->allocated.size_bytes, reader->line});
    reader->live_bytes -= block->allocated.size_bytes;
    HASH_DEL(reader->live, block);
    free(block);
    return NULL;
}

static gpupool_error *read_line(struct reader *reader, char *line)
{
    if (strncmp(line, BYTE_ORDER_MARK, 3) == 0)
        line += 3;
    *strchrnul(line, '#') = '\0';
    char shown[61], *rest = NULL;
    text_copy(shown, sizeof shown, line = text_trim(line));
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

static gpupool_error *read_lines(struct reader *reader, FILE *file)
{
    gpupool_error *error = NULL;
    char *text = NULL;
    size_t capacity = 0;
    for (ssize_t length; !error && (length = getline(&text, &capacity, file)) >= 0;) {
        if (memchr(text, '\0', (size_t)length)) {
            reader->line++;
            error = error_new(STATUS_INVALID_ARGUMENT,
                              "this is not UTF-8 text; is it UTF-16, or compressed?");
        }
        /* A carriage return ends a line too, alone or before the line feed. */
        for (char *rest = text; !error && rest && (rest == text || (*rest && *rest != '\n'));) {
            reader->line++;
            error = read_line(reader, strsep(&rest, "\r"));
        }
    }
    free(text);
    return error;
}

gpupool_error *trace_load(const char *path, struct trace *out)
{
    struct reader reader = {.trace = out};
    *out = (struct trace){0};
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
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

    struct live_block *block = reader.live;
    HASH_CLEAR(hh, reader.live);
    for (struct live_block *next; block; block = next) {
        next = block->hh.next;
        free(block);
    }
    return error;
}
