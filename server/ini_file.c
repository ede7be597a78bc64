#include "server/ini_file.h"

#include <ctype.h>
#include <ini.h>
#include <string.h>
#include <strings.h>

#include "common/base.h"
#include "common/text.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct reader {
    char *rest;
    int line;
    gpupool_error *(*take)(void *state, const struct ini_entry *entry);
    void *state;
    gpupool_error *error;
};

/* A line ends with LF, CRLF or CR. */
static char *cut_line(char **rest)
{
    bool has_crlf = strncmp(*rest + strcspn(*rest, "\r\n"), "\r\n", 2) == 0;
    char *line = strsep(rest, "\r\n");
    if (has_crlf)
        ++*rest;
    return line;
}

static void cut_comment(char *line)
{
    bool is_quoted = false;
    for (char *at = line; *at; at++) {
        is_quoted ^= *at == '"';
        if (!is_quoted && strchr("#;", *at) && (at == line || isspace((unsigned char)at[-1]))) {
            *at = '\0';
            return;
        }
    }
}

static gpupool_error *take_heading(struct reader *reader, char *line)
{
    char *end = strchr(line, ']');
    if (!end || end[1])
        return error_new(STATUS_INVALID_ARGUMENT, "a section's heading must end with ]");
    *end = '\0';
    return reader->take(reader->state,
                        &(struct ini_entry){.heading = text_trim(line + 1), .line = reader->line});
}

/* inih would silently split a long line, cut a long heading short, pass over a section without
 * keys, and join an indented line to the one before. So it gets only bare lines of keys that fit.
 */
static char *next_line(char *out, int size, void *state)
{
    struct reader *reader = state;
    if (!reader->rest || reader->error)
        return NULL;
    char *line = cut_line(&reader->rest);
    reader->line++;
    cut_comment(line);
    line = text_trim(line);
    *out = '\0';
    if (*line == '[')
        reader->error = take_heading(reader, line);
    else if (strlen(line) > (size_t)size - 3)
        reader->error =
            error_new(STATUS_INVALID_ARGUMENT, "the line has %zu bytes; the limit is %d",
                      strlen(line), size - 3);
    else if (*line && !strpbrk(line, "=:"))
        reader->error = error_new(STATUS_INVALID_ARGUMENT, "expected KEY = VALUE or [SECTION]");
    else
        text_copy(out, (size_t)size, line);
    return out;
}

static gpupool_error *take_pair(struct reader *reader, const char *key, char *value)
{
    size_t length = strlen(value);
    if (length >= 2 && strchr("\"'", *value) && value[length - 1] == *value &&
        strchr(value + 1, *value) == value + length - 1) {
        value[length - 1] = '\0';
        value++;
    } else if (strchr(value, ',')) {
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the value has a comma; repeat the key for each item of a list, write "
                         "numbers as 1.5, or put the value in quotes if the comma is part of it");
    }
    return reader->take(reader->state,
                        &(struct ini_entry){.key = key, .value = value, .line = reader->line});
}

static int on_pair(void *state, const char *section, const char *key, const char *value)
{
    struct reader *reader = state;
    char copy[INI_MAX_LINE];
    (void)section;
    text_copy(copy, sizeof copy, value);
    reader->error = take_pair(reader, key, copy);
    return !reader->error;
}

gpupool_error *ini_read(const char *path, char *text,
                        gpupool_error *(*take)(void *state, const struct ini_entry *entry),
                        void *state)
{
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    struct reader reader = {.rest = text, .take = take, .state = state};
    int bad_line = ini_parse_stream(next_line, &reader, on_pair, &reader);
    if (bad_line && !reader.error)
        return error_new(STATUS_INVALID_ARGUMENT, "%s:%d: expected KEY = VALUE", path, bad_line);
    return error_wrap(reader.error, "%s:%d", path, reader.line);
}

static int fold(char character)
{
    return character == '-' ? '_' : tolower((unsigned char)character);
}

bool ini_key_is(const struct ini_entry *entry, const char *name)
{
    const char *key = entry->key;
    while (*key && fold(*key) == fold(*name))
        key++, name++;
    return !*key && !*name;
}

gpupool_error *ini_unknown_key(const struct ini_entry *entry, const char *advice)
{
    /* What is much longer than any key may be a token, pasted in the wrong place. */
    if (strlen(entry->key) > 30)
        return error_new(STATUS_INVALID_ARGUMENT, "unknown key; %s", advice);
    return error_new(STATUS_INVALID_ARGUMENT, "unknown key \"%s\"; %s", entry->key, advice);
}

gpupool_error *ini_parse_switch(const char *value, bool *out)
{
    static const char *const words[] = {"no", "yes", "false", "true", "off", "on", "0", "1"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(value, words[i]) == 0) {
            *out = i % 2;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not yes or no", value);
}
