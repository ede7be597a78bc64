#include "server/vault/claim.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base.h"
#include "common/text.h"
#include "common/units.h"

bool vault_await(int socket, uint64_t timeout, struct vault_message *out, int *out_descriptor)
{
    uint64_t deadline = monotonic_ns() + timeout;
    while (!vault_receive(socket, out, out_descriptor)) {
        if (errno != EAGAIN)
            return false;
        uint64_t now = monotonic_ns();
        if (now >= deadline) {
            errno = ETIMEDOUT;
            return false;
        }
        (void)poll(&(struct pollfd){socket, POLLIN, 0}, 1,
                   (int)((deadline - now) / MILLISECOND) + 1);
    }
    return true;
}

static gpupool_error *connect_to(const struct claim *claim)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    text_copy(name.sun_path, sizeof name.sun_path, claim->path);
    if (connect(claim->socket, (const struct sockaddr *)&name, sizeof name) != 0) {
        if (errno == ENOENT || errno == ECONNREFUSED)
            return error_new(STATUS_NOT_FOUND, "no vault listens at unix:%s", claim->path);
        return error_new(STATUS_UNAVAILABLE, "cannot reach a vault at unix:%s: %s%s", claim->path,
                         strerror(errno),
                         errno == EACCES ? "; it must run as the daemon's own user" : "");
    }
    if (!vault_peer_is_own_user(claim->socket, &(int){0}))
        return error_new(STATUS_PERMISSION_DENIED,
                         "the vault at unix:%s must run as the daemon's own user", claim->path);
    return NULL;
}

static gpupool_error *explain_errno(const struct claim *claim)
{
    if (errno == EPIPE || errno == ECONNRESET)
        return error_new(STATUS_NOT_FOUND, "the vault at unix:%s has gone", claim->path);
    if (errno == ETIMEDOUT)
        return error_new(STATUS_UNAVAILABLE,
                         "the vault at unix:%s did not answer within %s; it is stopped, or the "
                         "last daemon's process has yet to exit",
                         claim->path, format_duration(claim->timeout).text);
    return error_new(STATUS_UNAVAILABLE, "cannot talk to the vault at unix:%s: %s", claim->path,
                     strerror(errno));
}

static gpupool_error *explain_refusal(const struct claim *claim, struct vault_message answer)
{
    if (answer.type == VAULT_BUSY && answer.number)
        return error_new(STATUS_UNAVAILABLE,
                         "the vault at unix:%s serves another daemon, process %" PRIu64,
                         claim->path, answer.number);
    if (answer.type == VAULT_BUSY)
        return error_new(STATUS_UNAVAILABLE, "the vault at unix:%s serves another daemon",
                         claim->path);
    if (answer.type == VAULT_NOT_EMPTY)
        return error_new(STATUS_UNAVAILABLE,
                         "the vault at unix:%s holds what another daemon has left; restart the "
                         "vault to discard that",
                         claim->path);
    errno = answer.type == VAULT_FAILED ? (int)answer.number : EPROTO;
    return explain_errno(claim);
}

/* The headers of Linux 4.18 lack it. Every architecture has the same number. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

/* A kernel without pidfds gives -1. The vault then goes by the end of the connection. */
static bool send_claim(const struct claim *claim)
{
    int process = (int)syscall(SYS_pidfd_open, getpid(), 0);
    bool is_sent = vault_send(claim->socket, claim->take_item ? VAULT_CLAIM : VAULT_CLAIM_EMPTY, 0,
                              0, process);
    int cause = errno;
    if (process >= 0)
        close(process);
    errno = cause;
    return is_sent;
}

static gpupool_error *await_answer(struct claim *claim, struct vault_message *out,
                                   int *out_descriptor)
{
    uint64_t silence = 0;
    while (!vault_await(claim->socket, SILENCE_STEP, out, out_descriptor)) {
        if (errno == EMFILE) {
            claim->missed_count++;
            continue;
        }
        silence += SILENCE_STEP;
        if (errno != ETIMEDOUT || silence >= claim->timeout)
            return explain_errno(claim);
        if (claim->on_silence)
            TRY(claim->on_silence(silence));
    }
    return NULL;
}

static gpupool_error *converse(struct claim *claim)
{
    TRY(connect_to(claim));
    if (!send_claim(claim))
        return explain_errno(claim);
    for (;;) {
        struct vault_message answer;
        int descriptor;
        TRY(await_answer(claim, &answer, &descriptor));
        if (answer.type == VAULT_ITEM && claim->take_item && descriptor >= 0) {
            TRY(claim->take_item(claim->state, answer.key, answer.number, descriptor));
            continue;
        }
        if (descriptor >= 0)
            close(descriptor);
        if (answer.type != VAULT_WELCOME)
            return explain_refusal(claim, answer);
        claim->room = answer.number;
        return NULL;
    }
}

gpupool_error *vault_claim(struct claim *claim)
{
    claim->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (claim->socket < 0)
        return explain_errno(claim);
    gpupool_error *error = converse(claim);
    if (error) {
        close(claim->socket);
        claim->socket = -1;
    }
    return error;
}
