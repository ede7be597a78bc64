/* The operations on the cache that move no values. value_streams.h has the others. */
#pragma once

#include "server/node/cache_keys.h"
#include "server/node/pages.h"

/* A find or a delete. */
void node_act_on_keys(const struct caller *caller, enum cache_verb verb,
                      const struct keys_request *request, flags_visitor *add_flags);

struct namespace_info {
    const char *name, *tenant, *device;
    uint64_t entry_count, size_bytes;
};

typedef void namespace_visitor(struct reply *reply, const struct namespace_info *name_space);

void node_list_namespaces(const struct caller *caller, struct page_request page,
                          namespace_visitor *add_namespace);

/* It gives only the count and the size of what there was. */
gpupool_error *node_clear_namespace(const struct caller *caller, const char *name_space,
                                    const char *tenant, struct namespace_info *out);
