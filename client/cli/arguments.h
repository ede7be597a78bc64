/* The command line: its flags, its commands, and reading it. */
#pragma once

#include "client/cli/cli.h"

/* In the order of the help. */
enum flag {
    FLAG_RESERVE,
    FLAG_NAME,
    FLAG_MAPPABLE,
    FLAG_COUNT,
    FLAG_SAME_HOST,
    FLAG_COMPUTE_CAPABILITY,
    FLAG_BF16,
    FLAG_FP8,
    FLAG_TENANT,
    FLAG_WAIT,
    FLAG_REMOTE,
    FLAG_ON_LOST,
    FLAG_GRACE,
    FLAG_DEVICE,
    FLAG_LEASE,
    FLAG_VERIFY,
    FLAG_SIZE,
    FLAG_VIEW,
    FLAG_HEAP,
    FLAG_HTML,
    FLAG_INTERVAL,
    FLAG_RESET_PEAKS,
    FLAG_HOST,
    FLAG_ROLE,
    FLAG_QUOTA,
    FLAG_NO_MAP,
    FLAG_OUTPUT,
    FLAG_SERVER,
    FLAG_TIMEOUT,
    FLAG_JSON,
    FLAG_HELP,
    FLAG_VERSION,
    FLAG_KINDS
};

#define TAKES(flag) (UINT64_C(1) << FLAG_##flag)
#define COMMON_FLAGS (TAKES(SERVER) | TAKES(TIMEOUT) | TAKES(JSON) | TAKES(HELP))

struct flag_info {
    const char *name, *value_name;
    /* Stores the value in the field of struct cli that lies at the offset. */
    gpupool_error *(*set)(void *field, char *value);
    size_t offset;
    const char *help;
};

extern const struct flag_info flags[FLAG_KINDS];

enum { MAX_OPERANDS = 2 };

struct command {
    const char *name, *help;
    void (*run)(struct cli *cli);
    uint64_t flags, needed_flags;
    const char *operands[MAX_OPERANDS + 1];
    gpupool_error *(*check)(struct cli *cli);
    bool needs_no_server;
    bool takes_command;    /* All from its first operand on is another program's. */
    const char *name_help; /* What --name is here, if it is not a device's. */
    const char *details;   /* For its own help. */
};

/* NULL if there is none of that name. */
const struct command *command_find(const char *name);

/* With NULL, the help of the whole program. */
void command_print_help(FILE *stream, const struct command *command);

struct invocation {
    const struct command *command;
    uint64_t given; /* Flags. */
};

/* An error is wrong usage. */
gpupool_error *arguments_parse(int argc, char **argv, struct cli *cli, struct invocation *out);
void arguments_free(struct cli *cli);
