/* Who a client is, and whom it trusts. Files are read again when they change; while one is missing
 * or unusable, as in the middle of a rotation, the last good contents stay in force. */
#pragma once

#include "common/address.h"
#include "common/limits.h"

/* NULL is none. */
struct credential_settings {
    const char *token, *token_file;
    const char *ca_file, *cert_file, *key_file;
    const char *server_name;
    bool is_insecure; /* The token may go beyond loopback in clear text. */
};

struct credentials;
gpupool_error *credentials_new(const struct credential_settings *settings,
                               struct credentials **out);
void credentials_free(struct credentials *credentials);

/* All but the token. */
const struct credential_settings *credentials_settings(const struct credentials *credentials);

bool credentials_use_tls(const struct credentials *credentials, const struct address *address);

/* Fails if the token would reach that address in clear text over a network. */
gpupool_error *credentials_check_exposure(const struct credentials *credentials,
                                          const struct address *address);

/* False without a token. */
bool credentials_copy_token(struct credentials *credentials, char out[MAX_TOKEN_BYTES + 1]);

/* PEM texts. Without a client certificate, the last two are NULL. */
struct pems {
    char *ca, *cert, *key;
    uint64_t version; /* From 1. */
};

/* The version that a copy would have now. */
uint64_t credentials_pem_version(struct credentials *credentials);

/* False without memory. The caller clears them either way. */
bool credentials_copy_pems(struct credentials *credentials, struct pems *out);
void pems_clear(struct pems *pems);

/* A token as it is sent, from one as it was typed. */
gpupool_error *token_read(const char *text, char out[MAX_TOKEN_BYTES + 1]);
