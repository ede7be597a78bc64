/* The daemon's settings. */
#pragma once

#include <stdio.h>
#include <sys/types.h>

#include "common/address.h"
#include "common/counters.h"

enum { MAX_LISTEN_ADDRESSES = 16 };
#define NO_GROUP ((gid_t)-1)

enum backend_choice { BACKEND_AUTO, BACKEND_CUDA, BACKEND_HOST };

struct options {
    struct address listen[MAX_LISTEN_ADDRESSES];
    size_t listen_count;
    gid_t socket_group;
    enum backend_choice backend;
    uint64_t host_memory_bytes;
    uint64_t heap_bytes[HEAP_COUNT];
    uint64_t headroom_bytes;
    struct address metrics; /* Its text is empty when there are none. */
    uint64_t idle_trim;
    bool insecure;
    bool wants_help, wants_version;
};

gpupool_error *options_parse(int argc, char **argv, struct options *out);
void options_print_help(FILE *stream);
