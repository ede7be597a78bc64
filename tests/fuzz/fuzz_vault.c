/* A vault, and daemons that come, say anything, hang up and exit. A model follows what the vault
 * must hold from its answers alone, and no descriptor may be left at the end. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/packet.h"
#include "common/service/log.h"
#include "server/vault/program/vault.h"
#include "tests/fuzz/fuzz.h"

enum { CLIENTS = 3, KEYS = 16, ROOM = 12, MAX_UNANSWERED = 4, MAX_DESCRIPTOR = 128 };
#define KEEP MINUTE

struct request {
    struct vault_message message;
    off_t mark; /* The size of the memfd that went with it, or 0. */
    bool is_malformed;
};

struct client {
    int socket, process; /* An eventfd stands for the pidfd. Each is -1 if there is none. */
    bool has_spoken, is_welcome;
    uint32_t claim;
    size_t listed_count, unanswered_count;
    struct request unanswered[MAX_UNANSWERED];
};

static struct model {
    struct request shelf[KEYS];
    struct client *daemon;
    int last_process; /* The last daemon's, until that exits or the vault is empty. */
    bool has_new_state;
    uint64_t now, frees_at;
} model;

static struct vault vault;
static struct client clients[CLIENTS];
static int backlog[CLIENTS];
static size_t backlog_count;

/* ---- The vault's surroundings ---- */

void log_line(enum log_level level, const char *format, ...)
{
    (void)level, (void)format;
}

void log_event(const char *event, const struct log_field *fields, size_t count)
{
    (void)fields, (void)count;
    fuzz_fail(__FILE__, __LINE__, "the vault's own user is no stranger", event);
}

int accept_from_backlog(int listener, struct sockaddr *address, socklen_t *size,
                        int flags) __asm__("__wrap_accept4");
int accept_from_backlog(int listener, struct sockaddr *address, socklen_t *size, int flags)
{
    (void)listener, (void)address, (void)size, (void)flags;
    if (backlog_count == 0)
        return -1;
    int socket = backlog[0];
    memmove(backlog, backlog + 1, --backlog_count * sizeof *backlog);
    return socket;
}

static void close_if_open(int *descriptor)
{
    if (*descriptor >= 0)
        REQUIRE(close(*descriptor) == 0);
    *descriptor = -1;
}

static size_t count_descriptors(void)
{
    size_t count = 0;
    for (int descriptor = 0; descriptor < MAX_DESCRIPTOR; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

/* ---- The model ---- */

static size_t shelved_count(void)
{
    size_t count = 0;
    for (size_t key = 0; key < KEYS; key++)
        count += model.shelf[key].mark != 0;
    return count;
}

/* Whether the vault must do it. */
static bool carry_out(struct request request)
{
    struct request *shelved = &model.shelf[request.message.key];
    switch (request.is_malformed ? 0 : request.message.type) {
    case VAULT_PUT:
        model.has_new_state = true;
        if (!request.mark || (!shelved->mark && shelved_count() == ROOM))
            return false;
        *shelved = request;
        return true;
    case VAULT_DROP:
        model.has_new_state = true;
        shelved->mark = 0;
        return true;
    case VAULT_CLEAR:
        memset(model.shelf, 0, sizeof model.shelf);
        return true;
    case VAULT_SUSPEND:
        model.has_new_state = false;
        model.frees_at = UINT64_MAX;
        return true;
    default:
        return false;
    }
}

/* What a daemon has sent counts, though it has gone. */
static void hang_up(struct client *client)
{
    if (client == model.daemon) {
        for (size_t i = 0; client->is_welcome && i < client->unanswered_count; i++)
            carry_out(client->unanswered[i]);
        if (model.has_new_state)
            model.frees_at = model.now + KEEP;
        model.has_new_state = false;
        model.daemon = NULL;
        model.last_process = client->process;
        client->process = -1;
    }
    close_if_open(&client->socket);
    close_if_open(&client->process);
}

static void become_daemon(struct client *client)
{
    if (client == model.daemon)
        return;
    REQUIRE(!model.daemon && model.last_process < 0);
    REQUIRE(client->claim == VAULT_CLAIM ||
            (client->claim == VAULT_CLAIM_EMPTY && !shelved_count()));
    model.daemon = client;
}

static void judge_answer(struct client *client, struct vault_message answer, int descriptor)
{
    REQUIRE((descriptor >= 0) == (answer.type == VAULT_ITEM));
    if (client->is_welcome) {
        REQUIRE(client->unanswered_count > 0);
        REQUIRE(answer.type == (carry_out(client->unanswered[0]) ? VAULT_DONE : VAULT_FAILED));
        memmove(client->unanswered, client->unanswered + 1,
                --client->unanswered_count * sizeof *client->unanswered);
    } else if (answer.type == VAULT_ITEM) {
        become_daemon(client);
        REQUIRE(answer.key < KEYS && answer.number == model.shelf[answer.key].message.number);
        REQUIRE(lseek(descriptor, 0, SEEK_END) == model.shelf[answer.key].mark);
        client->listed_count++;
    } else if (answer.type == VAULT_WELCOME) {
        become_daemon(client);
        REQUIRE(client->listed_count == shelved_count() && answer.number == ROOM);
        client->is_welcome = true;
    } else if (answer.type == VAULT_BUSY) {
        REQUIRE(client->claim && model.daemon);
    } else if (answer.type == VAULT_NOT_EMPTY) {
        REQUIRE(client->claim == VAULT_CLAIM_EMPTY && shelved_count());
    } else {
        REQUIRE(answer.type == VAULT_FAILED && !client->claim);
    }
}

/* Whether there were any. */
static bool take_answers(struct client *client)
{
    bool has_any = false;
    while (client->socket >= 0) {
        struct vault_message answer;
        int descriptor;
        if (vault_receive(client->socket, &answer, &descriptor)) {
            judge_answer(client, answer, descriptor);
            close_if_open(&descriptor);
        } else if (errno == EAGAIN) {
            break;
        } else {
            REQUIRE(errno == EPIPE && client != model.daemon);
            hang_up(client);
        }
        has_any = true;
    }
    return has_any;
}

/* No answer shows whether the vault has read a claim that waits, so either outcome may be right. */
static bool is_kept_for_heir(void)
{
    for (size_t i = 0; i < CLIENTS; i++)
        if (clients[i].socket >= 0 && clients[i].claim == VAULT_CLAIM)
            return vault.shelf.count > 0;
    return false;
}

static void settle(void)
{
    for (size_t quiet_steps = 0; quiet_steps <= backlog_count && quiet_steps <= CLIENTS;) {
        vault_step(&vault, model.now);
        bool has_answers = model.daemon && take_answers(model.daemon);
        if (!model.daemon && model.now >= model.frees_at && !is_kept_for_heir())
            memset(model.shelf, 0, sizeof model.shelf);
        if (shelved_count() == 0)
            close_if_open(&model.last_process);
        for (size_t i = 0; i < CLIENTS; i++)
            has_answers |= take_answers(&clients[i]);
        quiet_steps = has_answers ? 0 : quiet_steps + 1;
    }
    REQUIRE(vault.shelf.count == shelved_count());
    REQUIRE(vault_watch(&vault, (struct pollfd[VAULT_WATCHED]){{0}}) > model.now);
}

/* ---- What clients do ---- */

/* Its small buffer makes a list take several steps. */
static void connect_client(struct client *client)
{
    int ends[2];
    if (backlog_count == CLIENTS)
        return;
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends) == 0);
    REQUIRE(setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int)) == 0);
    *client = (struct client){.socket = ends[0], .process = -1};
    backlog[backlog_count++] = ends[1];
}

static int make_marked(off_t mark)
{
    int descriptor = memfd_create("marked", 0);
    REQUIRE(descriptor >= 0 && ftruncate(descriptor, mark) == 0);
    return descriptor;
}

static void send_request(struct client *client, struct input *input)
{
    static const uint32_t types[] = {VAULT_PUT,   VAULT_CLAIM,   VAULT_CLAIM_EMPTY, VAULT_DROP,
                                     VAULT_CLEAR, VAULT_SUSPEND, VAULT_ITEM,        UINT32_MAX};
    static const size_t wrong_sizes[] = {1, sizeof(struct vault_message) - 1,
                                         sizeof(struct vault_message) + 1, MAX_PACKET_BYTES + 1};
    struct request request = {.message.version = VAULT_VERSION};
    request.message.type = TAKE_ONE_OF(input, types);
    request.message.key = take_byte(input) % KEYS;
    request.message.number = take_byte(input);
    uint8_t manner = take_byte(input), packet[MAX_PACKET_BYTES + 1] = {0};
    size_t size = manner >= 240 ? wrong_sizes[manner / 2 % 4] : sizeof request.message;
    request.is_malformed = manner >= 224;
    if (request.is_malformed && manner < 240)
        request.message.version = VAULT_VERSION + 1;
    if (client->unanswered_count == MAX_UNANSWERED)
        return;

    int descriptor = -1;
    if (!client->has_spoken) {
        uint32_t type = request.is_malformed ? 0 : request.message.type;
        client->claim = type == VAULT_CLAIM || type == VAULT_CLAIM_EMPTY ? type : 0;
        client->process = manner % 2 ? -1 : eventfd(0, 0);
        descriptor = client->process < 0 ? -1 : dup(client->process);
    } else {
        request.mark = manner % 2 ? 0 : 1 + manner;
        descriptor = request.mark ? make_marked(request.mark) : -1;
        client->unanswered[client->unanswered_count++] = request;
    }
    client->has_spoken = true;
    memcpy(packet, &request.message, sizeof request.message);
    REQUIRE(packet_send(client->socket, packet, size, descriptor));
    close_if_open(&descriptor);
}

static void act(struct input *input)
{
    enum { SEND, SEND_AND_HANG_UP, HANG_UP, EXIT, WAIT, ACTIONS };
    uint8_t choice = take_byte(input);
    struct client *client = &clients[choice / ACTIONS % CLIENTS];
    int action = choice % ACTIONS;
    if (action == WAIT) {
        model.now += take_byte(input) * SECOND / 2;
    } else if (action == EXIT) {
        REQUIRE(model.last_process < 0 || eventfd_write(model.last_process, 1) == 0);
        close_if_open(&model.last_process);
    } else if (client->socket < 0) {
        connect_client(client);
    } else {
        if (action != HANG_UP)
            send_request(client, input);
        if (action != SEND)
            hang_up(client);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t count_before = count_descriptors();
    model = (struct model){.last_process = -1, .now = SECOND};
    for (size_t i = 0; i < CLIENTS; i++)
        clients[i] = (struct client){.socket = -1, .process = -1};
    vault_init(&vault, -1, ROOM, KEEP);

    for (struct input input = {data, size}; input.left; settle())
        act(&input);

    vault_destroy(&vault);
    for (size_t i = 0; i < CLIENTS; i++)
        hang_up(&clients[i]);
    close_if_open(&model.last_process);
    while (backlog_count)
        close_if_open(&backlog[--backlog_count]);
    REQUIRE(count_descriptors() == count_before);
    return 0;
}
