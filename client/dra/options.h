/* The driver's flags, and the paths that follow from them. All last as long as the process. */
#pragma once

#include <sys/types.h>

#include "common/address.h"
#include "common/manual/manual.h"
#include "common/service/log.h"

struct options {
    const char *node_name, *driver_name;
    struct address server;
    const char *server_folder;
    struct address service_socket, registration_socket;
    const char *claims_folder, *cdi_folder;
    gid_t socket_group;
    uint64_t client_timeout;
    const char *gpu_cdi_kind; /* Empty for none. */
    const char *api_server, *api_token_file, *api_ca;
    bool has_metrics;
    struct address metrics;
    enum log_format log_format;
    uint64_t interval; /* Every period of the upkeep is a multiple of it. */
    enum manual_format generated;
    bool wants_manual, wants_version;
};

extern const struct manual options_manual;

gpupool_error *options_read(int argc, char **argv, struct options *out);
