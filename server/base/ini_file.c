#include "server/base/ini_file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/text.h"

struct reader {
    int line;
    gpupool_error *(*take)(void *state, const struct ini_entry *entry);
    void *state;
};

/* A line ends with LF, CRLF or CR. */
static char *cut_line(char **rest)
{
    bool has_crlf = strncmp(*rest + strcspn(*rest, "\r\n"), "\r\n", 2) == 0;
    char *line = strsep(rest, "\r\n");
    if (has_crlf)
        (*rest)++;
    return line;
}

static void cut_comment(char *line)
{
    bool is_quoted = false;
    for (char *at = line; *at; at++) {
        if (*at == '"')
            is_quoted = !is_quoted;
        bool starts_word = at == line || isspace((unsigned char)at[-1]);
        if (!is_quoted && starts_word && strchr("#;", *at)) {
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

/* Whether it starts and ends with a quote, and has no other of that kind. */
static bool is_in_quotes(const char *value)
{
    if (*value != '"' && *value != '\'')
        return false;
    const char *next_quote = strchr(value + 1, *value);
    return next_quote && next_quote[1] == '\0';
}

static gpupool_error *take_pair(struct reader *reader, const char *key, const char *value)
{
    struct ini_entry entry = {.key = key, .value = value, .line = reader->line};
    if (!is_in_quotes(value)) {
        if (strchr(value, ','))
            return error_new(
                STATUS_INVALID_ARGUMENT,
                "the value has a comma; repeat the key for each item of a list, write "
                "numbers as 1.5, or put the value in quotes if the comma is part of it");
        return reader->take(reader->state, &entry);
    }
    char *unquoted = strndup(value + 1, strlen(value) - 2);
    if (!unquoted)
        return error_no_memory();
    entry.value = unquoted;
    gpupool_error *error = reader->take(reader->state, &entry);
    free(unquoted);
    return error;
}

static gpupool_error *take_line(struct reader *reader, char *line)
{
    cut_comment(line);
    line = text_trim(line);
    if (*line == '\0')
        return NULL;
    if (*line == '[')
        return take_heading(reader, line);
    char *key = strsep(&line, "=:");
    if (!line)
        return error_new(STATUS_INVALID_ARGUMENT, "expected KEY = VALUE or [SECTION]");
    return take_pair(reader, text_trim(key), text_trim(line));
}

gpupool_error *ini_read(const char *path, char *text,
                        gpupool_error *(*take)(void *state, const struct ini_entry *entry),
                        void *state)
{
    struct reader reader = {.take = take, .state = state};
    gpupool_error *error = NULL;
    for (char *rest = text_skip_byte_order_mark(text); rest && !error;) {
        reader.line++;
        error = take_line(&reader, cut_line(&rest));
    }
    return error_wrap(error, "%s:%d", path, reader.line);
}

static int fold(char character)
{
    return character == '-' ? '_' : tolower((unsigned char)character);
}

bool ini_key_is(const struct ini_entry *entry, const char *name)
{
    size_t i = 0;
    while (name[i] && fold(entry->key[i]) == fold(name[i]))
        i++;
    return !name[i] && !entry->key[i];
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
    static const struct {
        const char *on, *off;
    } words[] = {{"yes", "no"}, {"true", "false"}, {"on", "off"}, {"1", "0"}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        bool is_on = strcasecmp(value, words[i].on) == 0;
        if (is_on || strcasecmp(value, words[i].off) == 0) {
            *out = is_on;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not yes or no", value);
}
