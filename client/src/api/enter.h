/* What the public functions start with. The headers of this folder are those of client/include. */
#pragma once

#include "client/src/base/state.h"
#include "common/rpc/client.h"

/* Fails in a forked child, and if `handle` or another argument that is needed is missing. */
static inline gpupool_error *check_entry(const void *handle, bool has_arguments,
                                         const char *function)
{
    TRY(rpc_enter());
    if (!handle || !has_arguments)
        return error_new(STATUS_INVALID_ARGUMENT, "%s was given NULL for an argument that it needs",
                         function);
    return NULL;
}

#define ENTER(handle, has_arguments) TRY(check_entry(handle, has_arguments, __func__))
