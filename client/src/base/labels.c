#include "client/src/base/labels.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/text.h"

struct own_labels {
    char host[MAX_LABEL_BYTES], pid[16], program[MAX_LABEL_BYTES];
    gpupool_label from_environment[MAX_LABELS];
    size_t count;
    char text[];
};

/* A file name can hold any bytes, and the server takes only UTF-8. */
static void make_ascii(char *text)
{
    for (; *text; text++)
        if (!isascii(*text))
            *text = '?';
}

static gpupool_error *parse_environment(struct own_labels *own)
{
    char *list = own->text;
    for (char *item = text_next_item(&list); item; item = text_next_item(&list)) {
        char *equals = strchr(item, '=');
        if (!equals || equals == item)
            return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not key=value", item);
        if (own->count == MAX_LABELS)
            return error_new(STATUS_INVALID_ARGUMENT, "there are more than %d labels", MAX_LABELS);
        *equals = '\0';
        own->from_environment[own->count++] =
            (gpupool_label){text_trim(item), text_trim(equals + 1)};
    }
    return NULL;
}

gpupool_error *own_labels_new(struct own_labels **out)
{
    const char *text = text_from_environment("GPUPOOL_LABELS");
    if (!text)
        text = "";
    size_t size = strlen(text) + 1;
    struct own_labels *own = calloc(1, sizeof *own + size);
    if (!own)
        return error_no_memory();
    *out = own;
    (void)gethostname(own->host, sizeof own->host - 1);
    (void)snprintf(own->pid, sizeof own->pid, "%d", getpid());
    text_copy(own->program, sizeof own->program, program_invocation_short_name);
    make_ascii(own->host);
    make_ascii(own->program);
    text_copy(own->text, size, text);
    return error_wrap(parse_environment(own), "GPUPOOL_LABELS");
}

/* A key that is there already wins. False if the list is full. */
static bool add_label(struct label_list *labels, gpupool_label label)
{
    for (size_t i = 0; i < labels->count; i++)
        if (strcmp(labels->entries[i].key, label.key) == 0)
            return true;
    if (labels->count == MAX_LABELS)
        return false;
    Gpupool__V1__AcquireLeaseRequest__LabelsEntry *entry = &labels->entries[labels->count];
    gpupool__v1__acquire_lease_request__labels_entry__init(entry);
    entry->key = (char *)label.key;
    entry->value = (char *)label.value;
    labels->list[labels->count++] = entry;
    return true;
}

gpupool_error *labels_merge(const struct own_labels *own, const gpupool_label *given,
                            size_t given_count, struct label_list *out)
{
    bool all_fit = true;
    out->count = 0;
    for (size_t i = given_count; i-- > 0;) {
        if (!given || !given[i].key || !given[i].value)
            return error_new(STATUS_INVALID_ARGUMENT, "label %zu lacks its key or its value", i);
        if (!add_label(out, given[i]))
            all_fit = false;
    }
    for (size_t i = own->count; i-- > 0;)
        if (!add_label(out, own->from_environment[i]))
            all_fit = false;
    if (!all_fit)
        return error_new(STATUS_INVALID_ARGUMENT, "a lease takes at most %d labels", MAX_LABELS);

    /* The library's own are left out if the list is full. */
    add_label(out, (gpupool_label){"host", own->host});
    add_label(out, (gpupool_label){"pid", own->pid});
    add_label(out, (gpupool_label){"program", own->program});
    return NULL;
}
