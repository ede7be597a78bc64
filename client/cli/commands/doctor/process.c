#include "client/cli/commands/doctor/process.h"

#include <errno.h>
#include <openssl/pem.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "client/cli/support/strings.h"
#include "common/address.h"
#include "common/text.h"
#include "common/units.h"

enum { ENOUGH_DESCRIPTORS = 1024, EXPIRY_NOTICE_DAYS = 30 };

static const struct variable {
    const char *name;
    enum { SHOWN, HIDDEN, SECRET_FILE, CERTIFICATE_FILE } kind;
} variables[] = {
    {"GPUPOOL_SERVERS", HIDDEN}, /* Each server gets its own findings. */
    {"GPUPOOL_TIMEOUT", SHOWN},
    {"GPUPOOL_TTL", SHOWN},
    {"GPUPOOL_TRANSPORT", SHOWN},
    {"GPUPOOL_SPIN", SHOWN},
    {"GPUPOOL_LABELS", HIDDEN},
    {"GPUPOOL_LEASES", HIDDEN},
    {"GPUPOOL_VAULTS", HIDDEN},
    {"GPUPOOL_TOKEN", HIDDEN},
    {"GPUPOOL_TOKEN_FILE", SECRET_FILE},
    {"GPUPOOL_TLS_CA", CERTIFICATE_FILE},
    {"GPUPOOL_TLS_CERT", CERTIFICATE_FILE},
    {"GPUPOOL_TLS_KEY", SECRET_FILE},
    {"GPUPOOL_TLS_SERVER_NAME", SHOWN},
    {"GPUPOOL_INSECURE", SHOWN},
    {"CUDA_VISIBLE_DEVICES", SHOWN},
};

static void describe_system(struct findings *findings)
{
    struct utsname system = {0};
    uname(&system);
    add_finding(findings, "version", RESULT_OK, NULL, "gpupool %s on %s %s %s, as user %u",
                gpupool_version(), system.sysname, system.release, system.machine, geteuid());
}

/* ---- Settings ---- */

static void list_settings(struct findings *findings)
{
    char *list = NULL;
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i].name);
        if (value && variables[i].kind == SHOWN)
            text_join(&list, ", ", "%s=%s", variables[i].name, value);
        else if (value)
            text_join(&list, ", ", "%s", variables[i].name);
    }
    add_finding(findings, "settings", RESULT_OK, NULL, "%s", text_or(list, "no variable is set"));
    free(list);
}

/* The variable of which this name is a near miss, such as GPUPOOL_SERVER or GPUPOOL_TLS_CA_FILE.
 * Other unknown names are no fault: Kubernetes, for one, sets some for a service named gpupool. */
static const char *meant_by(const char *name)
{
    const char *meant = NULL;
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *known = variables[i].name;
        if (strcmp(name, known) == 0)
            return NULL;
        if (strlen(name) > strlen("GPUPOOL_") &&
            strncasecmp(name, known, min_u64(strlen(name), strlen(known))) == 0)
            meant = known;
    }
    return meant;
}

static void check_spelling(struct findings *findings)
{
    for (char **entry = environ; *entry; entry++) {
        char *name = or_exit(strndup(*entry, strcspn(*entry, "=")));
        const char *meant = meant_by(name);
        if (meant) {
            char *remedy = text_of("If you meant %s, rename it.", meant);
            add_finding(findings, "settings", RESULT_WARNING, remedy,
                        "%s is set, and gpupool ignores it", name);
            free(remedy);
        }
        free(name);
    }
}

/* Whether it is like user:password@host. An @ in the path of a socket means nothing. */
static bool has_login(const char *address)
{
    bool is_path =
        *address == '/' || *address == '.' || strncasecmp(address, "unix:", strlen("unix:")) == 0;
    return !is_path && strchr(address, '@');
}

/* This comes before connecting, since the library's error would quote the password. */
static bool check_servers(struct findings *findings, const struct options *options)
{
    char *servers = options_copy_servers(options), *rest = servers;
    bool are_good = true;
    for (char *item = address_next_in_list(&rest); item; item = address_next_in_list(&rest))
        if (has_login(item))
            are_good = false;
    free(servers);
    if (!are_good)
        add_finding(findings, "settings", RESULT_FAILED,
                    "Give HOST:PORT alone, and the token in GPUPOOL_TOKEN_FILE.",
                    "a server's address has a user or password in it");
    return are_good;
}

/* ---- Credentials ---- */

/* The whole days until it expires, rounded down. So it is negative as soon as it has expired. */
static int days_until_expiry(const X509 *certificate)
{
    int days = 0, seconds = 0;
    ASN1_TIME_diff(&days, &seconds, NULL, X509_get0_notAfter(certificate));
    if (seconds < 0)
        days--;
    return days;
}

/* A file of several certificates is a chain or a bundle, and the first need not be the one in use.
 * So only the last to expire is sure to matter. */
static void check_expiry(struct findings *findings, const char *name, const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    bool has_one = false;
    int days_left = 0;
    for (;;) {
        X509 *certificate = PEM_read_X509(file, NULL, NULL, "");
        if (!certificate)
            break;
        int days = days_until_expiry(certificate);
        if (!has_one || days > days_left)
            days_left = days;
        has_one = true;
        X509_free(certificate);
    }
    (void)fclose(file);

    if (!has_one || days_left >= EXPIRY_NOTICE_DAYS)
        return;
    const char *plural = days_left == 0 ? "" : "s";
    if (days_left < 0)
        add_finding(findings, "credentials", RESULT_WARNING, "Renew it.",
                    "the certificate of %s has expired", name);
    else
        add_finding(findings, "credentials", RESULT_WARNING, "Renew it before then.",
                    "the certificate of %s expires in under %d day%s", name, days_left + 1, plural);
}

static bool check_file(struct findings *findings, const struct variable *variable, const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0 || access(path, R_OK) != 0) {
        add_finding(
            findings, "credentials", RESULT_FAILED,
            "Set it to the file's path, not to its contents, and let this user read the file.",
            "%s names no file that can be read: %s", variable->name, strerror(errno));
        return false;
    }
    /* A pipe can be read only once, and the library needs to read it. */
    if (!S_ISREG(status.st_mode))
        return true;
    if (variable->kind == SECRET_FILE && status.st_mode & S_IROTH)
        add_finding(findings, "credentials", RESULT_WARNING,
                    "Unless its folder keeps other users out, run chmod o-r on it.",
                    "the mode of %s lets every user read it", path);
    if (variable->kind == CERTIFICATE_FILE)
        check_expiry(findings, variable->name, path);
    return true;
}

static bool check_files(struct findings *findings)
{
    bool are_good = true;
    for (const struct variable *one = variables; one < variables + COUNT_OF(variables); one++) {
        const char *path = text_from_environment(one->name);
        bool is_file = one->kind == SECRET_FILE || one->kind == CERTIFICATE_FILE;
        if (path && is_file && !check_file(findings, one, path))
            are_good = false;
    }
    return are_good;
}

/* ---- Limits ---- */

static void check_limits(struct findings *findings)
{
    struct rlimit descriptors = {0}, addresses = {0};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    getrlimit(RLIMIT_AS, &addresses);
    if (descriptors.rlim_cur < ENOUGH_DESCRIPTORS)
        add_finding(findings, "limits", RESULT_WARNING, "Raise ulimit -n to 1024 or more.",
                    "only %ju descriptors may be open, and each mapping keeps one",
                    (uintmax_t)descriptors.rlim_cur);
    else
        add_finding(findings, "limits", RESULT_OK, NULL,
                    "%ju descriptors, of which each mapping keeps one",
                    (uintmax_t)descriptors.rlim_cur);
    if (addresses.rlim_cur != RLIM_INFINITY)
        add_finding(
            findings, "limits", RESULT_WARNING,
            "Set ulimit -v to unlimited, and limit memory with a cgroup instead.",
            "addresses are limited to %s; every allocation takes its size in addresses, and CUDA "
            "takes many more",
            format_size(addresses.rlim_cur).text);
}

bool check_process(struct findings *findings, const struct options *options)
{
    describe_system(findings);
    list_settings(findings);
    check_spelling(findings);
    bool are_servers_good = check_servers(findings, options);
    bool are_files_good = check_files(findings);
    check_limits(findings);
    return are_servers_good && are_files_good;
}
