/* Start-up, devices and contexts. */
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/text.h"
#include "common/units.h"
#include "tests/fake_cuda/fake.h"

#define SLOW_CONTEXT_TIME (1500 * MILLISECOND)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_initialised, is_forked;
static CUresult sticky;
static const char *function_in_progress;
static struct CUctx_st contexts[MAX_GPUS];
static int visible_count;
/* The current context, and those that pushes have covered. */
static _Thread_local struct CUctx_st *current, *covered[64];
static _Thread_local size_t covered_count;

static void note_fork(void)
{
    is_forked = true;
}

void *must_allocate(size_t size)
{
    void *block = calloc(1, size);
    if (!block)
        abort();
    return block;
}

CUresult violation(CUresult code, const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    machine_report("violation in %s: %s", function_in_progress, text);
    return code;
}

CUresult become_sticky(CUresult code)
{
    return sticky = sticky ? sticky : code;
}

static CUresult admit(enum needs needs, CUresult injected)
{
    if (machine_has_mode("stub"))
        return CUDA_ERROR_STUB_LIBRARY;
    if (sticky)
        return sticky;
    if (injected)
        return injected >= 700 && injected <= 719 ? become_sticky(injected) : injected;
    if (needs != NEEDS_NOTHING && !is_initialised)
        return violation(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
    if (needs == NEEDS_CONTEXT && (!current || current->retain_count == 0))
        return violation(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    return CUDA_SUCCESS;
}

struct entry fake_enter(const char *function, enum needs needs)
{
    /* A child may have inherited the lock taken. */
    if (is_forked)
        return (struct entry){CUDA_ERROR_NOT_INITIALIZED};
    CUresult injected = (CUresult)faults_inject(function);
    pthread_mutex_lock(&lock);
    function_in_progress = function;
    return (struct entry){admit(needs, injected)};
}

void fake_leave(struct entry *entry)
{
    (void)entry;
    if (!is_forked)
        pthread_mutex_unlock(&lock);
    bus_sleep();
}

struct CUctx_st *current_context(void)
{
    return current;
}

struct CUctx_st *context_of(int ordinal)
{
    return ordinal >= 0 && ordinal < visible_count ? &contexts[ordinal] : NULL;
}

int ordinal_of(const uint8_t uuid[16])
{
    for (int ordinal = 0; ordinal < visible_count; ordinal++)
        if (memcmp(machine_gpu(contexts[ordinal].gpu)->uuid, uuid, 16) == 0)
            return ordinal;
    return -1;
}

static int find_visible(const char *name)
{
    uint64_t number;
    if (parse_u64(name, &number))
        return number < (uint64_t)machine_gpu_count() ? (int)number : -1;
    for (int gpu = 0; gpu < machine_gpu_count(); gpu++)
        if (strncmp(machine_gpu(gpu)->uuid_text, name, strlen(name)) == 0)
            return gpu;
    return -1;
}

/* As on hardware, the list ends at its first entry that names no GPU. */
static void choose_visible(void)
{
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    char text[1024], *list = text;
    text_copy(text, sizeof text, wanted ? wanted : "");
    for (; visible_count < machine_gpu_count(); visible_count++) {
        int gpu = visible_count;
        if (wanted) {
            char *item = text_next_item(&list);
            gpu = item ? find_visible(item) : -1;
        }
        if (gpu < 0)
            break;
        contexts[visible_count].gpu = gpu;
    }
}

CUresult cuInit(unsigned int flags)
{
    ENTER(NEEDS_NOTHING);
    REQUIRE(flags == 0, "flags must be 0");
    if (!is_initialised && !machine_has_mode("no-device"))
        choose_visible();
    if (visible_count == 0)
        return CUDA_ERROR_NO_DEVICE;
    if (!is_initialised)
        pthread_atfork(NULL, NULL, note_fork);
    is_initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    ENTER(NEEDS_NOTHING);
    *version = machine_has_mode("old-driver") ? 11080 : 13000;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(NEEDS_INIT);
    *count = visible_count;
    return CUDA_SUCCESS;
}

#define ENTER_DEVICE(ordinal) \
    ENTER(NEEDS_INIT); \
    struct CUctx_st *context = context_of(ordinal); \
    if (!context) \
        return violation(CUDA_ERROR_INVALID_DEVICE, "there is no device %d", ordinal); \
    __attribute__((unused)) const struct fake_gpu *gpu = machine_gpu(context->gpu)

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    ENTER_DEVICE(device);
    REQUIRE(length > 0, "the buffer is empty");
    text_copy(name, (size_t)length, gpu->name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    ENTER_DEVICE(device);
    memcpy(uuid->bytes, gpu->uuid, sizeof gpu->uuid);
    return CUDA_SUCCESS;
}

/* The older call, which the CUDA runtime still makes. For a MIG slice it names the whole GPU. */
#undef cuDeviceGetUuid
EXPORT CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device);
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    ENTER_DEVICE(device);
    for (size_t i = 0; i < sizeof gpu->uuid; i++)
        uuid->bytes[i] = (char)(gpu->model.is_mig ? ~gpu->uuid[i] : gpu->uuid[i]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *out, CUdevice device, CUdevice peer)
{
    ENTER_DEVICE(device);
    if (!context_of(peer))
        return violation(CUDA_ERROR_INVALID_DEVICE, "there is no device %d", peer);
    *out = machine_are_peers(context->gpu, context_of(peer)->gpu);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
    ENTER_DEVICE(device);
    *bytes = gpu->model.total_bytes;
    return CUDA_SUCCESS;
}

static CUcomputemode compute_mode(void)
{
    if (machine_has_mode("prohibited"))
        return CU_COMPUTEMODE_PROHIBITED;
    if (machine_has_mode("exclusive"))
        return CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
    return CU_COMPUTEMODE_DEFAULT;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    ENTER_DEVICE(device);
    const struct {
        CUdevice_attribute attribute;
        int value;
    } known[] = {
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->model.sm_count},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->model.major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu->model.minor},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, (int)compute_mode()},
        {CU_DEVICE_ATTRIBUTE_MPS_ENABLED, machine_has_mode("mps")},
        {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
        {CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, !machine_has_mode("no-managed")},
        {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, !machine_has_mode("no-vmm")},
        {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
         !machine_has_mode("no-export")},
        {CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1},
        {CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
         !machine_has_quirk("no-read-only-pins")},
        {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
         !machine_has_quirk("no-rdma")},
    };
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (known[i].attribute == attribute) {
            *value = known[i].value;
            return CUDA_SUCCESS;
        }
    }
    return violation(CUDA_ERROR_INVALID_VALUE, "the fake has no attribute %d", attribute);
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned int flags)
{
    ENTER_DEVICE(device);
    REQUIRE((flags & ~(unsigned)CU_CTX_SCHED_MASK) == 0, "unknown flags");
    return CUDA_SUCCESS;
}

static CUresult create_context(const struct CUctx_st *context)
{
    if (compute_mode() == CU_COMPUTEMODE_PROHIBITED)
        return CUDA_ERROR_UNKNOWN;
    if (compute_mode() == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && !machine_has_mode("mps") &&
        usage_has_other_process(context->gpu))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (machine_has_mode("slow-contexts"))
        usleep(SLOW_CONTEXT_TIME / 1000);
    CUresult injected = (CUresult)faults_inject("new-context");
    if (injected)
        return injected;
    if (usage_charge(context->gpu, machine_gpu(context->gpu)->model.context_bytes, 0))
        return CUDA_SUCCESS;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned int *flags, int *is_active)
{
    ENTER_DEVICE(device);
    *flags = 0;
    *is_active = context->retain_count > 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device)
{
    ENTER_DEVICE(device);
    CUresult result = context->retain_count ? CUDA_SUCCESS : create_context(context);
    if (result != CUDA_SUCCESS)
        return result;
    context->retain_count++;
    *out = context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    ENTER_DEVICE(device);
    if (context->retain_count == 0)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--context->retain_count == 0) {
        streams_reset_context(context);
        host_reset_context(context);
        usage_refund(context->gpu, gpu->model.context_bytes);
    }
    return CUDA_SUCCESS;
}

static void pop_context(void)
{
    current = covered_count ? covered[--covered_count] : NULL;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    ENTER(NEEDS_INIT);
    if (context && context->retain_count == 0)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (context)
        current = context;
    else
        pop_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *out)
{
    ENTER(NEEDS_INIT);
    *out = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    ENTER(NEEDS_INIT);
    if (!context || context->retain_count == 0)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    REQUIRE(covered_count < COUNT_OF(covered), "contexts are pushed and never popped");
    if (current)
        covered[covered_count++] = current;
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *out)
{
    ENTER(NEEDS_INIT);
    if (!current)
        return violation(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    if (out)
        *out = current;
    pop_context();
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
    ENTER(NEEDS_CONTEXT);
    *free_bytes = usage_free_bytes(current->gpu);
    *total_bytes = machine_gpu(current->gpu)->model.total_bytes;
    return CUDA_SUCCESS;
}

/* After a sticky error nothing can be given back, so nothing counts as leaked. */
__attribute__((destructor)) static void report_leaks(void)
{
    if (!is_initialised || is_forked || sticky || machine_has_mode("may-leak"))
        return;
    for (int i = 0; i < visible_count; i++)
        if (contexts[i].retain_count)
            machine_report("leak: the context of device %d", i);
    memory_report_leaks();
    host_report_leaks();
    streams_report_leaks();
}
