/* gpupool doctor: checks this process's set-up, then each server, then each of its devices. */
#include <string.h>

#include "client/cli/commands/doctor/driver.h"
#include "client/cli/commands/doctor/memory.h"
#include "client/cli/commands/doctor/process.h"
#include "client/cli/support/command.h"
#include "client/cli/support/connect.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

struct doctor {
    struct cli *cli;
    struct findings findings;
    struct driver_info driver;
    bool has_found_device;
};

/* ---- A device ---- */

static void describe_device(struct doctor *doctor, const gpupool_device_info *device)
{
    const gpupool_device_properties *properties = device->properties;
    const gpupool_memory_stats *stats = device->stats;
    const char *before_version = *properties->driver_version ? ", driver " : "";
    add_finding(&doctor->findings, "device", RESULT_OK, NULL, "%s of %s available%s%s",
                format_size(stats->available_bytes).text,
                format_size(device_heap_bytes(device)).text, before_version,
                properties->driver_version);
    if (stats->allowance_bytes < stats->available_bytes)
        add_finding(&doctor->findings, "limits", RESULT_OK, NULL,
                    "the tenant's quota allows %s more", format_size(stats->allowance_bytes).text);
}

static bool can_try_mapping(struct doctor *doctor, const gpupool_server_info *server,
                            const gpupool_device_info *device)
{
    if (!server->local) {
        add_finding(&doctor->findings, "mapping", RESULT_SKIPPED, NULL,
                    "only through a unix socket or loopback, on the server's own host");
        return false;
    }
    if (device->properties->kind == GPUPOOL_DEVICE_CUDA &&
        !check_gpu(&doctor->findings, &doctor->driver, doctor->cli->client, device))
        return false;
    const gpupool_memory_stats *stats = device->stats;
    if (stats->largest_mappable_bytes == 0 && stats->reservable_bytes > 0) {
        add_finding(
            &doctor->findings, "mapping", RESULT_WARNING,
            "Use copies, or run gpupoold where the driver can export memory as a descriptor.",
            "the server cannot share this device's memory with other processes");
        return false;
    }
    return true;
}

static void check_device(struct doctor *doctor, const gpupool_server_info *server,
                         const gpupool_device_info *device)
{
    const gpupool_device_properties *properties = device->properties;
    begin_subject(&doctor->findings, server->server, properties->uuid,
                  text_of("Device %u (%s)", properties->index, properties->name));
    if (*properties->unavailable_reason) {
        add_error_finding(&doctor->findings, "device",
                          error_new(STATUS_DEVICE_FAILED, "%s", properties->unavailable_reason));
        return;
    }
    describe_device(doctor, device);
    if (server->role == GPUPOOL_ROLE_OBSERVER)
        return;
    bool can_map = can_try_mapping(doctor, server, device);
    check_memory(&doctor->findings, doctor->cli->client, server, device, can_map);
}

/* ---- A server ---- */

static const char *role_name(uint64_t role)
{
    if (role == GPUPOOL_ROLE_ADMIN)
        return "admin";
    if (role == GPUPOOL_ROLE_USER)
        return "user";
    return "observer";
}

static void check_identity(struct doctor *doctor, const gpupool_server_info *server)
{
    if (server->role == GPUPOOL_ROLE_OBSERVER)
        add_error_finding(
            &doctor->findings, "credentials",
            error_new(STATUS_PERMISSION_DENIED,
                      "tenant %s, role observer: it cannot allocate, so no memory is tried",
                      server->tenant));
    else
        add_finding(&doctor->findings, "credentials", RESULT_OK, NULL, "tenant %s, role %s%s",
                    server->tenant, role_name(server->role),
                    server->is_guest ? ", as a lease's guest" : "");
}

/* Everything works through gRPC, only more slowly, so it is no fault. */
static void explain_grpc(struct findings *findings)
{
    if (strcasestr(text_or(text_from_environment("GPUPOOL_TRANSPORT"), ""), "grpc"))
        add_finding(findings, "transport", RESULT_OK, "For faster calls and copies, unset it.",
                    "gRPC, as GPUPOOL_TRANSPORT asks");
    else
        add_finding(findings, "transport", RESULT_OK,
                    "For faster calls and copies, upgrade gpupoold, or reach it without a gRPC "
                    "proxy. If neither applies, raise its ulimit -n.",
                    "gRPC: most likely the daemon is too old for the direct protocol, or a proxy "
                    "stands before it; or else it has no connection to spare");
}

static void check_transport(struct doctor *doctor, const gpupool_server_info *server)
{
    struct findings *findings = &doctor->findings;
    gpupool_transport transport;
    if (server->device_count == 0)
        return;
    gpupool_error *error =
        gpupool_get_transport(doctor->cli->client, server->devices[0]->device, &transport);
    if (error) {
        add_error_finding(findings, "transport", error);
        return;
    }
    findings->transport = name_of_transport(transport);
    if (transport == GPUPOOL_TRANSPORT_SHARED_MEMORY)
        add_finding(findings, "transport", RESULT_OK, NULL, "direct, through shared memory");
    else if (transport == GPUPOOL_TRANSPORT_DIRECT)
        add_finding(findings, "transport", RESULT_OK, NULL, "direct, on the socket");
    else
        explain_grpc(findings);
}

/* A daemon without a vault may well be meant, so that is no fault. */
static void check_vault(struct findings *findings, const gpupool_server_info *server)
{
    if (!server->has_vault)
        add_finding(findings, "vault", RESULT_OK,
                    "To keep them, run gpupool-vault and start gpupoold with --vault.",
                    "none, so a restart of the daemon ends every lease and name");
    else if (*server->vault_shortfall)
        add_finding(findings, "vault", RESULT_WARNING,
                    "Have the server's admin mend that: gpupool-vault must run, and both it and "
                    "gpupoold need a high ulimit -n. Managed and write-combined memory is never "
                    "kept. Until then, stop gpupoold only with gpupool drain.",
                    "a restart of the daemon would lose state: %s", server->vault_shortfall);
    else
        add_finding(findings, "vault", RESULT_OK, NULL,
                    "it holds all the state, so a restart loses nothing");
}

static void check_backend(struct doctor *doctor, const gpupool_server_info *server)
{
    for (size_t i = 0; i < server->device_count; i++)
        if (server->devices[i]->properties->kind != GPUPOOL_DEVICE_CPU)
            return;
    if (server->local && doctor->driver.gpu_count)
        add_finding(
            &doctor->findings, "backend", RESULT_WARNING,
            "Unless that is meant, start gpupoold with --backend cuda, which says what it lacks.",
            "the server has only host memory, though this host has a GPU");
}

static void report_server_error(struct doctor *doctor, const gpupool_error *error)
{
    struct output *output = &doctor->cli->output;
    const char *check = "connection";
    if (error_is(error, STATUS_UNAUTHENTICATED) || error_is(error, STATUS_PERMISSION_DENIED)) {
        check = "credentials";
        output->has_answer = true;
    }
    output->has_unreached_server = true;
    /* Even if the finding is only a warning, nothing can be done with this server. */
    output->has_failed = true;
    add_error_finding(&doctor->findings, check, error_copy(error));
}

static int check_server(const gpupool_server_info *server, void *context)
{
    struct doctor *doctor = context;
    doctor->findings.transport = "";
    begin_subject(&doctor->findings, server->server, "", text_of("Server %s", server->server));
    if (server->error) {
        report_server_error(doctor, server->error);
        return 0;
    }
    doctor->cli->output.has_answer = true;
    add_finding(&doctor->findings, "connection", RESULT_OK, NULL, "gpupoold %s on %s",
                server->server_version, server->node_name);
    if (strcmp(server->server_version, gpupool_version()) != 0)
        add_finding(&doctor->findings, "version", RESULT_WARNING,
                    "To have every feature, upgrade the older one.",
                    "the server is %s and this client %s", server->server_version,
                    gpupool_version());
    check_identity(doctor, server);
    check_transport(doctor, server);
    check_vault(&doctor->findings, server);
    check_backend(doctor, server);
    for (size_t i = 0; i < server->device_count && !is_interrupted(); i++) {
        if (is_selected(&doctor->cli->options, server->devices[i]->properties)) {
            doctor->has_found_device = true;
            check_device(doctor, server, server->devices[i]);
        }
    }
    return is_interrupted();
}

static void check_servers(struct doctor *doctor)
{
    struct cli *cli = doctor->cli;
    gpupool_error *error = connect_to_servers(cli);
    if (!error) {
        interrupt_catch();
        error = gpupool_list_servers(cli->client, check_server, doctor);
    }
    doctor->findings.server = "";
    doctor->findings.device = "";
    doctor->findings.transport = "";
    if (error)
        add_error_finding(&doctor->findings, "settings", error);
    else if (cli->options.device && !doctor->has_found_device && !cli->output.has_failed &&
             !is_interrupted())
        add_finding(&doctor->findings, "device", RESULT_FAILED,
                    "Choose one that gpupool devices lists.", "there is no device \"%s\"",
                    cli->options.device);
}

static int run_doctor(struct cli *cli)
{
    struct doctor doctor = {.cli = cli, .findings = {.output = &cli->output, .transport = ""}};
    output_begin(&cli->output, "findings");
    begin_subject(&doctor.findings, "", "", text_of("This process"));
    bool can_connect = check_process(&doctor.findings, &cli->options);
    /* Connecting starts threads, and this check forks. */
    INVARIANT(!cli->client);
    check_driver(&doctor.findings, &doctor.driver);
    if (can_connect)
        check_servers(&doctor);
    print_summary(&doctor.findings);
    return output_end(&cli->output);
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "check this set-up, and say how to mend it",
    .details = "It tries each device with a few MiB, and gives them back. Warnings leave the exit\n"
               "status at 0. The output of --json has no secret in it, and suits a bug report.",
    .flags = TAKES(DEVICE),
    /* It connects by itself, since bad settings are among its findings. */
    .needs_no_server = true,
    .run = run_doctor,
};
