/* The daemon's settings. */
#pragma once

#include <linux/limits.h>
#include <stdio.h>
#include <sys/types.h>

#include "common/address.h"
#include "common/counters.h"
#include "common/gpu_models.h"
#include "common/manual/manual.h"
#include "common/service/log.h"
#include "common/service/socket_files.h"
#include "server/base/ini_file.h"

enum { MAX_LISTEN_ADDRESSES = 16 };

enum backend_choice { BACKEND_AUTO, BACKEND_CUDA, BACKEND_HOST };

struct options {
    struct address listen[MAX_LISTEN_ADDRESSES];
    size_t listen_count;
    gid_t socket_group;
    enum backend_choice backend;
    char simulate[GPU_LIST_BYTES]; /* Empty for real GPUs. */
    uint64_t host_memory_bytes;
    uint64_t heap_bytes[HEAP_COUNT];
    uint64_t headroom_bytes, cache_bytes;
    struct address metrics; /* Its text is empty when there are none. */
    struct address vault;   /* Likewise. */
    uint64_t idle_trim, drain_timeout;
    char node_name[256];
    enum log_format log_format;
    /* Each is empty when it is not given. */
    char config[PATH_MAX], tls_cert[PATH_MAX], tls_key[PATH_MAX], tls_client_ca[PATH_MAX];
    bool insecure, requires_keeping, discards_state;
    bool wants_check, wants_help, wants_version;
    enum manual_format generated;
    uint32_t from_flags, from_file; /* A bit for each setting that was given there. */
};

/* The defaults, and the flags over them. */
gpupool_error *options_parse(int argc, char **argv, struct options *out);

/* A key of [server], unless a flag has set it. `folder` is the file's, with its last slash. */
gpupool_error *options_set_key(struct options *options, const struct ini_entry *entry,
                               const char *folder);

/* After the flags and the keys: checks what depends on several of them. */
gpupool_error *options_finish(struct options *options);

/* Lists the keys that differ and that a reload cannot change. */
void options_name_restarts(const struct options *running, const struct options *wanted, char *out,
                           size_t size);

const struct manual *options_manual(void);
