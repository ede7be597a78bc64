/* Newer releases of gRPC log through abseil, to stderr, and give C no hook. */
#pragma once

#include "common/rpc/grpc_api.h"

#if IS_NEWER_GRPC
#include <absl/base/options.h>

#define QUOTED(word) #word
#define EXPANDED(macro) QUOTED(macro)
#define ABSEIL_RELEASE EXPANDED(ABSL_OPTION_INLINE_NAMESPACE_NAME)
_Static_assert(sizeof ABSEIL_RELEASE == 12 + 1, "the name below has this length in it");

/* absl::SetMinLogLevel. Setting GRPC_VERBOSITY would do the same, but a library must not change
 * the environment of a process that has threads. */
void abseil_set_least_level(int level) __asm__("_ZN4absl12" ABSEIL_RELEASE
                                               "14SetMinLogLevelENS0_18LogSeverityAtLeastE");

/* Leaves only the line that says why gRPC aborts. */
static inline void silence_abseil(void)
{
    enum { FATAL = 3 };
    abseil_set_least_level(FATAL);
}
#endif
