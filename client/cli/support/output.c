#include "client/cli/support/output.h"

#include <gpupool/gpupool.h>

#include "client/cli/support/json.h"
#include "common/base.h"
#include "common/text.h"

enum { JSON_STYLE = JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12) };

static bool has_begun(const struct output *output)
{
    return output->list_name != NULL;
}

void output_begin(struct output *output, const char *list_name)
{
    INVARIANT(!has_begun(output));
    output->list_name = list_name;
    output->errors = new_array();
    output->stream = stdout;
}

void output_headings(struct output *output, const char *const *headings)
{
    if (output->is_json)
        return;
    if (output->shows_servers)
        table_heading(&output->table, "SERVER");
    for (; *headings; headings++)
        table_heading(&output->table, *headings);
}

void output_count_item(struct output *output)
{
    /* In JSON, the count tells whether the list has been opened. */
    INVARIANT(has_begun(output) && !output->is_json);
    output->item_count++;
}

struct table *output_begin_row(struct output *output, const char *server)
{
    struct table *table = &output->table;
    INVARIANT(table->column_count > 0 && table->cell_count % table->column_count == 0);
    output_count_item(output);
    if (output->shows_servers)
        table_cell(table, "%s", server);
    return table;
}

json_t *output_item(const char *server)
{
    json_t *item = new_object();
    set_text(item, "server", server);
    return item;
}

void output_json(struct output *output, json_t *item)
{
    INVARIANT(has_begun(output) && output->is_json);
    if (output->item_count == 0)
        (void)fprintf(output->stream, "{\"%s\": [\n  ", output->list_name);
    else
        (void)fputs(",\n  ", output->stream);
    output->item_count++;
    json_dumpf(item, output->stream, JSON_STYLE);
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

void output_error(struct output *output, const char *server, const gpupool_error *error)
{
    INVARIANT(has_begun(output) && error);
    output->has_failed = true;
    if (error_is_transport(error) || error_is(error, STATUS_PROTOCOL_ERROR))
        output->has_unreached_server = true;
    output_warning(NULL, gpupool_error_message(error));
    json_t *item = output_item(server);
    set_text(item, "reason", gpupool_status_name(gpupool_error_status(error)));
    set_text(item, "message", gpupool_error_message(error));
    json_array_append_new(output->errors, item);
}

void output_failure(struct output *output, gpupool_error *error)
{
    if (error)
        output_error(output, "", error);
    error_free(error);
}

static void end_json(const struct output *output)
{
    if (output->item_count == 0)
        (void)fprintf(output->stream, "{\"%s\": [", output->list_name);
    else
        (void)fputc('\n', output->stream);
    (void)fputs("], \"errors\": ", output->stream);
    json_dumpf(output->errors, output->stream, JSON_STYLE);
    (void)fputs("}\n", output->stream);
}

static void end_text(struct output *output)
{
    if (output->item_count > 0) {
        table_end(&output->table);
        return;
    }
    table_discard(&output->table);
    if (!output->has_failed)
        (void)fprintf(stderr, "no %s\n", output->list_name);
}

enum exit_status output_end(struct output *output)
{
    INVARIANT(has_begun(output));
    if (output->is_json)
        end_json(output);
    else
        end_text(output);
    json_decref(output->errors);
    output->errors = NULL;
    output->list_name = NULL;

    if (fflush(stdout) != 0 || ferror(stdout)) {
        output_warning(NULL, "cannot write the result");
        return EXIT_FAILED;
    }
    if (output->has_unreached_server && !output->has_answer)
        return EXIT_UNREACHED;
    return output->has_failed ? EXIT_FAILED : EXIT_OK;
}
