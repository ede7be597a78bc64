/* A module for "hosts: fake" in nsswitch.conf, which knows names that neither DNS nor /etc/hosts
 * does. gpubox.local is ::1 and 127.0.0.2. A look-up of hung*.local never ends. */
#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <nss.h>
#include <string.h>
#include <unistd.h>

__attribute__((visibility("default"))) enum nss_status
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): glibc's name. */
_nss_fake_gethostbyname4_r(const char *name, struct gaih_addrtuple **out, char *buffer, size_t size,
                           int *out_errno, int *out_h_errno, int32_t *out_ttl);

// NOLINTBEGIN(readability-non-const-parameter): the signature is glibc's.
enum nss_status _nss_fake_gethostbyname4_r(const char *name, struct gaih_addrtuple **out,
                                           char *buffer, size_t size, int *out_errno,
                                           int *out_h_errno, int32_t *out_ttl)
{
    (void)out_ttl;
    while (strncmp(name, "hung", strlen("hung")) == 0)
        pause();
    struct gaih_addrtuple *found = (struct gaih_addrtuple *)(void *)buffer;
    if (strcmp(name, "gpubox.local") != 0 || size < 2 * sizeof *found) {
        *out_errno = ENOENT;
        *out_h_errno = HOST_NOT_FOUND;
        return NSS_STATUS_NOTFOUND;
    }
    found[0] = (struct gaih_addrtuple){.next = &found[1], .family = AF_INET6};
    found[1] = (struct gaih_addrtuple){.family = AF_INET};
    inet_pton(AF_INET6, "::1", found[0].addr);
    inet_pton(AF_INET, "127.0.0.2", found[1].addr);
    *out = found;
    return NSS_STATUS_SUCCESS;
}
// NOLINTEND(readability-non-const-parameter)
