/* SHA-256 that cannot fail. */
#pragma once

#include <openssl/sha.h>
#include <stdint.h>

/* Not OpenSSL 3's SHA256(), which looks the algorithm up each time and fails without memory. */
static inline void sha256(const void *bytes, size_t size, uint8_t out[SHA256_DIGEST_LENGTH])
{
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, bytes, size);
    SHA256_Final(out, &context);
}
