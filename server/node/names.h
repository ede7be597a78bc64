/* The operations on names. memory.proto states the rules. */
#pragma once

#include <sys/uio.h>

#include "server/node/info.h"
#include "server/node/pages.h"

/* What to do about a name that nobody has sealed. */
enum open_mode { OPEN_BY_DEFAULT, OPEN_OR_FAIL, OPEN_OR_WAIT, OPEN_OR_CREATE };

struct open_visitors {
    allocation_visitor *add_allocation;
    /* Called last. A writer has no metadata. */
    void (*add_outcome)(struct reply *reply, bool is_writer, struct iovec metadata);
};

struct open_request {
    uint64_t lease_id;
    const char *name;
    uint32_t mode;     /* An open_mode, if the request is valid. */
    uint64_t max_wait; /* 0 for no limit. UINT64_MAX is refused. */
    struct open_visitors visitors;
};

void node_open_name(const struct caller *caller, const struct open_request *request);

struct seal_request {
    uint64_t lease_id;
    const char *name;
    struct name_contents contents; /* A linger of UINT64_MAX is refused. */
    bool has_linger;               /* Otherwise the name gets the default, since 0 means none. */
};

/* The reply is empty. */
void node_seal_name(const struct caller *caller, const struct seal_request *request);

struct delete_request {
    const char *name, *device, *tenant;
    uint64_t writer_lease_id; /* Unless it is 0, the name goes only if that lease is writing it. */
    bool only_if_unused;
};

gpupool_error *node_delete_name(const struct caller *caller, const struct delete_request *request);

struct name_info {
    uint64_t id, writer_lease_id;
    const char *text, *device, *tenant;
    const struct labels *labels;
    uint64_t created_at, linger;
    uint64_t expires_in; /* While it is lingering. */
    uint64_t allocation_count, holder_count, size_bytes, active_bytes, metadata_bytes;
    bool is_sealed, is_kept, is_evictable, is_lingering;
};

typedef void name_visitor(struct reply *reply, const struct name_info *name);

/* Lists the names with that text, or all of them if it is empty. */
void node_list_names(const struct caller *caller, struct page_request page, const char *text,
                     name_visitor *add_name);
