/* The map socket without a listener: each request has a socketpair of its own. */
#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/map_socket/packets.h"
#include "tests/fuzz/rig.h"

enum { MAX_OPEN_MAPPINGS = 8 };

struct visit {
    struct redemption redemption;
    gpupool_error *error;
    sem_t is_done;
};

static struct visit *mappings[MAX_OPEN_MAPPINGS];
static size_t mapping_count;

static void end_visit(struct visit *visit)
{
    redemption_end(&visit->redemption);
    redemption_keep_charged(&visit->redemption, 0);
    sem_destroy(&visit->is_done);
    free(visit);
}

void rig_unmap(size_t index)
{
    if (mapping_count == 0)
        return;
    index %= mapping_count;
    end_visit(mappings[index]);
    mappings[index] = mappings[--mapping_count];
}

void rig_close_maps(void)
{
    while (mapping_count)
        rig_unmap(0);
}

int rig_memfd(uint64_t size, int seals)
{
    int descriptor = memfd_create("fuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    REQUIRE(descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0);
    REQUIRE(fcntl(descriptor, F_ADD_SEALS, seals) == 0);
    return descriptor;
}

/* packet_send cannot send more than one descriptor. */
static void send_parcel(int socket, const struct parcel *parcel)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof parcel->descriptors)];
    } control = {.bytes = {0}};
    size_t size = parcel->descriptor_count * sizeof(int);
    control.header = (struct cmsghdr){CMSG_LEN(size), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), parcel->descriptors, size);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)parcel->bytes, parcel->size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = size ? CMSG_SPACE(size) : 0};
    REQUIRE(sendmsg(socket, &message, 0) == (ssize_t)parcel->size);
    for (size_t i = 0; i < parcel->descriptor_count; i++)
        close(parcel->descriptors[i]);
}

static void on_redeemed(struct redemption *redemption, gpupool_error *error)
{
    struct visit *visit = CONTAINER_OF(redemption, struct visit, redemption);
    visit->error = error;
    sem_post(&visit->is_done);
}

static gpupool_error *take_request(struct visit *visit, int socket, const struct parcel *sent)
{
    uint8_t packet[MAX_PACKET_BYTES];
    int *descriptor = &visit->redemption.descriptor;
    ssize_t size = packet_receive(socket, packet, descriptor);
    if (sent->size > MAX_PACKET_BYTES || sent->descriptor_count > 1) {
        REQUIRE(size == -1 && errno == EMSGSIZE && *descriptor == -1);
        return error_new(STATUS_INVALID_ARGUMENT, "cannot take the request");
    }
    REQUIRE(size == (ssize_t)sent->size && memcmp(packet, sent->bytes, sent->size) == 0);
    REQUIRE((*descriptor >= 0) == (sent->descriptor_count && size));
    TRY(map_request_read(&visit->redemption, &rig.node, packet, sent->size));
    redemption_start(&visit->redemption, &rig.node);
    while (sem_wait(&visit->is_done) != 0) {
    }
    return visit->error;
}

static PbMapResponse *take_answer(int socket, int *out_descriptor)
{
    uint8_t packet[MAX_PACKET_BYTES];
    ssize_t size = packet_receive(socket, packet, out_descriptor);
    REQUIRE(size > 0);
    PbMapResponse *answer = NULL;
    error_free(wire_unpack_flat(packet, (size_t)size, PB_TYPE(map_response), &answer));
    REQUIRE(answer && answer->version == MAP_PROTOCOL_VERSION && is_utf8(answer->message));
    REQUIRE_OF(answer->message, !*answer->reason == !*answer->message);
    REQUIRE_OF(answer->message, !*answer->reason == (answer->allocation_id != 0));
    REQUIRE_OF(answer->message, strcmp(answer->reason, status_name(STATUS_INTERNAL)) != 0);
    REQUIRE((*out_descriptor >= 0) == (answer->kind == DESCRIPTOR_KIND(MEMFD)));
    close(socket);
    return answer;
}

PbMapResponse *rig_redeem(const struct parcel *parcel, int *out_descriptor)
{
    enum { CLIENT, SERVER };
    int ends[2];
    struct visit *visit = malloc(sizeof *visit);
    REQUIRE(visit && socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    *visit = (struct visit){.redemption = {.descriptor = -1, .done = on_redeemed}};
    sem_init(&visit->is_done, 0, 0);
    send_parcel(ends[CLIENT], parcel);
    if (parcel->hangs_up)
        close(ends[CLIENT]);

    gpupool_error *error = take_request(visit, ends[SERVER], parcel);
    bool is_mapped = !error && visit->redemption.mapping && !parcel->hangs_up;
    REQUIRE(map_answer_send(&visit->redemption, ends[SERVER], error) == !parcel->hangs_up);
    close(ends[SERVER]);
    if (is_mapped && mapping_count == MAX_OPEN_MAPPINGS)
        rig_unmap(0);
    if (is_mapped)
        mappings[mapping_count++] = visit;
    else
        end_visit(visit);
    *out_descriptor = -1;
    if (parcel->hangs_up)
        return NULL;
    return take_answer(ends[CLIENT], out_descriptor);
}
