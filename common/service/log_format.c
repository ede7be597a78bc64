#include "common/service/log_format.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"

static const char *const level_names[] = {"info", "warning", "error"};

static const char *headline(const struct log_entry *entry)
{
    return entry->message ? entry->message : entry->event;
}

/* In quotes unless it is one plain word, so that it cannot pass for further fields. */
static void print_value(FILE *stream, const char *text)
{
    char *escaped = text_escape(text);
    if (!escaped)
        return;
    if (*escaped && !strpbrk(escaped, " \"=\\")) {
        (void)fputs(escaped, stream);
    } else {
        (void)fputc('"', stream);
        for (const char *at = escaped; *at; at++) {
            if (*at == '"' || *at == '\\')
                (void)fputc('\\', stream);
            (void)fputc(*at, stream);
        }
        (void)fputc('"', stream);
    }
    free(escaped);
}

static void print_text(FILE *stream, const struct log_entry *entry)
{
    (void)fprintf(stream, "%s %s: ", format_time(wall_ns()).text, level_names[entry->level]);
    text_print_safely(stream, headline(entry));
    for (size_t i = 0; i < entry->field_count; i++) {
        const struct log_field *field = &entry->fields[i];
        (void)fprintf(stream, " %s=", field->key);
        if (field->text)
            print_value(stream, field->text);
        else
            (void)fprintf(stream, "%" PRIu64, field->number);
    }
}

/* JSON cannot hold bytes that are not UTF-8, as a path may. */
static json_t *json_text(const char *text)
{
    json_t *value = json_string(text);
    if (value)
        return value;
    char *escaped = text_escape(text);
    value = json_string(escaped);
    free(escaped);
    return value;
}

static json_t *json_field(const struct log_field *field)
{
    if (field->text)
        return json_text(field->text);
    return json_integer((json_int_t)min_u64(field->number, INT64_MAX));
}

static void print_json(FILE *stream, const struct log_entry *entry)
{
    json_t *object = json_pack("{ss ss so}", "time", format_time(wall_ns()).text, "level",
                               level_names[entry->level], entry->message ? "message" : "event",
                               json_text(headline(entry)));
    for (size_t i = 0; i < entry->field_count; i++) {
        const struct log_field *field = &entry->fields[i];
        json_object_set_new(object, field->key, json_field(field));
    }
    json_dumpf(object, stream, JSON_COMPACT | JSON_ENSURE_ASCII);
    json_decref(object);
}

char *log_format_entry(enum log_format format, const struct log_entry *entry)
{
    char *line = NULL;
    size_t size;
    FILE *stream = open_memstream(&line, &size);
    if (!stream)
        return NULL;
    if (format == LOG_FORMAT_JSON)
        print_json(stream, entry);
    else
        print_text(stream, entry);
    (void)fputc('\n', stream);
    (void)fclose(stream);
    return line;
}

gpupool_error *log_format_parse(const char *text, enum log_format *out)
{
    if (strcasecmp(text, "text") == 0)
        *out = LOG_FORMAT_TEXT;
    else if (strcasecmp(text, "json") == 0)
        *out = LOG_FORMAT_JSON;
    else
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not text or json", text);
    return NULL;
}
