/* What a daemon and its vault say to each other, on a SOCK_SEQPACKET unix socket.
 *
 * A vault outlives many daemons, so this is a stored format: a daemon must work with the vault of
 * every earlier release, and tests/project/stored has a conversation of each version.
 *
 * Each packet is one message, with at most one descriptor. The vault answers each request once. It
 * knows nothing of what the descriptors are. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { VAULT_VERSION = 1 };

enum vault_message_type {
    /* A connection begins with one of these two. Its descriptor, if any, is the daemon's pidfd. */
    VAULT_CLAIM = 1,       /* It is answered once the last daemon's process has exited. */
    VAULT_CLAIM_EMPTY = 2, /* From a daemon that serves already, and so can restore nothing. */

    VAULT_PUT = 3,     /* Keep the descriptor under `key`, in place of any other, with `number`. */
    VAULT_DROP = 4,    /* Close the one under `key`, if there is one. */
    VAULT_CLEAR = 5,   /* Close them all. */
    VAULT_SUSPEND = 6, /* Let --keep not run out, until a daemon has changed something. */

    /* The answers to a claim. After a refusal the vault hangs up. */
    VAULT_ITEM = 64,    /* One for each descriptor, with its key and number, before the welcome. */
    VAULT_WELCOME = 65, /* `number` is how many descriptors it can keep. */
    VAULT_BUSY = 66,    /* `number` is the pid of the daemon that has it, or 0 if it is unknown. */
    VAULT_NOT_EMPTY = 67,

    /* The answers to all else. The second also refuses a claim of another version. */
    VAULT_DONE = 68,
    VAULT_FAILED = 69, /* `number` is an errno. */
};

struct vault_message {
    uint32_t version, type;
    uint64_t key, number;
};

/* Neither waits; both fail with errno. A descriptor of -1 is none. */
bool vault_send(int socket, enum vault_message_type type, uint64_t key, uint64_t number,
                int descriptor);
/* The errno is EPIPE if the peer has gone, and EPROTO for what is no message of this version. */
bool vault_receive(int socket, struct vault_message *out, int *out_descriptor);

/* Whether the peer runs as this process's user. Nobody else may have the memory. */
bool vault_peer_is_own_user(int socket, int *out_pid);
