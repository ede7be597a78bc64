/* Turns a failure of OpenSSL into an error. */
#pragma once

#include "common/error.h"

/* "cannot ACTION: REASON", with the oldest reason in this thread's queue. */
NEVER_NULL gpupool_error *openssl_error(const char *action);
