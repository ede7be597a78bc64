/* The probe's questions about what mapping clients rest on, and a restart that loses nothing. */
#pragma once

#include <nvml.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "common/uuid.h"
#include "tests/gpu/probe.h"

enum { MANY_HANDLES = 10000, MPS_ENABLED = 133 };

/* ---- NVML, of which any part may be missing ---- */

#define NVML_SYMBOLS(X) \
    X(nvmlInit_v2) \
    X(nvmlDeviceGetHandleByUUID) \
    X(nvmlDeviceGetMemoryInfo_v2) \
    X(nvmlDeviceGetPersistenceMode) \
    X(nvmlDeviceGetComputeRunningProcesses_v3)

static struct {
    NVML_SYMBOLS(SYMBOL_SLOT)
} nvml;

#define NVML_TELLS(function, ...) (nvml.function && nvml.function(__VA_ARGS__) == NVML_SUCCESS)

static bool find_in_nvml(int ordinal, nvmlDevice_t *out)
{
    void *library = library_open("libnvidia-ml.so.1");
#define FIND_IN_NVML(name) library_find(library, #name, &nvml.name);
    NVML_SYMBOLS(FIND_IN_NVML)
    CUuuid uuid;
    char as_gpu[64], as_slice[64];
    MUST(cuDeviceGetUuid_v2, &uuid, ordinal);
    format_uuid(as_gpu, sizeof as_gpu, "GPU-", (const uint8_t *)uuid.bytes);
    format_uuid(as_slice, sizeof as_slice, "MIG-", (const uint8_t *)uuid.bytes);
    bool is_found = library && nvml.nvmlInit_v2() == NVML_SUCCESS &&
                    (NVML_TELLS(nvmlDeviceGetHandleByUUID, as_gpu, out) ||
                     NVML_TELLS(nvmlDeviceGetHandleByUUID, as_slice, out));
    if (!is_found)
        puts("NVML does not know the GPU");
    return is_found;
}

static uint64_t used_on(nvmlDevice_t device)
{
    nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
    return NVML_TELLS(nvmlDeviceGetMemoryInfo_v2, device, &memory) ? memory.used : 0;
}

static struct formatted used_by(nvmlDevice_t device, pid_t pid)
{
    nvmlProcessInfo_t processes[64];
    unsigned count = COUNT_OF(processes);
    if (!NVML_TELLS(nvmlDeviceGetComputeRunningProcesses_v3, device, &count, processes))
        return (struct formatted){"unknown"};
    for (unsigned i = 0; i < count; i++)
        if (processes[i].pid == (unsigned)pid)
            return format_size(processes[i].usedGpuMemory);
    return (struct formatted){"not listed"};
}

/* ---- Partners ---- */

static void exporter(void)
{
    CUmemGenericAllocationHandle handle = create_exportable(granule);
    MUST(cuMemMap, base, granule, 0, handle, 0);
    allow(base, granule);
    write_byte(base, 42);
    pass_fd(STDIN_FILENO, export_fd(handle));
    (void)getchar();
}

static void reader(void)
{
    CUmemGenericAllocationHandle handle = 0;
    int fd = pass_fd(STDIN_FILENO, -1);
    CUresult result = try_import(fd, &handle);
    printf("the import: %d\n", result);
    if (result != CUDA_SUCCESS)
        return;
    import_and_map(fd, granule, CU_MEM_ACCESS_FLAGS_PROT_READ);
    printf("the contents are kept: %s\n", yes_or_no(read_byte(base) == 42));
}

static void say_ready(void)
{
    require(write(STDIN_FILENO, "", 1) == 1, "answering");
}

static void await_ready(struct partner partner)
{
    require(read(partner.link, &(char){0}, 1) == 1, "the other process");
}

static void mapper(void)
{
    import_and_map(pass_fd(STDIN_FILENO, -1), GIB, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    say_ready();
    (void)getchar();
}

static void reordered_importer(void)
{
    CUmemGenericAllocationHandle handle = 0;
    CUmemAllocationProp found = {0};
    int ordinal = -1;
    MUST(cuDevicePrimaryCtxRetain, &context, kind.location.id = 1);
    MUST(cuCtxSetCurrent, context);
    must(cuda_error(try_import(pass_fd(STDIN_FILENO, -1), &handle), "the import"));
    MUST_SHARE(cuMemGetAllocationPropertiesFromHandle, &found, handle);
    MUST(cuMemMap, base, granule, 0, handle, 0);
    printf("access for its own ordinal: %d\n", allow(base, granule));
    MUST(cuPointerGetAttribute, &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, base);
    printf("the exporter's GPU 0 is the importer's 1; the handle says %d, and the mapping %d\n",
           found.location.id, ordinal);
}

static void busy_process(void)
{
    bring_up(base, GIB);
    for (bool is_first = true; recv(STDIN_FILENO, &(char){0}, 1, MSG_DONTWAIT) != 0;) {
        for (int i = 0; i < 64; i++)
            MUST(cuMemsetD8Async, base, 1, GIB, stream);
        if (is_first)
            say_ready();
        is_first = false;
        MUST(cuStreamSynchronize, stream);
    }
}

/* ---- Behaviour ---- */

static int attribute(int number)
{
    int value = -1;
    cuda.cuDeviceGetAttribute(&value, (CUdevice_attribute)number, 0);
    return value;
}

static void optional_features(void)
{
    int has_rdma = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    printf("read-only pins (attribute 113): %d\n",
           attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED));
    printf("MPS (attribute 133): %d\n", attribute(MPS_ENABLED));
    printf("GPUDirect RDMA (attribute 110): %d\n", has_rdma);
    int is_capable = 0;
    kind.allocFlags.gpuDirectRDMACapable = has_rdma == 1;
    import_and_map(export_fd(create_exportable(granule)), granule, CU_MEM_ACCESS_FLAGS_PROT_READ);
    MUST(cuPointerGetAttribute, &is_capable, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, base);
    printf("an import is fit for RDMA: %s\n", yes_or_no(is_capable));
}

static void import_under_another_ordinal(void)
{
    if (!has_second_gpu())
        return;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char first[64] = "0", second[64] = "1", swapped[128];
    if (visible)
        require(sscanf(visible, "%63[^,],%63[^,]", first, second) == 2, "CUDA_VISIBLE_DEVICES");
    (void)snprintf(swapped, sizeof swapped, "%s,%s", second, first);
    setenv("CUDA_VISIBLE_DEVICES", swapped, 1);
    struct partner partner = start_partner("reordered_importer");
    pass_fd(partner.link, export_fd(create_exportable(granule)));
    await_partner(partner);
}

/* This process has no driver in it, so for a while nothing but the descriptor keeps the GPU up. */
static void a_descriptor_kept_without_cuda(void)
{
    struct partner partner = start_partner("exporter");
    int fd = pass_fd(partner.link, -1);
    close(partner.link);
    await_partner(partner);
    usleep(250 * 1000);
    partner = start_partner("reader");
    pass_fd(partner.link, dup(fd));
    await_partner(partner);
}

static void a_wait_during_a_capture(void)
{
    CUgraph graph = NULL;
    MUST_SHARE(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    printf("the wait: %d\n", cuda.cuCtxSynchronize());
    printf("the capture's end: %d\n", sharing.cuStreamEndCapture(stream, &graph));
    printf("a later wait: %d\n", cuda.cuCtxSynchronize());
}

/* ---- Measures ---- */

static void access_for_a_peer(void)
{
    nvmlDevice_t peer;
    int is_peer = 0;
    if (!has_second_gpu() || !find_in_nvml(1, &peer))
        return;
    MUST(cuDeviceCanAccessPeer, &is_peer, 1, 0);
    printf("the first two GPUs are peers: %s\n", yes_or_no(is_peer));
    if (!is_peer)
        return;
    import_and_map(export_fd(create_exportable(GIB)), GIB, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    uint64_t before = used_on(peer), since = monotonic_ns();
    kind.location.id = 1;
    CUresult result = allow(base, GIB);
    double took = lap_us(&since);
    printf("granting 1 GiB to a peer without a context: %d, in %.0f us, and takes %s there\n",
           result, took, format_size(subtract_floor(used_on(peer), before)).text);
}

static void what_nvml_charges(void)
{
    nvmlDevice_t gpu;
    nvmlEnableState_t persists;
    if (!find_in_nvml(0, &gpu))
        return;
    if (NVML_TELLS(nvmlDeviceGetPersistenceMode, gpu, &persists))
        printf("persistence mode: %s\n", yes_or_no(persists));
    printf("a context alone: %s\n", used_by(gpu, getpid()).text);
    struct partner partner = start_partner("mapper");
    CUmemGenericAllocationHandle handle = create_exportable(GIB);
    close(pass_fd(partner.link, export_fd(handle)));
    await_ready(partner);
    printf("with 1 GiB shared: the exporter %s, the importer %s\n", used_by(gpu, getpid()).text,
           used_by(gpu, partner.pid).text);
    MUST(cuMemRelease, handle);
    printf("once the exporter has let go: the exporter %s, the importer %s\n",
           used_by(gpu, getpid()).text, used_by(gpu, partner.pid).text);
    close(partner.link);
    await_partner(partner);
}

static void many_exports_and_imports(void)
{
    static int fds[MANY_HANDLES];
    struct rlimit files;
    require(getrlimit(RLIMIT_NOFILE, &files) == 0, "getrlimit");
    require(setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}) == 0,
            "setrlimit");
    uint64_t most = min_u64(MANY_HANDLES, min_u64(free_at_start / 2 / granule, files.rlim_max / 4));
    uint64_t count = 0, since = monotonic_ns();
    for (; count < most && monotonic_ns() - since < 8 * SECOND; count++)
        fds[count] = export_fd(create_exportable(granule));
    printf("%" PRIu64 " handles created and exported: %.0f ms\n", count, lap_us(&since) / 1000);
    for (uint64_t i = 0; i < count; i++, base += granule)
        import_and_map(fds[i], granule, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    printf("imported and mapped: %.0f ms\n", lap_us(&since) / 1000);
}

static void time_fills(const char *when)
{
    uint64_t since = monotonic_ns();
    for (uint64_t at = 0; at < 256 * MIB; at += 8 * MIB) {
        MUST(cuMemsetD8Async, base + at, 0, 8 * MIB, stream);
        MUST(cuStreamSynchronize, stream);
    }
    double in_pieces = lap_us(&since);
    MUST(cuMemsetD8Async, base, 0, 256 * MIB, stream);
    MUST(cuStreamSynchronize, stream);
    printf("256 MiB %s: %.0f us with a wait for each 8 MiB, %.0f us with one\n", when, in_pieces,
           lap_us(&since));
}

static void fills_beside_a_busy_process(void)
{
    bring_up(base, 256 * MIB);
    write_byte(base, 0);
    time_fills("alone");
    struct partner partner = start_partner("busy_process");
    await_ready(partner);
    time_fills("beside another process's fills");
    close(partner.link);
    await_partner(partner);
}

static void reading_write_combined_memory(void)
{
    CUdeviceptr address = 0;
    void *source = NULL, *target = NULL;
    MUST(cuMemHostAlloc, &source, MIB, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED);
    MUST(cuMemHostAlloc, &target, MIB, 0);
    MUST_SHARE(cuMemHostGetDevicePointer_v2, &address, memset(source, 1, MIB), 0);
    uint64_t since = monotonic_ns();
    MUST(cuMemcpyDtoHAsync_v2, target, address, MIB, stream);
    MUST(cuStreamSynchronize, stream);
    double by_gpu = lap_us(&since);
    memcpy(target, source, MIB);
    printf("1 MiB: %.0f us through the GPU, %.0f us by the CPU\n", by_gpu, lap_us(&since));
}
