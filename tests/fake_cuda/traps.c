/* Names that a real driver exports with another ABI than the header's macros suggest. Resolving
 * one works, as on hardware, and calling it ends the program. */
#include <stdlib.h>

#include "tests/fake_cuda/machine.h"

#define TRAPS(X) \
    X(cuDeviceTotalMem) \
    X(cuDevicePrimaryCtxRelease) \
    X(cuDevicePrimaryCtxSetFlags) \
    X(cuCtxSynchronize_v2) \
    X(cuCtxPushCurrent) \
    X(cuCtxPopCurrent) \
    X(cuMemGetInfo) \
    X(cuMemAlloc) \
    X(cuMemFree) \
    X(cuMemHostRegister) \
    X(cuMemHostGetDevicePointer) \
    X(cuMemcpyHtoD) \
    X(cuMemcpyDtoH) \
    X(cuMemcpyDtoD) \
    X(cuMemsetD8) \
    X(cuMemcpyHtoDAsync) \
    X(cuMemcpyDtoHAsync) \
    X(cuMemcpyDtoDAsync) \
    X(cuStreamDestroy)

#define TRAP(name) \
    EXPORT void name(void); \
    void name(void) \
    { \
        machine_report("violation: %s is the wrong version of that call", #name); \
        abort(); \
    }
TRAPS(TRAP)
