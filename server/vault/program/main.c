/* gpupool-vault: reads the command line, and runs a vault until a signal ends it. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base.h"
#include "common/flags.h"
#include "common/service/log.h"
#include "common/service/notify.h"
#include "common/service/socket_files.h"
#include "common/service/standard_descriptors.h"
#include "common/text.h"
#include "common/units.h"
#include "server/vault/program/vault.h"

enum { EXIT_USAGE = 2 };
/* Its sockets, its lock, two pidfds and the like. */
enum { OWN_DESCRIPTORS = 16 };
#define DEFAULT_KEEP (10 * MINUTE)
#define REPAIR_INTERVAL SECOND

struct settings {
    struct address listen;
    uint64_t keep;
    enum log_format log_format;
    enum manual_format generated;
    bool wants_version, wants_manual;
};

enum flag {
    FLAG_LISTEN,
    FLAG_KEEP,
    FLAG_LOG_FORMAT,
    FLAG_GENERATE,
    FLAG_VERSION,
    FLAG_HELP,
    FLAG_COUNT
};

static const struct manual_flag flags[FLAG_COUNT + 1] = {
    [FLAG_LISTEN] = {"listen", "unix:PATH", .help = "the socket, which only this user may open"},
    [FLAG_KEEP] = {"keep", "DURATION",
                   .help = "free everything after this long without a daemon. Default: 10m"},
    [FLAG_LOG_FORMAT] = {"log-format", "text|json", .help = "Default: text"},
    [FLAG_GENERATE] = {"generate", MANUAL_FORMATS, .help = GENERATE_HELP},
    [FLAG_VERSION] = {"version", .help = "print the version"},
    [FLAG_HELP] = {"help", .help = "print this text"},
};

static const struct manual manual = {
    .name = "gpupool-vault",
    .summary = "keeps a gpupoold's memory while that is restarted, upgraded or killed",
    .usage = "--listen unix:PATH [FLAGS]",
    .details = "Example:\n"
               "  gpupool-vault --listen unix:/run/gpupool-vault/vault.sock &\n"
               "  gpupoold --vault unix:/run/gpupool-vault/vault.sock",
    .flags = flags,
    .exit_statuses = "0 after SIGTERM or SIGINT, 1 if it cannot start, 2 for wrong usage.",
};

static gpupool_error *apply(struct settings *settings, enum flag flag, char *value)
{
    switch (flag) {
    case FLAG_LISTEN:
        return address_parse_unix(text_trim(value), &settings->listen);
    case FLAG_KEEP:
        return parse_duration(text_trim(value), &settings->keep);
    case FLAG_LOG_FORMAT:
        return log_format_parse(text_trim(value), &settings->log_format);
    case FLAG_GENERATE:
        settings->wants_manual = true;
        return manual_format_parse(text_trim(value), &settings->generated);
    case FLAG_VERSION:
        settings->wants_version = true;
        return NULL;
    default:
        settings->wants_manual = true;
        return NULL;
    }
}

static gpupool_error *parse(int argc, char **argv, struct settings *settings)
{
    struct option table[FLAG_COUNT + 1];
    flags_fill_table(flags, table);
    for (;;) {
        int found;
        TRY(flags_next(argc, argv, table, &found));
        if (found < 0)
            break;
        TRY(error_wrap(apply(settings, (enum flag)found, optarg), "--%s", flags[found].name));
    }
    if (optind < argc)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"", argv[optind]);
    if (!settings->listen.text[0] && !settings->wants_manual && !settings->wants_version)
        return error_new(STATUS_INVALID_ARGUMENT, "--listen unix:PATH is missing");
    return NULL;
}

static uint64_t raise_room(void)
{
    struct rlimit files = {0};
    (void)getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    (void)setrlimit(RLIMIT_NOFILE, &files);
    (void)getrlimit(RLIMIT_NOFILE, &files);
    return subtract_floor(files.rlim_cur, OWN_DESCRIPTORS);
}

/* A closed terminal must not cost the memory, so SIGHUP is ignored. */
static int watch_signals(void)
{
    sigset_t signals;
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGHUP, SIG_IGN);
    (void)signal(SIGTTOU, SIG_IGN);
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
}

struct entrance {
    struct socket_place place;
    struct socket_file file;
    bool is_lost;
};

static gpupool_error *open_entrance(struct entrance *entrance)
{
    TRY(socket_place_take(&entrance->place));
    return socket_file_make(&entrance->file, &entrance->place);
}

/* Without its file, the next daemon could not find the memory. */
static void repair_entrance(struct entrance *entrance)
{
    if (socket_place_is_held(&entrance->place) && socket_file_is_there(&entrance->file))
        return;
    gpupool_error *error = open_entrance(entrance);
    if (!error)
        log_warning("a file of the socket was deleted or replaced, and has been made again");
    else if (!entrance->is_lost)
        log_error("the socket's file is gone, so no new daemon can come: %s", error->message);
    entrance->is_lost = error != NULL;
    error_free(error);
}

static void run_until_signal(struct vault *vault, struct entrance *entrance, int signals)
{
    uint64_t repairs_at = 0;
    for (;;) {
        uint64_t now = monotonic_ns();
        if (now >= repairs_at) {
            repair_entrance(entrance);
            repairs_at = now + REPAIR_INTERVAL;
        }
        vault_step(vault, now);

        struct pollfd watched[VAULT_WATCHED + 1] = {[VAULT_WATCHED] = {signals, POLLIN, 0}};
        uint64_t wait = subtract_floor(min_u64(vault_watch(vault, watched), repairs_at), now);
        (void)poll(watched, COUNT_OF(watched), (int)(wait / MILLISECOND) + 1);
        if (watched[VAULT_WATCHED].revents)
            return;
    }
}

static gpupool_error *serve(const struct settings *settings, struct entrance *entrance, int signals)
{
    struct vault vault;
    if (signals < 0)
        return error_new(STATUS_INTERNAL, "cannot watch for signals");
    TRY(open_entrance(entrance));
    vault_init(&vault, entrance->file.fd, raise_room(), settings->keep);
    log_info("listening on %s, with room for %" PRIu64 " descriptors", settings->listen.text,
             vault.room);
    log_info("gpupool-vault " PROJECT_VERSION " is ready");
    notify_systemd("READY=1");

    run_until_signal(&vault, entrance, signals);

    notify_systemd("STOPPING=1");
    if (vault.daemon.socket >= 0)
        log_info("stopping; the daemon keeps its memory, and will fill the next vault");
    else
        log_info("stopping, which frees %" PRIu64 " descriptors", vault.shelf.count);
    vault_destroy(&vault);
    return NULL;
}

static int run(const struct settings *settings)
{
    struct entrance entrance = {
        .place = socket_place_of(&settings->listen, NO_GROUP),
        .file = socket_file_of(settings->listen.path, SOCK_SEQPACKET, S_IRUSR | S_IWUSR)};
    standard_descriptors_fill();
    int signals = watch_signals();
    gpupool_error *error = log_start(settings->log_format);
    if (!error)
        error = serve(settings, &entrance, signals);
    if (error)
        log_error("%s", error->message);
    int status = error ? EXIT_FAILURE : EXIT_SUCCESS;
    error_free(error);
    socket_file_close(&entrance.file);
    socket_place_leave(&entrance.place);
    log_stop();
    return status;
}

int main(int argc, char **argv)
{
    struct settings settings = {.keep = DEFAULT_KEEP};
    gpupool_error *error = parse(argc, argv, &settings);
    if (error) {
        (void)fputs("gpupool-vault: ", stderr);
        text_print_safely(stderr, error->message);
        (void)fputs("\nSee gpupool-vault --help.\n", stderr);
        error_free(error);
        return EXIT_USAGE;
    }
    if (settings.wants_manual)
        return manual_print(&manual, settings.generated);
    if (!settings.wants_version)
        return run(&settings);
    puts("gpupool-vault " PROJECT_VERSION);
    return EXIT_SUCCESS;
}
