/* Device memory, and its passage between processes.
 *
 * Exportable memory is a memfd with its contents and a token from the usage file. An exported fd is
 * a socket whose one message carries both, and which an import only peeks at. Like a real one, it
 * cannot be mapped or sized, and it keeps the memory alive wherever it is. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/fake_cuda/fake.h"

/* Not all of what the driver calls free can be had. */
#define UNUSABLE_BYTES (4 * MIB)
#define MAGIC UINT64_C(0x41445543454B4146)

struct parcel {
    uint64_t magic, size;
    uint8_t uuid[16];
    int32_t makers_ordinal, is_for_rdma;
};

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(struct share_fds))];
};

static void close_fds(struct share_fds fds)
{
    if (fds.storage >= 0)
        close(fds.storage);
    if (fds.token >= 0)
        close(fds.token);
}

static struct physical *physical_blank(enum origin origin, int gpu, uint64_t size)
{
    struct physical *physical = must_allocate(sizeof *physical);
    *physical = (struct physical){.origin = origin, .gpu = gpu, .size = size, .fds = {-1, -1}};
    return physical;
}

void physical_free(struct physical *physical)
{
    if (physical->origin == PRIVATE)
        usage_refund(physical->gpu, physical->size);
    if (physical->origin == EXPORTABLE)
        usage_disown(physical->share);
    if (physical->origin == IMPORTED)
        usage_note_import(physical->gpu, physical->size, false);
    if (physical->token_page)
        munmap(physical->token_page, HOST_PAGE_BYTES);
    close_fds(physical->fds);
    contents_free(physical->contents);
    free(physical);
}

static struct physical *if_complete(struct physical *physical)
{
    if (physical->contents)
        return physical;
    physical_free(physical);
    return NULL;
}

struct physical *physical_new(int gpu, uint64_t size)
{
    if (!usage_charge(gpu, size, UNUSABLE_BYTES))
        return NULL;
    struct physical *physical = physical_blank(PRIVATE, gpu, size);
    physical->contents = contents_new(size, -1);
    return if_complete(physical);
}

struct physical *physical_new_uncharged(int gpu, uint64_t size)
{
    struct physical *physical = physical_blank(UNCHARGED, gpu, size);
    physical->contents = contents_new(size, -1);
    return if_complete(physical);
}

struct physical *physical_new_exportable(int gpu, uint64_t size)
{
    int share, token = usage_share(gpu, size, UNUSABLE_BYTES, &share);
    if (token < 0)
        return NULL;
    int storage = memfd_create("fake_cuda", MFD_CLOEXEC);
    struct physical *physical = physical_blank(EXPORTABLE, gpu, size);
    physical->share = share;
    physical->fds = (struct share_fds){storage, token};
    if (storage >= 0 && ftruncate(storage, (off_t)contents_storage_bytes(size)) == 0)
        physical->contents = contents_new(size, storage);
    return if_complete(physical);
}

struct physical *physical_of_host(int gpu, void *memory, uint64_t size)
{
    struct physical *physical = physical_blank(UNCHARGED, gpu, size);
    physical->contents = contents_of_host(memory);
    return physical;
}

static struct msghdr message_of(struct iovec *data, union control *control)
{
    return (struct msghdr){.msg_iov = data,
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = sizeof *control};
}

CUresult physical_export(const struct physical *physical, int *out)
{
    struct parcel parcel = {.magic = MAGIC,
                            .size = physical->size,
                            .makers_ordinal = physical->makers_ordinal,
                            .is_for_rdma = physical->is_for_rdma};
    memcpy(parcel.uuid, machine_gpu(physical->gpu)->uuid, sizeof parcel.uuid);
    union control control = {.header = {.cmsg_len = CMSG_LEN(sizeof physical->fds),
                                        .cmsg_level = SOL_SOCKET,
                                        .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &physical->fds, sizeof physical->fds);
    struct iovec data = {&parcel, sizeof parcel};
    struct msghdr message = message_of(&data, &control);

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) != 0) /* Not close-on-exec. */
        return CUDA_ERROR_OPERATING_SYSTEM;
    bool is_sent = sendmsg(ends[1], &message, 0) == sizeof parcel;
    close(ends[1]);
    if (!is_sent) {
        close(ends[0]);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    *out = ends[0];
    return CUDA_SUCCESS;
}

/* The caller closes `fds` whatever the result. */
static CUresult peek(int fd, struct parcel *parcel, struct share_fds *fds)
{
    union control control = {0};
    struct iovec data = {parcel, sizeof *parcel};
    struct msghdr message = message_of(&data, &control);
    ssize_t size = recvmsg(fd, &message, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size >= 0 && control.header.cmsg_level == SOL_SOCKET &&
        control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(&control.header), control.header.cmsg_len - CMSG_LEN(0));
    if (size != sizeof *parcel || parcel->magic != MAGIC)
        return CUDA_ERROR_INVALID_VALUE;
    return fds->token < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

static CUresult attach(const struct parcel *parcel, struct share_fds fds, struct physical **out)
{
    int ordinal = ordinal_of(parcel->uuid);
    if (ordinal < 0)
        return CUDA_ERROR_INVALID_DEVICE;
    /* A mapping holds the token open, so that an import costs no fd. */
    void *token_page = mmap(NULL, HOST_PAGE_BYTES, PROT_NONE, MAP_SHARED, fds.token, 0);
    if (token_page == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    madvise(token_page, HOST_PAGE_BYTES, MADV_DONTFORK);
    struct physical *physical = physical_blank(IMPORTED, context_of(ordinal)->gpu, parcel->size);
    physical->makers_ordinal = parcel->makers_ordinal;
    physical->is_for_rdma = parcel->is_for_rdma;
    physical->token_page = token_page;
    usage_note_import(physical->gpu, physical->size, true);
    physical->contents = contents_new(parcel->size, fds.storage);
    *out = if_complete(physical);
    return *out ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult physical_import(int fd, struct physical **out)
{
    REQUIRE(fcntl(fd, F_GETFD) >= 0, "fd %d is not open", fd);
    struct parcel parcel;
    struct share_fds fds = {-1, -1};
    CUresult result = peek(fd, &parcel, &fds);
    if (result == CUDA_SUCCESS)
        result = attach(&parcel, fds, out);
    close_fds(fds);
    return result;
}
