#include "server/core/unheld_names.h"

#include <stdio.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/internal.h"

/* Three names must leave room in one error message. */
enum { DESCRIBED_NAME_BYTES = 120 };

void unheld_names_review(struct ledger *ledger, struct name *name, bool is_unheld)
{
    if (is_unheld == name->is_unheld)
        return;
    name->is_unheld = is_unheld;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++) {
        struct name_heap_usage *usage = &name->heap_usages[heap];
        if (usage->bytes == 0)
            continue;
        if (is_unheld) {
            RB_INSERT(name_heap_usages, &name->account->unheld[heap], usage);
            name->account->unheld_bytes[heap] += usage->bytes;
            ledger->heaps[heap].unheld_bytes += usage->bytes;
        } else {
            RB_REMOVE(name_heap_usages, &name->account->unheld[heap], usage);
            SUBTRACT(name->account->unheld_bytes[heap], usage->bytes);
            SUBTRACT(ledger->heaps[heap].unheld_bytes, usage->bytes);
        }
    }
}

/* The biggest of those after `previous`, or of all. */
static struct name_heap_usage *next_biggest(struct ledger *ledger, struct scope scope,
                                            enum heap_kind heap, struct name_heap_usage *previous)
{
    struct name_heap_usage *best = NULL;
    FOR_EACH_ACCOUNT (account, ledger, scope) {
        struct name_heap_usage *usage;
        if (previous)
            usage = RB_NFIND(name_heap_usages, &account->unheld[heap], previous);
        else
            usage = RB_MIN(name_heap_usages, &account->unheld[heap]);
        if (usage && usage == previous)
            usage = RB_NEXT(name_heap_usages, NULL, usage);
        if (usage && (!best || compare_name_heap_usages(usage, best) < 0))
            best = usage;
    }
    return best;
}

size_t unheld_names_biggest(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                            struct unheld_name *out, size_t most)
{
    size_t count = 0;
    struct name_heap_usage *usage = NULL;
    while (count < most) {
        usage = next_biggest(ledger, scope, heap, usage);
        if (!usage)
            break;
        out[count++] =
            (struct unheld_name){(char *)usage->name->text, usage->bytes,
                                 usage->name->account->tenant, usage->name->is_evictable};
    }
    return count;
}

gpupool_error *unheld_names_explain(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                                    uint64_t total_bytes, const gpupool_error *error)
{
    struct unheld_name names[EVENT_HOLDERS];
    char list[EVENT_HOLDERS * (DESCRIBED_NAME_BYTES + MAX_TENANT_NAME_BYTES + 32)] = "";
    if (total_bytes == 0)
        return error_copy(error);
    size_t count = unheld_names_biggest(ledger, scope, heap, names, EVENT_HOLDERS);
    for (size_t i = 0, used = 0; i < count && used < sizeof list; i++) {
        char text[DESCRIBED_NAME_BYTES];
        bool has_tenant = !scope.tenant && !names[i].tenant->is_alone;
        text_copy(text, sizeof text, text_escaped(names[i].text).text);
        used += (size_t)snprintf(list + used, sizeof list - used, "%s\"%s\"%s%s (%s)",
                                 i ? ", " : ", such as ", text, has_tenant ? " of " : "",
                                 has_tenant ? names[i].tenant->name : "",
                                 format_size(names[i].bytes).text);
    }
    return error_new(error->status, "%s; names that no lease holds take %s%s", error->message,
                     format_size(total_bytes).text, list);
}
