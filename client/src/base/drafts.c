#include "client/src/base/drafts.h"

#include <stdlib.h>
#include <string.h>

struct draft {
    LIST_ENTRY(draft) in_lease;
    char name[];
};

static struct draft *find(const gpupool_lease *lease, const char *name)
{
    INVARIANT(client_is_locked(lease->server->client));
    struct draft *draft;
    LIST_FOREACH (draft, &lease->drafts, in_lease)
        if (strcmp(draft->name, name) == 0)
            return draft;
    return NULL;
}

bool drafts_have(const gpupool_lease *lease, const char *name)
{
    return find(lease, name) != NULL;
}

gpupool_error *drafts_add(gpupool_lease *lease, const char *name)
{
    if (find(lease, name))
        return NULL;
    size_t size = strlen(name) + 1;
    struct draft *draft = malloc(sizeof *draft + size);
    if (!draft)
        return error_no_memory();
    memcpy(draft->name, name, size);
    LIST_INSERT_HEAD(&lease->drafts, draft, in_lease);
    return NULL;
}

void drafts_remove(gpupool_lease *lease, const char *name)
{
    struct draft *draft = find(lease, name);
    if (draft)
        LIST_REMOVE(draft, in_lease);
    free(draft);
}

void drafts_clear(gpupool_lease *lease)
{
    INVARIANT(client_is_locked(lease->server->client));
    for (struct draft *draft = LIST_FIRST(&lease->drafts), *next; draft; draft = next) {
        next = LIST_NEXT(draft, in_lease);
        free(draft);
    }
    LIST_INIT(&lease->drafts);
}
