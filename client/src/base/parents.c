#include "client/src/base/parents.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"

static gpupool_error *parse(char *list, const struct server *server, struct parents *out)
{
    for (char *item = text_next_item(&list); item; item = text_next_item(&list)) {
        struct address address;
        uint64_t id = 0;
        char *at = strchr(item, '@');
        if (!at)
            return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not ID@ADDRESS", item);
        *at = '\0';
        if (!parse_u64(item, &id) || id == 0)
            return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not a lease's id", item);
        TRY(address_parse(at + 1, &address));
        if (server && strcmp(address.text, server->address.text) != 0)
            continue;
        if (out->count == MAX_POSSIBLE_PARENTS)
            return error_new(STATUS_INVALID_ARGUMENT, "it has more than %d leases on one server",
                             MAX_POSSIBLE_PARENTS);
        out->ids[out->count++] = id;
    }
    return NULL;
}

gpupool_error *parents_on(const struct server *server, struct parents *out)
{
    const char *text = text_from_environment("GPUPOOL_LEASES");
    out->count = 0;
    if (!text)
        return NULL;
    char *list = strdup(text);
    if (!list)
        return error_wrap(error_no_memory(), "GPUPOOL_LEASES");
    gpupool_error *error = parse(list, server, out);
    free(list);
    return error_wrap(error, "GPUPOOL_LEASES");
}
