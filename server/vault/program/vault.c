#include "server/vault/program/vault.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base.h"
#include "common/service/log.h"
#include "common/units.h"

#define CLAIM_TIMEOUT SECOND

static const struct visitor nobody = {.socket = -1, .process = -1};

static void close_if_open(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

static void dismiss(struct visitor *visitor)
{
    close_if_open(&visitor->socket);
    close_if_open(&visitor->process);
}

static bool has_event(int descriptor, short events)
{
    return poll(&(struct pollfd){descriptor, events, 0}, 1, 0) > 0;
}

/* ---- The daemon ---- */

static void on_daemon_gone(struct vault *vault, uint64_t now)
{
    close_if_open(&vault->daemon.socket);
    vault->is_listing = false;
    if (vault->has_new_state)
        vault->frees_at = add_ceiling(now, vault->keep);
    vault->has_new_state = false;

    if (vault->shelf.count == 0)
        log_info("the daemon has gone, and left nothing");
    else if (vault->frees_at == UINT64_MAX)
        log_warning("the daemon could not restore the state; its %" PRIu64
                    " descriptors stay until one does, or the vault is stopped",
                    vault->shelf.count);
    else
        log_info("the daemon has gone; its %" PRIu64 " descriptors stay for %s", vault->shelf.count,
                 format_duration(subtract_floor(vault->frees_at, now)).text);
}

static void continue_list(struct vault *vault, uint64_t now)
{
    int socket = vault->daemon.socket;
    struct item *item = shelf_next(&vault->shelf, vault->last_listed);
    while (item && vault_send(socket, VAULT_ITEM, item->key, item->number, item->descriptor)) {
        vault->last_listed = item;
        item = shelf_next(&vault->shelf, item);
    }
    if (!item && vault_send(socket, VAULT_WELCOME, 0, vault->room, -1))
        vault->is_listing = false;
    else if (errno != EAGAIN)
        on_daemon_gone(vault, now);
}

/* It takes the descriptor. These two return 0 or an errno. */
static int put(struct vault *vault, struct vault_message request, int descriptor)
{
    if (descriptor < 0)
        return EBADF;
    if (vault->shelf.count >= vault->room && !shelf_has(&vault->shelf, request.key)) {
        close(descriptor);
        return EMFILE;
    }
    return shelf_put(&vault->shelf, request.key, request.number, descriptor) ? 0 : ENOMEM;
}

static int carry_out(struct vault *vault, struct vault_message request, int descriptor)
{
    if (request.type != VAULT_PUT)
        close_if_open(&descriptor);
    switch (request.type) {
    case VAULT_PUT:
        vault->has_new_state = true;
        return put(vault, request, descriptor);
    case VAULT_DROP:
        vault->has_new_state = true;
        shelf_drop(&vault->shelf, request.key);
        return 0;
    case VAULT_CLEAR:
        log_info("freeing %" PRIu64 " descriptors, as the daemon asks", vault->shelf.count);
        shelf_clear(&vault->shelf);
        return 0;
    case VAULT_SUSPEND:
        vault->has_new_state = false;
        vault->frees_at = UINT64_MAX;
        return 0;
    default:
        return EOPNOTSUPP;
    }
}

/* What a daemon sent before it died still counts. And a daemon that lives is never hung up on,
 * since it would go on using what the vault has. */
static void serve_daemon(struct vault *vault, uint64_t now)
{
    while (vault->daemon.socket >= 0) {
        struct vault_message request;
        int descriptor, fault;
        if (vault_receive(vault->daemon.socket, &request, &descriptor))
            fault = carry_out(vault, request, descriptor);
        else
            fault = errno;
        if (fault == EAGAIN)
            return;
        if (fault == EPIPE)
            on_daemon_gone(vault, now);
        else
            (void)vault_send(vault->daemon.socket, fault ? VAULT_FAILED : VAULT_DONE, 0,
                             (uint64_t)fault, -1);
    }
}

/* ---- The next daemon ---- */

static void accept_newcomer(struct vault *vault, uint64_t now)
{
    struct visitor *newcomer = &vault->newcomer;
    newcomer->socket = accept4(vault->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    vault->newcomer_deadline = now + CLAIM_TIMEOUT;
    if (newcomer->socket >= 0 && !vault_peer_is_own_user(newcomer->socket, &newcomer->pid)) {
        log_event("stranger_refused", &(struct log_field){"pid", NULL, (uint64_t)newcomer->pid}, 1);
        dismiss(newcomer);
    }
}

static void refuse_newcomer(struct vault *vault, enum vault_message_type answer, int number)
{
    (void)vault_send(vault->newcomer.socket, answer, 0, (uint64_t)number, -1);
    dismiss(&vault->newcomer);
}

static void read_claim(struct vault *vault, uint64_t now)
{
    struct vault_message claim;
    if (!vault_receive(vault->newcomer.socket, &claim, &vault->newcomer.process)) {
        if (errno != EAGAIN || now >= vault->newcomer_deadline)
            refuse_newcomer(vault, VAULT_FAILED, errno);
    } else if (claim.type != VAULT_CLAIM && claim.type != VAULT_CLAIM_EMPTY) {
        refuse_newcomer(vault, VAULT_FAILED, EPROTO);
    } else if (vault->daemon.socket >= 0) {
        refuse_newcomer(vault, VAULT_BUSY, vault->daemon.pid);
    } else if (claim.type == VAULT_CLAIM_EMPTY && vault->shelf.count > 0) {
        refuse_newcomer(vault, VAULT_NOT_EMPTY, 0);
    } else {
        vault->newcomer_deadline = 0;
    }
}

static void admit_newcomer(struct vault *vault)
{
    if (has_event(vault->newcomer.socket, POLLRDHUP)) {
        dismiss(&vault->newcomer);
        return;
    }
    if (vault->daemon.process >= 0)
        return;
    vault->daemon = vault->newcomer;
    vault->newcomer = nobody;
    vault->is_listing = true;
    vault->last_listed = NULL;
    log_info("a daemon has come, and finds %" PRIu64 " descriptors", vault->shelf.count);
}

/* ---- The whole ---- */

/* A daemon that waits for the last one's process to exit has come in time. */
static bool is_abandoned(const struct vault *vault)
{
    bool has_heir = vault->newcomer.socket >= 0 && !vault->newcomer_deadline;
    return vault->daemon.socket < 0 && !has_heir && vault->shelf.count > 0;
}

void vault_step(struct vault *vault, uint64_t now)
{
    if (!vault->is_listing)
        serve_daemon(vault, now);
    if (vault->daemon.socket < 0 &&
        (vault->shelf.count == 0 || has_event(vault->daemon.process, POLLIN)))
        close_if_open(&vault->daemon.process);

    if (vault->newcomer.socket < 0)
        accept_newcomer(vault, now);
    if (vault->newcomer.socket >= 0 && vault->newcomer_deadline)
        read_claim(vault, now);
    if (vault->newcomer.socket >= 0 && !vault->newcomer_deadline)
        admit_newcomer(vault);
    if (vault->is_listing)
        continue_list(vault, now);

    if (is_abandoned(vault) && now >= vault->frees_at) {
        log_warning("freeing %" PRIu64 " descriptors, since no daemon has come for %s",
                    vault->shelf.count, format_duration(vault->keep).text);
        shelf_clear(&vault->shelf);
    }
}

uint64_t vault_watch(const struct vault *vault, struct pollfd out[VAULT_WATCHED])
{
    bool has_newcomer = vault->newcomer.socket >= 0, has_daemon = vault->daemon.socket >= 0;
    out[0] = (struct pollfd){has_newcomer ? -1 : vault->listener, POLLIN, 0};
    out[1] =
        (struct pollfd){vault->newcomer.socket, vault->newcomer_deadline ? POLLIN : POLLRDHUP, 0};
    out[2] = (struct pollfd){vault->daemon.socket, vault->is_listing ? POLLOUT : POLLIN, 0};
    out[3] = (struct pollfd){has_daemon ? -1 : vault->daemon.process, POLLIN, 0};

    uint64_t due_at = is_abandoned(vault) ? vault->frees_at : UINT64_MAX;
    if (has_newcomer && vault->newcomer_deadline)
        due_at = min_u64(due_at, vault->newcomer_deadline);
    return due_at;
}

void vault_init(struct vault *vault, int listener, uint64_t room, uint64_t keep)
{
    *vault = (struct vault){
        .room = room, .keep = keep, .listener = listener, .daemon = nobody, .newcomer = nobody};
}

void vault_destroy(struct vault *vault)
{
    shelf_clear(&vault->shelf);
    dismiss(&vault->daemon);
    dismiss(&vault->newcomer);
}
