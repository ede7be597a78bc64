/* The daemon without its sockets: the real handlers, operations, devices and ledgers on the host
 * backend. Its clock and its ids are the rig's, so that an input does the same each time. */
#pragma once

#include "common/messages.h"
#include "server/grpc/methods.h"
#include "server/node/lifecycle.h"
#include "tests/fuzz/fuzz.h"

/* A stranger has no tenant. */
enum who { ALICE, BOB, ADMIN, OBSERVER, STRANGER };

enum { RIG_DEVICES = 2 };
#define RIG_DEVICE_BYTES (12 * MIB)

/* ---- rig.c ---- */

extern struct rig {
    struct node node;
    struct method_table methods;
    struct rpc_server_config server;
    struct tenant_config *tenant_config;
    _Atomic uint64_t now, id_count;
    size_t descriptor_count; /* Before it opened. */
} rig;

void rig_open(void);
/* Ends all calls, mappings, leases and names, and requires that nothing is left of them. */
void rig_close(void);
void rig_pass_time(uint64_t duration);
void rig_check_ledger(void);

/* Sets a new config, in which only Alice's standing can differ from that in the first. */
enum standing { IN_GOOD_STANDING, ROLE_LOWERED, TOKEN_WITHDRAWN, TOKEN_PASSED_ON, STANDING_COUNT };
void rig_reload(enum standing alices);

/* It is also the token. */
const char *name_of(enum who who);
struct tenant *tenant_of(enum who who);

/* ---- rig_calls.c: in the place of common/rpc/server.h ---- */

enum { MAX_SCRIPT_MESSAGES = 3 };

/* What a caller does in one call. */
struct script {
    const struct rpc_method *method;
    enum who who;
    char session[2 * SESSION_HEADER_BYTES]; /* The header, or empty. */
    struct rpc_buffer messages[MAX_SCRIPT_MESSAGES];
    size_t patience; /* It hangs up at this send or receive, counted from 1. 0 is never. */
    void (*on_reply)(const struct script *script, struct rpc_buffer *reply);
};

const struct rpc_method *rig_method(const char *path);

static inline bool is_rpc(const struct rpc_method *method, const char *path)
{
    return strcmp(method->path, path) == 0;
}

/* Takes the messages and returns the status. A call that waits for a name or watches is left open,
 * and gives DEADLINE_EXCEEDED. */
enum status rig_call(const struct script *script);
/* Moves the calls that were left open along. */
void rig_poll_calls(void);
void rig_hang_up(size_t index);
size_t rig_open_call_count(void);

/* ---- rig_maps.c: in the place of the map socket's thread ---- */

enum { MAX_PARCEL_DESCRIPTORS = 4 };

struct parcel {
    const void *bytes;
    size_t size;
    int descriptors[MAX_PARCEL_DESCRIPTORS];
    size_t descriptor_count;
    bool hangs_up; /* Before the answer. */
};

/* Sends it over a socketpair, and closes its descriptors. The answer is for wire_free, and NULL
 * after a hang-up. A descriptor that came with it is the caller's to close. */
PbMapResponse *rig_redeem(const struct parcel *parcel, int *out_descriptor);
void rig_unmap(size_t index);
void rig_close_maps(void);

int rig_memfd(uint64_t size, int seals);
