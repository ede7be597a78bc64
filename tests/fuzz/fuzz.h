/* What every fuzz target has: an input to take choices from, and a way to fail. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* Each target defines it. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

_Noreturn void fuzz_fail(const char *file, int line, const char *property, const char *detail);

#define REQUIRE_OF(detail, property) \
    ((property) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #property, detail))
#define REQUIRE(property) REQUIRE_OF("", property)
#define REQUIRE_OK(call) \
    do { \
        const gpupool_error *failure = (call); \
        REQUIRE_OF(failure->message, !failure); \
    } while (0)

/* Past its end it gives zeros, so 0 should stand for the most ordinary choice. */
struct input {
    const uint8_t *bytes;
    size_t left;
};

uint8_t take_byte(struct input *input);
uint64_t take_u64(struct input *input);
/* Up to `most` bytes, in place. */
struct input take_bytes(struct input *input, size_t most);
#define TAKE_ONE_OF(input, array) (array)[take_byte(input) % COUNT_OF(array)]

/* The bytes up to the first NUL, as a string from malloc. */
char *input_text(struct input input);
/* From malloc: the prefix, and the text with every line ended by CRLF. */
char *with_crlf(const char *prefix, const char *text);

bool is_utf8(const char *text);
