/* A client that does what each line of its input says: a verb, then KEY=VALUE words. It answers
 * with a line of tab-separated fields for each item, and a last one that has the status. */
#include "tests/programs/scenario.h"

enum { MOST_LEASES = 64, MOST_WORDS = 16 };

static gpupool_lease *leases[MOST_LEASES];
static size_t lease_count;
static char *words[MOST_WORDS];

static const char *text(const char *key)
{
    for (char **word = words + 1; *word; word++)
        if (strncmp(*word, key, strlen(key)) == 0 && (*word)[strlen(key)] == '=')
            return *word + strlen(key) + 1;
    return NULL;
}

static uint64_t number(const char *key)
{
    const char *value = text(key);
    return value ? strtoull(value, NULL, 10) : 0;
}

static void print_status(const char *subject, const gpupool_error *error)
{
    printf("%s\t%s\t%s", subject, gpupool_status_name(gpupool_error_status(error)),
           gpupool_error_message(error));
}

static gpupool_error *do_connect(void)
{
    gpupool_options options = {.struct_size = sizeof options,
                               .token = text("token"),
                               .token_file = text("token_file"),
                               .tls_ca = text("tls_ca"),
                               .tls_cert = text("tls_cert"),
                               .tls_key = text("tls_key"),
                               .tls_server_name = text("tls_server_name"),
                               .timeout_ms = number("timeout_ms"),
                               .insecure = number("insecure")};
    gpupool_disconnect(client);
    client = NULL;
    lease_count = 0;
    return gpupool_connect(text("servers"), &options, &client);
}

static int print_server(const gpupool_server_info *server, void *context)
{
    (void)context;
    print_status(server->server, server->error);
    printf("\t%" PRIu64 "\t", server->local);
    for (size_t i = 0; i < server->device_count; i++)
        printf("%zu ", server->devices[i]->device);
    putchar('\n');
    return 0;
}

static gpupool_error *do_servers(void)
{
    return gpupool_list_servers(client, print_server, NULL);
}

static int print_health(const gpupool_health_info *health, void *context)
{
    (void)context;
    print_status(health->server, health->error);
    putchar('\n');
    return 0;
}

static gpupool_error *do_health(void)
{
    return gpupool_list_health(client, print_health, NULL);
}

static gpupool_error *do_server_count(void)
{
    printf("%zu\n", gpupool_server_count(client));
    return NULL;
}

static gpupool_error *do_device_count(void)
{
    size_t count = 0;
    gpupool_error *error = gpupool_device_count(client, &count);
    printf("%zu\n", count);
    return error;
}

static gpupool_fit_options fit_options(void)
{
    return (gpupool_fit_options){.struct_size = sizeof(gpupool_fit_options),
                                 .compute_capability_major = (int32_t)number("major"),
                                 .compute_capability_minor = (int32_t)number("minor"),
                                 .needs_bf16 = (uint32_t)number("bf16"),
                                 .needs_fp8 = (uint32_t)number("fp8"),
                                 .name = text("name"),
                                 .device = text("device"),
                                 .tenant = text("tenant"),
                                 .count = number("count"),
                                 .same_host = (uint32_t)number("same_host"),
                                 .local = (uint32_t)number("local")};
}

static int print_fit(const gpupool_fit_info *fit, void *context)
{
    (void)context;
    print_status(fit->server->server, fit->server->error);
    if (fit->device)
        printf("\t%zu\t%" PRIu64, fit->device->device, fit->room_bytes);
    putchar('\n');
    return 0;
}

static gpupool_error *do_fit(void)
{
    gpupool_fit_options options = fit_options();
    return gpupool_list_fits(client, number("size"), &options, print_fit, NULL);
}

static gpupool_error *do_reserve(void)
{
    gpupool_fit_options options = fit_options();
    size_t count = max_u64(options.count, 1);
    CHECK(lease_count + count <= MOST_LEASES);
    gpupool_error *error =
        gpupool_reserve(client, number("size"), &options, NULL, &leases[lease_count]);
    for (size_t i = 0; !error && i < count; i++)
        printf("%zu\n", gpupool_lease_device(leases[lease_count++]));
    return error;
}

static gpupool_error *do_lease(void)
{
    CHECK(lease_count < MOST_LEASES);
    gpupool_error *error =
        gpupool_lease_acquire(client, number("device"), NULL, &leases[lease_count]);
    lease_count += !error;
    return error;
}

/* A round trip of bytes on each lease. */
static gpupool_error *do_use(void)
{
    gpupool_error *error = NULL;
    for (size_t i = 0; i < lease_count && !error; i++) {
        void *block = NULL;
        if ((error = gpupool_alloc(leases[i], sizeof i, NULL, &block)))
            break;
        if (!(error = gpupool_write(client, block, &i, sizeof i)))
            CHECK(device_holds(block, &i, sizeof i));
        OK(gpupool_free(client, block));
    }
    return error;
}

static void *stored;

/* A block of the last lease, whose bytes `load` compares. */
static gpupool_error *do_store(void)
{
    gpupool_error *error = gpupool_alloc(leases[lease_count - 1], sizeof stored, NULL, &stored);
    return error ? error : gpupool_write(client, stored, &stored, sizeof stored);
}

static gpupool_error *do_load(void)
{
    void *bytes = NULL;
    gpupool_error *error = gpupool_read(client, &bytes, stored, sizeof bytes);
    CHECK(error || bytes == stored);
    return error;
}

static gpupool_error *do_release(void)
{
    while (lease_count)
        OK(gpupool_lease_release(leases[--lease_count]));
    return NULL;
}

static const struct {
    const char *name;
    gpupool_error *(*run)(void);
} verbs[] = {
    {"connect", do_connect},
    {"servers", do_servers},
    {"health", do_health},
    {"server_count", do_server_count},
    {"device_count", do_device_count},
    {"fit", do_fit},
    {"reserve", do_reserve},
    {"lease", do_lease},
    {"use", do_use},
    {"store", do_store},
    {"load", do_load},
    {"release", do_release},
};

SCENARIO(puppet)
{
    for (char line[16384]; fgets(line, sizeof line, stdin);) {
        char *rest = line;
        for (size_t i = 0; i < MOST_WORDS - 1; i++)
            words[i] = strsep(&rest, "\t\n");
        size_t verb = 0;
        while (strcmp(verbs[verb].name, words[0]) != 0)
            CHECK(++verb < COUNT_OF(verbs));
        gpupool_error *error = verbs[verb].run();
        print_status(".", error);
        putchar('\n');
        (void)fflush(stdout);
        gpupool_error_free(error);
    }
}
