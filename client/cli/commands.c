/* Every command, and the help. */
#include <string.h>

#include "client/cli/arguments.h"

enum { HELP_COLUMN = 24 };

#define CONDITIONS \
    (TAKES(COUNT) | TAKES(SAME_HOST) | TAKES(COMPUTE_CAPABILITY) | TAKES(BF16) | TAKES(FP8) | \
     TAKES(NAME) | TAKES(TENANT) | TAKES(DEVICE))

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
    {"fit", "list the devices where it fits, the tightest first", run_fit, .flags = CONDITIONS,
     .operands = {"SIZE"}, .check = check_fit,
     .details = "Example: gpupool fit 40GiB --count 2 --same-host --bf16"},
    {"run", "hold a reservation while a command runs", run_reserved,
     .flags = CONDITIONS | TAKES(WAIT) | TAKES(REMOTE) | TAKES(ON_LOST) | TAKES(GRACE),
     .needed_flags = TAKES(RESERVE), .operands = {"COMMAND"}, .check = check_run,
     .takes_command = true,
     .details = "Example: gpupool run --reserve 20GiB --wait 10m -- python train.py --epochs 3\n\n"
                "The command gets CUDA_VISIBLE_DEVICES, GPUPOOL_LEASES and GPUPOOL_SERVERS.\n"
                "Once it has started, the exit status is its own."},
    {"put", "store a file under a name, until rm", run_put,
     .flags = TAKES(DEVICE) | TAKES(MAPPABLE), .needed_flags = TAKES(NAME), .operands = {"FILE"},
     .check = check_put, .name_help = "what to call it",
     .details = "Example: gpupool put model.safetensors --name llama\n\nThe file - is stdin."},
    {"get", "copy a name's bytes to a file; - is stdout", run_get, .flags = TAKES(DEVICE),
     .operands = {"NAME", "FILE"}, .check = check_get},
    {"names", "list the names", run_names, .flags = TAKES(DEVICE)},
    {"rm", "delete a name; its holders keep their memory", run_rm,
     .flags = TAKES(DEVICE) | TAKES(TENANT), .operands = {"NAME"}, .check = check_rm},
    {"replay", "run a recorded workload on a device", run_replay,
     .flags = TAKES(DEVICE) | TAKES(VERIFY), .operands = {"TRACE"}},
    {"bench", "measure each device's latency and bandwidth from here", run_bench,
     .flags = TAKES(DEVICE) | TAKES(SIZE)},
    {"revoke", "end anyone's lease, and show what is still mapped", run_revoke,
     .operands = {"LEASE"}, .check = check_revoke},
    {"trim", "give cached memory back to the driver", run_trim,
     .flags = TAKES(DEVICE) | TAKES(RESET_PEAKS)},
    {"init", "write certificates, an admin token and a config", run_init,
     .needed_flags = TAKES(HOST), .operands = {"DIR"}, .check = check_init, .needs_no_server = true,
     .details = "Example: gpupool init /etc/gpupool --host gpu-1.example.com 10.0.0.7\n\n"
                "It overwrites nothing."},
    {"token", "make a tenant's token and print its config section", run_token,
     .flags = TAKES(ROLE) | TAKES(QUOTA) | TAKES(NO_MAP) | TAKES(OUTPUT), .operands = {"TENANT"},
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
    if (!command->takes_command)
        print_operands(stream, command);
    for (unsigned i = 0; i < FLAG_KINDS; i++)
        if (command->needed_flags >> i & 1)
            print_flag(stream, &flags[i]);
    (void)fprintf(stream, " [FLAGS]%s: %s.\n", command->takes_command ? " -- COMMAND..." : "",
                  command->help);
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
            bool has_own_help = i == FLAG_NAME && command && command->name_help;
            (void)fputc(' ', stream);
            end_entry(stream, 1 + print_flag(stream, &flags[i]),
                      has_own_help ? command->name_help : flags[i].help);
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
