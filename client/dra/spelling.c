#include "client/dra/spelling.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/limits.h"

#define DIGITS "0123456789"
#define LABEL_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyz-"

static const char *const binary_units[] = {"", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"};
static const char *const decimal_units[] = {"", "k", "M", "G", "T", "P", "E"};

bool is_uid(const char *text)
{
    static const char shape[UID_BYTES] = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    if (!text || strlen(text) != strlen(shape))
        return false;
    for (size_t i = 0; shape[i]; i++)
        if (!strchr(shape[i] == '-' ? "-" : DIGITS "abcdef", text[i]))
            return false;
    return true;
}

/* 0 unless the text starts with a label. */
static size_t label_length(const char *text)
{
    size_t length = strspn(text, LABEL_CHARACTERS);
    return length && text[0] != '-' && text[length - 1] != '-' ? length : 0;
}

bool is_dns_label(const char *text)
{
    return is_dns_subdomain(text) && strlen(text) < LABEL_BYTES && !strchr(text, '.');
}

bool is_dns_subdomain(const char *text)
{
    if (!text || strlen(text) >= SUBDOMAIN_BYTES)
        return false;
    for (size_t length; (length = label_length(text)); text += length + 1)
        if (text[length] != '.')
            return text[length] == '\0';
    return false;
}

struct label device_label(const char *uuid)
{
    struct label label = {""};
    for (size_t i = 0; uuid[i] && i + 1 < sizeof label.text; i++)
        label.text[i] = (char)tolower((unsigned char)uuid[i]);
    return label;
}

/* The suffix stands for `base` to the power of `exponent`. */
static bool read_suffix(const char *suffix, uint64_t *base, uint64_t *exponent)
{
    for (*exponent = 0; *exponent < COUNT_OF(binary_units); ++*exponent) {
        *base = strcmp(suffix, binary_units[*exponent]) == 0 ? KIB : 1000;
        if (*base == KIB || strcmp(suffix, decimal_units[*exponent]) == 0)
            return true;
    }
    *base = 10;
    return *suffix == 'e' && !suffix[1 + strspn(suffix + 1, DIGITS)] &&
           parse_u64(suffix + 1, exponent);
}

bool quantity_parse(const char *text, uint64_t *out_bytes)
{
    uint64_t bytes = 0, base, exponent;
    for (; text && isdigit((unsigned char)*text) && bytes <= MAX_SIZE_BYTES / 10; text++)
        bytes = 10 * bytes + (uint64_t)(*text - '0');
    if (bytes == 0 || bytes > MAX_SIZE_BYTES || !read_suffix(text, &base, &exponent))
        return false;
    for (; exponent > 0; exponent--) {
        if (bytes > MAX_SIZE_BYTES / base)
            return false;
        bytes *= base;
    }
    *out_bytes = bytes;
    return true;
}

struct formatted quantity_format(uint64_t bytes)
{
    struct formatted result;
    size_t unit = 0;
    for (; bytes && bytes % KIB == 0; bytes /= KIB)
        unit++;
    (void)snprintf(result.text, sizeof result.text, "%" PRIu64 "%s", bytes, binary_units[unit]);
    return result;
}
