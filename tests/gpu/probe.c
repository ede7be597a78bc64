/* Asks the driver what its documentation leaves open. Each question runs in a process of its own,
 * since some fault on purpose, and nothing is cleaned up.
 * Usage: probe QUESTION, or no arguments for the list. */
#include "tests/gpu/probe.h"

#include "tests/gpu/probe_clients.h"
#include "tests/gpu/probe_copies.h"

#include <fcntl.h>
#include <sys/mman.h>

/* ---- Behaviour: the fake should give the same answers ---- */

static void granularity(void)
{
    size_t recommended = 0;
    MUST(cuMemGetAllocationGranularity, &recommended, &kind, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    printf("minimum: %s\nrecommended: %s\n", format_size(granule).text,
           format_size(recommended).text);
}

static void misused_reservations(void)
{
    CUdeviceptr address;
    ASK("a size that is no multiple of a page", cuMemAddressReserve, &address, 100, 0, 0, 0);
    ASK("an alignment of 3", cuMemAddressReserve, &address, granule, 3, 0, 0);
    ASK("flags", cuMemAddressReserve, &address, granule, 0, 0, 1);
    ASK("1 EiB", cuMemAddressReserve, &address, TIB << 20, 0, 0, 0);
    MUST(cuMemAddressReserve, &address, 2 * granule, 0, 0, 0);
    ASK("freeing half", cuMemAddressFree, address, granule);
    bring_up(address, granule);
    ASK("freeing while mapped", cuMemAddressFree, address, 2 * granule);
}

static void misused_creates(void)
{
    CUmemGenericAllocationHandle handle;
    ASK("half a granule", cuMemCreate, &handle, granule / 2, &kind, 0);
    ASK("flags", cuMemCreate, &handle, granule, &kind, 1);
    ASK("more than there is", cuMemCreate, &handle, round_up(2 * free_at_start, granule), &kind, 0);
    kind.location.id = 99;
    ASK("an unknown device", cuMemCreate, &handle, granule, &kind, 0);
}

static void misused_mappings(void)
{
    CUmemGenericAllocationHandle handle = create(2 * granule);
    ASK("an offset", cuMemMap, base, granule, granule, handle, 0);
    ASK("part of a handle", cuMemMap, base + 4 * granule, granule, 0, handle, 0);
    ASK("more than the handle", cuMemMap, base + 8 * granule, 3 * granule, 0, handle, 0);
    ASK("an odd address", cuMemMap, base + 12 * granule + 4096, 2 * granule, 0, handle, 0);
    bring_up(base + 16 * granule, 2 * granule);
    ASK("twice", cuMemMap, base + 16 * granule, 2 * granule, 0, handle, 0);
    printf("access to unmapped addresses: %d\n", allow(base + 20 * granule, granule));
    ASK("unmapping half", cuMemUnmap, base + 16 * granule, granule);
    ASK("unmapping nothing", cuMemUnmap, base + 20 * granule, granule);
}

static void no_current_context(void)
{
    CUmemGenericAllocationHandle handle = create(granule), other;
    CUdeviceptr address;
    size_t size;
    MUST(cuCtxSetCurrent, NULL);
    ASK("reserve", cuMemAddressReserve, &address, granule, 0, 0, 0);
    ASK("create", cuMemCreate, &other, granule, &kind, 0);
    ASK("map", cuMemMap, base, granule, 0, handle, 0);
    printf("set access: %d\n", allow(base, granule));
    ASK("unmap", cuMemUnmap, base, granule);
    ASK("release", cuMemRelease, handle);
    ASK("free memory", cuMemGetInfo_v2, &size, &size);
}

static void report_aftermath(void)
{
    size_t size;
    ASK("the wait", cuStreamSynchronize, stream);
    ASK("a later call", cuMemGetInfo_v2, &size, &size);
}

static void copy_to_unmapped_memory(void)
{
    ASK("the copy", cuMemcpyHtoDAsync_v2, base, pinned(MIB, 0), MIB, stream);
    report_aftermath();
}

static void copy_without_access(void)
{
    MUST(cuMemMap, base, granule, 0, create(granule), 0);
    ASK("the copy", cuMemcpyHtoDAsync_v2, base, pinned(MIB, 0), MIB, stream);
    report_aftermath();
}

static void unmap_under_queued_work(void)
{
    const size_t size = 256 * MIB;
    bring_up(base, size);
    for (int i = 0; i < 200; i++)
        MUST(cuMemsetD8Async, base, 1, size, stream);
    ASK("the unmap", cuMemUnmap, base, size);
    report_aftermath();
}

static void a_fault_and_other_devices(void)
{
    CUcontext other = NULL;
    size_t size;
    if (!has_second_gpu())
        return;
    MUST(cuDevicePrimaryCtxRetain, &other, 1);
    unmap_under_queued_work();
    ASK("switching to the other GPU", cuCtxSetCurrent, other);
    ASK("a call on it", cuMemGetInfo_v2, &size, &size);
}

static void fresh_memory(void)
{
    uint8_t *found = pinned(granule, 0);
    CUmemGenericAllocationHandle handle = create(granule);
    MUST(cuMemMap, base, granule, 0, handle, 0);
    allow(base, granule);
    MUST(cuMemsetD8Async, base, 0xAB, granule, stream);
    MUST(cuStreamSynchronize, stream);
    MUST(cuMemUnmap, base, granule);
    MUST(cuMemRelease, handle);
    bring_up(base, granule);
    MUST(cuMemcpyDtoHAsync_v2, found, base, granule, stream);
    MUST(cuStreamSynchronize, stream);
    printf("reads as zero: %s\n",
           found[0] || memcmp(found, found + 1, granule - 1) != 0 ? "no" : "yes");
}

static void exported_fds(void)
{
    int fd = export_fd(create_exportable(granule)), other;
    CUmemGenericAllocationHandle handle = 0;
    printf("close-on-exec: %s\n", fcntl(fd, F_GETFD) & FD_CLOEXEC ? "yes" : "no");
    printf("exporting a handle made without the type: %d\n",
           sharing.cuMemExportToShareableHandle(&other, create(granule), POSIX_FD, 0));
    printf("importing a memfd: %d\n", try_import(memfd_create("probe", 0), &handle));
    printf("importing in the same process: %d\n", try_import(fd, &handle));
    printf("exporting an imported handle: %d\n",
           sharing.cuMemExportToShareableHandle(&other, handle, POSIX_FD, 0));
    ASK("mapping more than was imported", cuMemMap, base, 2 * granule, 0, handle, 0);
}

static void importer(void)
{
    CUmemGenericAllocationHandle handle;
    printf("the import: %d\n", try_import(pass_fd(STDIN_FILENO, -1), &handle));
}

static void import_with_the_device_hidden(void)
{
    if (!has_second_gpu())
        return;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    const char *comma = visible ? strchr(visible, ',') : NULL;
    setenv("CUDA_VISIBLE_DEVICES", comma ? comma + 1 : "1", 1);
    struct partner partner = start_partner("importer");
    pass_fd(partner.link, export_fd(create_exportable(granule)));
    await_partner(partner);
}

static void the_exporters_exit(void)
{
    struct partner partner = start_partner("exporter");
    int fd = pass_fd(partner.link, -1);
    close(partner.link);
    await_partner(partner);
    import_and_map(fd, granule, CU_MEM_ACCESS_FLAGS_PROT_READ);
    printf("an fd keeps the contents: %s\n", read_byte(base) == 42 ? "yes" : "no");

    MUST(cuMemUnmap, base, granule);
    partner = start_partner("exporter");
    import_and_map(pass_fd(partner.link, -1), granule, CU_MEM_ACCESS_FLAGS_PROT_READ);
    close(partner.link);
    await_partner(partner);
    printf("a mapping keeps the contents: %s\n", read_byte(base) == 42 ? "yes" : "no");
}

static void read_only_access(void)
{
    import_and_map(export_fd(create_exportable(granule)), granule,
                   CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    ASK("taking write access away", cuMemSetAccess, base, granule,
        &(CUmemAccessDesc){kind.location, CU_MEM_ACCESS_FLAGS_PROT_READ}, 1);
    ASK("a read", cuMemcpyDtoHAsync_v2, pinned(MIB, 0), base, MIB, stream);
    ASK("its wait", cuStreamSynchronize, stream);
    ASK("a fill", cuMemsetD8Async, base, 1, MIB, stream);
    report_aftermath();
}

static CUdeviceptr register_memfd(int fd, int protection, unsigned flags)
{
    CUdeviceptr address = 0;
    void *host = mmap(NULL, granule, protection, MAP_SHARED, fd, 0);
    CUresult result = sharing.cuMemHostRegister_v2(
        host, granule, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | flags);
    printf("registering %s pages%s: %d\n", protection & PROT_WRITE ? "writable" : "read-only",
           flags ? " as READ_ONLY" : "", result);
    if (result == CUDA_SUCCESS)
        MUST_SHARE(cuMemHostGetDevicePointer_v2, &address, host, 0);
    return address;
}

static void registrar(void)
{
    int fd = pass_fd(STDIN_FILENO, -1);
    register_memfd(fd, PROT_READ, 0);
    CUdeviceptr address = register_memfd(fd, PROT_READ, CU_MEMHOSTREGISTER_READ_ONLY);
    if (!address)
        address = register_memfd(fd, PROT_READ | PROT_WRITE, 0);
    printf("the other process's write is seen: %s\n",
           address && read_byte(address) == 42 ? "yes" : "no");
}

static void one_memfd_in_two_processes(void)
{
    int fd = memfd_create("probe", MFD_CLOEXEC);
    require(ftruncate(fd, (off_t)granule) == 0, "sizing a memfd");
    CUdeviceptr address = register_memfd(fd, PROT_READ | PROT_WRITE, 0);
    if (!address)
        return;
    write_byte(address, 42);
    struct partner partner = start_partner("registrar");
    pass_fd(partner.link, fd);
    await_partner(partner);
}

/* ---- Measures: these mean something only on hardware ---- */

static void memory_overheads(void)
{
    size_t total_bytes = 0;
    MUST(cuDeviceTotalMem_v2, &total_bytes, 0);
    printf("in use with one context: %s\n", format_size(total_bytes - free_at_start).text);
    for (uint64_t at = 0; at < GIB; at += 4 * granule)
        bring_up(base + at, 4 * granule);
    uint64_t mapped = free_now();
    printf("taken beyond 1 GiB of extents: %s\n",
           format_size(subtract_floor(free_at_start - GIB, mapped)).text);
    MUST(cuMemsetD8Async, base, 0, GIB, stream);
    MUST(cuStreamSynchronize, stream);
    printf("taken by the first fill: %s\n", format_size(subtract_floor(mapped, free_now())).text);
}

static void filling_the_device(void)
{
    CUmemGenericAllocationHandle handle = 0;
    uint64_t size = round_down(free_at_start, granule), count = 0;
    for (int tries = 0; tries < 512 && cuda.cuMemCreate(&handle, size, &kind, 0); tries++)
        size -= granule;
    printf("left free by the largest single handle: %s\n", format_size(free_now()).text);
    cuda.cuMemRelease(handle);

    CUresult result;
    while ((result = cuda.cuMemCreate(&handle, granule, &kind, 0)) == CUDA_SUCCESS)
        count++;
    printf("handles of one granule: %" PRIu64 ", then code %d\n", count, result);
    printf("left free by those: %s\n", format_size(free_now()).text);
}

static void time_one_extent(const char *prefix, uint64_t size)
{
    uint64_t since = monotonic_ns();
    CUmemGenericAllocationHandle handle = create(size);
    double created = lap_us(&since);
    MUST(cuMemMap, base, size, 0, handle, 0);
    double mapped = lap_us(&since);
    allow(base, size);
    double allowed = lap_us(&since);
    MUST(cuMemUnmap, base, size);
    double unmapped = lap_us(&since);
    MUST(cuMemRelease, handle);
    printf("%s%s: create %.0f, map %.0f, access %.0f, unmap %.0f, release %.0f us\n", prefix,
           format_size(size).text, created, mapped, allowed, unmapped, lap_us(&since));
}

static void extent_times(void)
{
    time_one_extent("the first, ", granule);
    for (uint64_t size = granule; size <= min_u64(8 * GIB, free_at_start / 2); size *= 4)
        time_one_extent("", size);

    void *host = pinned(64 * MIB, 0);
    bring_up(base + GIB, 64 * MIB);
    for (int i = 0; i < 32; i++)
        MUST(cuMemcpyHtoDAsync_v2, base + GIB, host, 64 * MIB, stream);
    time_one_extent("behind 2 GiB of copies, ", 4 * granule);
    MUST(cuStreamSynchronize, stream);
}

/* GB/s through one slot, with a wait after each piece as the backend has. */
static double copy_rate(void *slot, size_t size, bool is_upload)
{
    const uint64_t total = 256 * MIB;
    uint64_t since = monotonic_ns();
    for (uint64_t at = 0; at < total; at += size) {
        if (is_upload)
            MUST(cuMemcpyHtoDAsync_v2, base + at, slot, size, stream);
        else
            MUST(cuMemcpyDtoHAsync_v2, slot, base + at, size, stream);
        MUST(cuStreamSynchronize, stream);
    }
    return (double)total / lap_us(&since) / 1000;
}

static void print_copy_rates(const char *name, void *slot, size_t size)
{
    double up = copy_rate(memset(slot, 1, size), size, true);
    printf("%s, %s pieces: %.1f GB/s up, %.1f down\n", name, format_size(size).text, up,
           copy_rate(slot, size, false));
}

static void transfer_rates(void)
{
    static char pageable[MIB];
    bring_up(base, GIB);
    uint64_t since = monotonic_ns();
    for (int round = 0; round < 2; round++) {
        MUST(cuMemsetD8Async, base, 0, GIB, stream);
        MUST(cuStreamSynchronize, stream);
        printf("%s fill of 1 GiB: %.0f us\n", round ? "second" : "first", lap_us(&since));
    }
    void *slot = pinned(16 * MIB, 0);
    printf("pinning 16 MiB: %.0f us\n", lap_us(&since));
    for (size_t size = 256 * KIB; size <= 16 * MIB; size *= 4)
        print_copy_rates("pinned", slot, size);
    print_copy_rates("write-combined", pinned(MIB, CU_MEMHOSTALLOC_WRITECOMBINED), MIB);
    print_copy_rates("pageable", pageable, MIB);
}

static void memory_after_an_importer_is_killed(void)
{
    struct partner partner = start_partner("mapper");
    CUmemGenericAllocationHandle handle = create_exportable(GIB);
    close(pass_fd(partner.link, export_fd(handle)));
    await_ready(partner);
    MUST(cuMemRelease, handle);
    printf("held by it, with 1 GiB mapped: %s\n",
           format_size(subtract_floor(free_at_start, free_now())).text);
    uint64_t since = monotonic_ns();
    kill(partner.pid, SIGKILL);
    while (free_now() + 32 * MIB < free_at_start && monotonic_ns() - since < 5 * SECOND)
        usleep(100);
    double waited = lap_us(&since);
    printf("held %.0f us after the kill: %s\n", waited,
           format_size(subtract_floor(free_at_start, free_now())).text);
    waitpid(partner.pid, NULL, 0);
}

static const uint64_t shared_sizes[] = {2 * MIB, 64 * MIB, 2 * GIB};

static void timed_importer(void)
{
    for (size_t i = 0; i < COUNT_OF(shared_sizes); i++) {
        uint64_t size = round_up(shared_sizes[i], granule);
        int fd = pass_fd(STDIN_FILENO, -1);
        uint64_t since = monotonic_ns();
        import_and_map(fd, size, CU_MEM_ACCESS_FLAGS_PROT_READ);
        printf("%s: import, map and access %.0f us\n", format_size(size).text, lap_us(&since));
        MUST(cuMemUnmap, base, size);
    }
}

static void sharing_times(void)
{
    int fds[COUNT_OF(shared_sizes)];
    for (size_t i = 0; i < COUNT_OF(shared_sizes); i++) {
        uint64_t size = round_up(shared_sizes[i], granule);
        uint64_t since = monotonic_ns();
        CUmemGenericAllocationHandle handle = create_exportable(size);
        double created = lap_us(&since);
        fds[i] = export_fd(handle);
        printf("%s: create %.0f, export %.0f us\n", format_size(size).text, created,
               lap_us(&since));
    }
    struct partner partner = start_partner("timed_importer");
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        pass_fd(partner.link, fds[i]);
    await_partner(partner);
}

#define BEHAVIOUR(name) \
    { \
        "behaviour", #name, name \
    }
#define MEASURE(name) \
    { \
        "measure", #name, name \
    }
/* The other side of a question, which is not listed. */
#define PARTNER(name) \
    { \
        NULL, #name, name \
    }

int main(int argc, char **argv)
{
    static const struct {
        const char *kind, *name;
        void (*ask)(void);
    } questions[] = {
        BEHAVIOUR(granularity),
        BEHAVIOUR(misused_reservations),
        BEHAVIOUR(misused_creates),
        BEHAVIOUR(misused_mappings),
        BEHAVIOUR(no_current_context),
        BEHAVIOUR(copy_to_unmapped_memory),
        BEHAVIOUR(copy_without_access),
        BEHAVIOUR(unmap_under_queued_work),
        BEHAVIOUR(a_fault_and_other_devices),
        BEHAVIOUR(fresh_memory),
        BEHAVIOUR(exported_fds),
        BEHAVIOUR(import_with_the_device_hidden),
        BEHAVIOUR(the_exporters_exit),
        BEHAVIOUR(read_only_access),
        BEHAVIOUR(one_memfd_in_two_processes),
        BEHAVIOUR(optional_features),
        BEHAVIOUR(import_under_another_ordinal),
        BEHAVIOUR(a_descriptor_kept_without_cuda),
        BEHAVIOUR(a_wait_during_a_capture),
        MEASURE(memory_overheads),
        MEASURE(filling_the_device),
        MEASURE(extent_times),
        MEASURE(transfer_rates),
        MEASURE(gpupool_beside_a_pinned_copy),
        MEASURE(memory_after_an_importer_is_killed),
        MEASURE(sharing_times),
        MEASURE(access_for_a_peer),
        MEASURE(what_nvml_charges),
        MEASURE(many_exports_and_imports),
        MEASURE(fills_beside_a_busy_process),
        MEASURE(reading_write_combined_memory),
        PARTNER(reader),
        PARTNER(reordered_importer),
        PARTNER(busy_process),
        PARTNER(exporter),
        PARTNER(importer),
        PARTNER(registrar),
        PARTNER(mapper),
        PARTNER(timed_importer),
    };
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; i < COUNT_OF(questions); i++) {
        if (argc < 2 && questions[i].kind) {
            printf("%s %s\n", questions[i].kind, questions[i].name);
        } else if (argc >= 2 && strcmp(argv[1], questions[i].name) == 0) {
            if (questions[i].ask != a_descriptor_kept_without_cuda)
                set_up();
            questions[i].ask();
            _Exit(0);
        }
    }
    return argc < 2 ? 0 : 2;
}
