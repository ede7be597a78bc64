/* The devices that a command is about: all of them, or the one that --device selects. */
#pragma once

#include "client/cli/support/context.h"

/* A selected device. The pointers to it and to its server last only until the visitor returns. */
struct visit {
    struct cli *cli;
    const gpupool_server_info *server;
    const gpupool_device_info *device;
    void *context; /* As given to for_each_device. */
};

typedef gpupool_error *device_visitor(struct visit *visit);

/* Asks all the servers for their devices, and calls the visitor for each that is selected. It
 * reports the visitor's errors, the servers that do not answer, and a --device that none has. */
void for_each_device(struct cli *cli, device_visitor *visitor, void *context);

bool is_selected(const struct options *options, const gpupool_device_properties *properties);

/* For a command that needs one working device, and has found none. */
NEVER_NULL gpupool_error *no_available_device(void);
