#include "client/cli/support/new_token.h"

#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/support/openssl_error.h"

/* A scanner for leaked secrets can recognise a token by this. */
#define TOKEN_PREFIX "gpupool_"

enum { TOKEN_BYTES = 32 };

static void write_hex(char *out, const uint8_t *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        (void)sprintf(out + 2 * i, "%02x", bytes[i]);
}

gpupool_error *token_make(struct token *out)
{
    uint8_t secret[TOKEN_BYTES], hash[SHA256_DIGEST_LENGTH];
    if (RAND_priv_bytes(secret, sizeof secret) != 1)
        return openssl_error("make a token");
    write_hex(stpcpy(out->text, TOKEN_PREFIX), secret, sizeof secret);
    if (!SHA256((const uint8_t *)out->text, strlen(out->text), hash))
        return openssl_error("hash the token");
    write_hex(out->sha256, hash, sizeof hash);
    return NULL;
}
