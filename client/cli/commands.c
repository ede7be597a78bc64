/* Every command, and the help. */
#include <string.h>

#include "client/cli/arguments.h"

enum { HELP_COLUMN = 24 };

static const struct command commands[] = {
    {"devices", "list the devices", run_devices, .flags = TAKES(DEVICE)},
    {"stats", "show how full they are; with --device, every counter", run_stats,
     .flags = TAKES(DEVICE) | TAKES(VIEW)},
    {"top", "watch all devices and their biggest holders", run_top,
     .flags = TAKES(DEVICE) | TAKES(INTERVAL)},
    {"health", "check that the servers are serving", run_health, .flags = 0},
    {"leases", "list the leases and who holds them", run_leases, .flags = TAKES(DEVICE)},
    {"allocations", "list the allocations", run_allocations, .flags = TAKES(DEVICE) | TAKES(LEASE)},
    {"events", "list recent refusals and lost leases", run_events, .flags = TAKES(DEVICE)},
    {"map", "draw the pools' extents and blocks", run_map,
     .flags = TAKES(DEVICE) | TAKES(HEAP) | TAKES(HTML)},
    {"replay", "run a recorded workload on a device", run_replay,
     .flags = TAKES(DEVICE) | TAKES(VERIFY), .operands = {"TRACE"}},
    {"trim", "give cached memory back to the driver", run_trim,
     .flags = TAKES(DEVICE) | TAKES(RESET_PEAKS)},
    {"init", "write certificates, an admin token and a config", run_init,
     .needed_flags = TAKES(HOST), .operands = {"DIR"}, .check = check_init, .needs_no_server = true,
     .details = "Example: gpupool init /etc/gpupool --host gpu-1.example.com 10.0.0.7\n\n"
                "It overwrites nothing."},
    {"token", "make a tenant's token and print its config section", run_token,
     .flags = TAKES(ROLE) | TAKES(QUOTA) | TAKES(MAP) | TAKES(OUTPUT), .operands = {"TENANT"},
     .check = check_token, .needs_no_server = true,
     .details = "Example: gpupool token vision --quota 40GiB >> /etc/gpupool/gpupoold.ini"},
};

const struct command *command_find(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return &commands[i];
    return NULL;
}

static int print_operands(FILE *stream, const struct command *command)
{
    int width = 0;
    for (const char *const *operand = command->operands; *operand; operand++)
        width += fprintf(stream, " %s", *operand);
    return width;
}

static int print_flag(FILE *stream, const struct flag_info *flag)
{
    return fprintf(stream, " --%s%s%s", flag->name, flag->value_name ? " " : "",
                   flag->value_name ? flag->value_name : "");
}

static void end_entry(FILE *stream, int width, const char *help)
{
    (void)fprintf(stream, "%*s%s\n", width < HELP_COLUMN - 2 ? HELP_COLUMN - width : 2, "", help);
}

static void print_commands(FILE *stream)
{
    (void)fputs("gpupool shows and uses the GPU memory that gpupoold serves.\n\n"
                "Example: gpupool stats --server gpu-1:7411 --server gpu-2:7411\n\nCommands:\n",
                stream);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        int width = fprintf(stream, "  %s", commands[i].name);
        end_entry(stream, width + print_operands(stream, &commands[i]), commands[i].help);
    }
}

static void print_usage(FILE *stream, const struct command *command)
{
    (void)fprintf(stream, "gpupool %s", command->name);
    print_operands(stream, command);
    for (unsigned i = 0; i < FLAG_KINDS; i++)
        if (command->needed_flags >> i & 1)
            print_flag(stream, &flags[i]);
    (void)fprintf(stream, " [FLAGS]: %s.\n", command->help);
    if (command->details)
        (void)fprintf(stream, "\n%s\n", command->details);
}

void command_print_help(FILE *stream, const struct command *command)
{
    uint64_t taken =
        COMMON_FLAGS | (command ? command->flags | command->needed_flags : TAKES(VERSION));
    if (command)
        print_usage(stream, command);
    else
        print_commands(stream);
    (void)fputs("\nFlags:\n", stream);
    for (unsigned i = 0; i < FLAG_KINDS; i++) {
        if (taken >> i & 1) {
            (void)fputc(' ', stream);
            end_entry(stream, 1 + print_flag(stream, &flags[i]), flags[i].help);
        }
    }
    if (!command)
        (void)fputs(
            "\ngpupool COMMAND --help lists a command's own flags. Without --server, the\n"
            "servers are those of GPUPOOL_SERVERS. Credentials come from GPUPOOL_TOKEN or\n"
            "GPUPOOL_TOKEN_FILE, and GPUPOOL_TLS_CA, GPUPOOL_TLS_CERT and GPUPOOL_TLS_KEY.\n",
            stream);
    (void)fputs("\nExit status: 0 done; 1 failed, or only some servers answered; 2 wrong usage;\n"
                "3 no server reached.\n",
                stream);
}
