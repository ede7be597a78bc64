#include "tests/fuzz/fuzz.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

void fuzz_fail(const char *file, int line, const char *property, const char *detail)
{
    (void)fprintf(stderr, "%s:%d: this does not hold: %s\n%s\n", file, line, property,
                  text_escaped(detail).text);
    abort();
}

struct input take_bytes(struct input *input, size_t most)
{
    struct input taken = {input->bytes, min_u64(input->left, most)};
    input->bytes += taken.left;
    input->left -= taken.left;
    return taken;
}

uint8_t take_byte(struct input *input)
{
    struct input taken = take_bytes(input, 1);
    return taken.left ? *taken.bytes : 0;
}

uint64_t take_u64(struct input *input)
{
    uint64_t value = 0;
    struct input taken = take_bytes(input, sizeof value);
    memcpy(&value, taken.bytes, taken.left);
    return value;
}

char *input_text(struct input input)
{
    char *text = strndup((const char *)input.bytes, input.left);
    REQUIRE(text);
    return text;
}

char *with_crlf(const char *prefix, const char *text)
{
    char *result = malloc(strlen(prefix) + 2 * strlen(text) + 1);
    REQUIRE(result);
    char *end = stpcpy(result, prefix);
    for (const char *at = text; *at; at++) {
        if (*at == '\r' && at[1] == '\n')
            at++;
        if (*at == '\r' || *at == '\n')
            end = stpcpy(end, "\r\n");
        else
            *end++ = *at;
    }
    *end = '\0';
    return result;
}

bool is_utf8(const char *text)
{
    json_t *decoded = json_string(text);
    bool is_valid = decoded != NULL;
    json_decref(decoded);
    return is_valid;
}
