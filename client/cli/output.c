/* Results go to stdout, as a table or as one JSON object. All else goes to stderr. */
#include <stdlib.h>

#include "client/cli/cli.h"
#include "common/text.h"

enum { JSON_STYLE = JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12) };

void output_begin(struct cli *cli, const char *list_name)
{
    cli->list_name = list_name;
    cli->errors = or_exit(json_array());
    cli->stream = stdout;
}

void output_headings(struct cli *cli, const char *const *headings)
{
    if (cli->json)
        return;
    if (cli->has_many_servers)
        table_heading(&cli->table, "SERVER");
    while (*headings)
        table_heading(&cli->table, *headings++);
}

void output_begin_row(struct cli *cli, const char *server)
{
    cli->item_count++;
    if (cli->has_many_servers)
        table_cell(&cli->table, "%s", server);
}

json_t *text_json(const char *text)
{
    json_t *value = json_string(text);
    if (!value) {
        /* Not UTF-8, like some file names: give it as a terminal would get it. */
        char *escaped = text_escape(text);
        value = json_string(or_exit(escaped));
        free(escaped);
    }
    return or_exit(value);
}

void set_text(json_t *object, const char *key, const char *text)
{
    json_object_set_new(object, key, text_json(text));
}

void set_number(json_t *object, const char *key, uint64_t number)
{
    json_object_set_new(object, key, or_exit(json_integer((json_int_t)number)));
}

void set_flag(json_t *object, const char *key, bool flag)
{
    json_object_set_new(object, key, json_boolean(flag));
}

void set_seconds(json_t *object, const char *key, uint64_t milliseconds)
{
    json_object_set_new(object, key,
                        milliseconds == GPUPOOL_UNLIMITED
                            ? json_null()
                            : or_exit(json_real((double)milliseconds / 1000)));
}

void set_limit(json_t *object, const char *key, uint64_t number)
{
    if (number == GPUPOOL_UNLIMITED)
        json_object_set_new(object, key, json_null());
    else
        set_number(object, key, number);
}

json_t *output_item(const char *server)
{
    json_t *item = or_exit(json_object());
    set_text(item, "server", server);
    return item;
}

void output_json(struct cli *cli, json_t *item)
{
    if (cli->item_count++)
        (void)fputs(",\n  ", cli->stream);
    else
        (void)fprintf(cli->stream, "{\"%s\": [\n  ", cli->list_name);
    json_dumpf(item, cli->stream, JSON_STYLE);
    json_decref(item);
}

void output_warning(const char *subject, const char *text)
{
    (void)fputs("gpupool: ", stderr);
    if (subject) {
        text_print_safely(stderr, subject);
        (void)fputs(": ", stderr);
    }
    text_print_safely(stderr, text);
    (void)fputc('\n', stderr);
}

void output_error(struct cli *cli, const char *server, const gpupool_error *error)
{
    cli->has_failed = true;
    cli->has_silence |= error_is_transport(error) || error_is(error, STATUS_PROTOCOL_ERROR) ||
                        error_is(error, STATUS_TLS_FAILED);
    output_warning(NULL, gpupool_error_message(error));
    json_t *item = output_item(server ? server : "");
    set_text(item, "reason", gpupool_status_name(gpupool_error_status(error)));
    set_text(item, "message", gpupool_error_message(error));
    json_array_append_new(cli->errors, item);
}

void output_failure(struct cli *cli, gpupool_error *error)
{
    if (error)
        output_error(cli, NULL, error);
    gpupool_error_free(error);
}

static enum exit_status finish(struct cli *cli)
{
    if (cli->json) {
        if (cli->item_count == 0)
            (void)fprintf(cli->stream, "{\"%s\": [", cli->list_name);
        (void)fprintf(cli->stream, "%s], \"errors\": ", cli->item_count ? "\n" : "");
        json_dumpf(cli->errors, cli->stream, JSON_STYLE);
        (void)fputs("}\n", cli->stream);
    }
    table_flush(&cli->table, cli->item_count == 0);
    if (!cli->json && cli->item_count == 0 && !cli->has_failed)
        (void)fprintf(stderr, "no %s\n", cli->list_name);
    json_decref(cli->errors);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        output_warning(NULL, "cannot write the result");
        return EXIT_FAILED;
    }
    if (cli->has_silence && !cli->has_answer)
        return EXIT_UNREACHED;
    return cli->has_failed ? EXIT_FAILED : EXIT_OK;
}

int output_end(struct cli *cli)
{
    if (!cli->has_ended)
        cli->status = (int)finish(cli);
    cli->has_ended = true;
    return cli->status;
}

json_t *labels_json(const gpupool_label *labels, size_t count)
{
    json_t *object = or_exit(json_object());
    for (size_t i = 0; i < count; i++)
        set_text(object, labels[i].key, labels[i].value);
    return object;
}

char *labels_text(const gpupool_label *labels, size_t count)
{
    char *text = NULL;
    size_t size;
    FILE *stream = or_exit(open_memstream(&text, &size));
    for (size_t i = 0; i < count; i++)
        (void)fprintf(stream, "%s%s=%s", i ? "," : "", labels[i].key, labels[i].value);
    (void)fclose(stream);
    return or_exit(text);
}

void labels_cell(struct table *table, const gpupool_label *labels, size_t count)
{
    char *text = labels_text(labels, count);
    table_cell(table, "%s", text);
    free(text);
}

json_t *mappings_json(const gpupool_mapping_info *const *mappings, size_t count)
{
    json_t *list = or_exit(json_array());
    for (size_t i = 0; i < count; i++) {
        json_t *item = or_exit(json_object());
        set_number(item, "allocation_id", mappings[i]->allocation_id);
        set_number(item, "active_bytes", mappings[i]->active_bytes);
        set_number(item, "lease_id", mappings[i]->lease_id);
        json_object_set_new(item, "labels",
                            labels_json(mappings[i]->labels, mappings[i]->label_count));
        json_array_append_new(list, item);
    }
    return list;
}
