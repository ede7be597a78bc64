/* The library's version, and reading and freeing errors. */
#include <gpupool/clika_rt.h>

#include "common/error.h"

#define SAME_VALUE(name, code) \
    _Static_assert((int)GPUPOOL_##name == STATUS_##name && (int)CLIKA_RT_##name == STATUS_##name, \
                   #name);
STATUS_LIST(SAME_VALUE)

const char *gpupool_version(void)
{
    return GPUPOOL_VERSION;
}

gpupool_status gpupool_error_status(const gpupool_error *error)
{
    return error ? (gpupool_status)error->status : GPUPOOL_OK;
}

const char *gpupool_error_message(const gpupool_error *error)
{
    return error ? error->message : "";
}

void gpupool_error_free(gpupool_error *error)
{
    error_free(error);
}

const char *gpupool_status_name(gpupool_status status)
{
    return status_name((enum status)status);
}
