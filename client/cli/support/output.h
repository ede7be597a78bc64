/* A command's result, which is a list of items, and the exit status that follows from it.
 *
 * The items go to stdout as the rows of a table, or with --json as one object:
 * {"LIST_NAME": [ITEM, ...], "errors": [ERROR, ...]}. Errors and warnings also go to stderr. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "client/cli/support/exit_status.h"
#include "client/cli/support/table.h"

struct output {
    bool is_json;
    bool shows_servers; /* There may be several, so each row starts with its server. */

    const char *list_name; /* NULL outside output_begin and output_end. */
    FILE *stream;          /* For JSON. */
    struct table table;
    size_t item_count;
    json_t *errors;

    /* These decide the exit status. */
    bool has_failed;
    bool has_answer; /* From at least one server. */
    bool has_unreached_server;
};

/* `list_name` is the key of the list in the JSON object, and the noun in "no leases". */
void output_begin(struct output *output, const char *list_name);

/* Prints what is left, and gives the exit status. */
enum exit_status output_end(struct output *output);

/* ---- Items ---- */

/* Starts a table, unless the output is JSON. The headings end with NULL. */
void output_headings(struct output *output, const char *const *headings);

/* Starts an item as a row. The caller adds a cell to the table for each of its headings. */
struct table *output_begin_row(struct output *output, const char *server);

/* Counts an item that the command prints as text of its own. */
void output_count_item(struct output *output);

/* A new JSON item, which names its server. */
NEVER_NULL json_t *output_item(const char *server);

/* Prints a JSON item, and frees it. */
void output_json(struct output *output, json_t *item);

/* ---- Errors and warnings ---- */

/* Reports what went wrong with one server. The caller keeps the error. */
void output_error(struct output *output, const char *server, const gpupool_error *error);

/* Reports and frees an error that belongs to no one server. It does nothing with NULL. */
void output_failure(struct output *output, gpupool_error *error);

/* Prints "gpupool: SUBJECT: TEXT" on stderr. The subject may be NULL. */
void output_warning(const char *subject, const char *text);
