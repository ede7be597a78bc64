#include "common/rpc/credentials.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file_stamp.h"
#include "common/openssl_check.h"
#include "common/text.h"

#define MAX_FILE_BYTES (4 * MIB)

struct credential_file {
    char *path; /* Absolute, since the program may change its folder, and with its links kept. */
    struct file_stamp stamp; /* From when it was last read. */
};

struct credentials {
    struct credential_settings settings;
    char server_name[256];
    bool has_token;

    pthread_mutex_t lock; /* Guards the rest, once other threads can see the credentials. */
    struct credential_file token_file, ca_file, cert_file, key_file;
    char token[MAX_TOKEN_BYTES + 1];
    struct pems pems;
};

static void free_secret(char *text)
{
    if (text)
        explicit_bzero(text, strlen(text));
    free(text);
}

void pems_clear(struct pems *pems)
{
    free(pems->ca);
    free(pems->cert);
    free_secret(pems->key);
    *pems = (struct pems){0};
}

/* Since the last time that this was asked. Only a regular file can be read twice. */
static bool has_changed(struct credential_file *file)
{
    struct stat status;
    if (!file->path || stat(file->path, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    struct file_stamp before = file->stamp;
    file->stamp = file_stamp_of(&status);
    return !file_stamp_equals(before, file->stamp);
}

static gpupool_error *set_path(struct credential_file *file, const char *path)
{
    if (!path)
        return NULL;
    char *folder = NULL;
    if (*path != '/')
        folder = getcwd(NULL, 0);
    if (!folder)
        file->path = strdup(path);
    else if (asprintf(&file->path, "%s/%s", folder, path) < 0)
        file->path = NULL;
    free(folder);
    if (!file->path)
        return error_no_memory();
    (void)has_changed(file);
    return NULL;
}

/* The text is NULL on failure. A file that could not be read counts as changed the next time. */
static gpupool_error *read_text(struct credential_file *file, enum status status, char **out)
{
    char *text = malloc(MAX_FILE_BYTES + 1);
    FILE *stream = NULL;
    size_t size = 0;
    if (text)
        stream = fopen(file->path, "re");
    if (stream)
        size = fread(text, 1, MAX_FILE_BYTES + 1, stream);

    gpupool_error *error = NULL;
    *out = NULL;
    if (!stream || ferror(stream)) {
        error = error_new(status, "cannot read it (%m)");
        file->stamp = (struct file_stamp){0};
    } else if (size > MAX_FILE_BYTES || memchr(text, '\0', size)) {
        error = error_new(status, "it is too large, or not UTF-8 text");
    } else {
        *out = strndup(text, size);
        if (!*out)
            error = error_no_memory();
    }
    if (stream)
        (void)fclose(stream);
    if (text)
        explicit_bzero(text, size);
    free(text);
    return error;
}

/* gRPC would print a value that it cannot send, so it must never see one. This cuts up `text`. */
static gpupool_error *take_token(char *text, char out[MAX_TOKEN_BYTES + 1])
{
    text = text_trim(text_skip_byte_order_mark(text));
    if (!*text)
        return error_new(STATUS_INVALID_ARGUMENT, "it is empty");
    if (strlen(text) > MAX_TOKEN_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT, "it is longer than %d bytes", MAX_TOKEN_BYTES);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (*at <= ' ' || *at > '~')
            return error_new(STATUS_INVALID_ARGUMENT,
                             "it must be one word of printable ASCII, on one line");
    text_copy(out, MAX_TOKEN_BYTES + 1, text);
    return NULL;
}

gpupool_error *token_read(const char *text, char out[MAX_TOKEN_BYTES + 1])
{
    char *copy = strdup(text);
    gpupool_error *error = copy ? take_token(copy, out) : error_no_memory();
    free_secret(copy);
    return error_wrap(error, "the token");
}

static gpupool_error *load_token(struct credentials *credentials)
{
    char *text = NULL;
    gpupool_error *error = read_text(&credentials->token_file, STATUS_INVALID_ARGUMENT, &text);
    if (text)
        error = take_token(text, credentials->token);
    free_secret(text);
    return error_wrap(error, "the token file %s", credentials->token_file.path);
}

static X509 *parse_certificate(const char *text)
{
    BIO *source = BIO_new_mem_buf(text, -1);
    if (!source)
        return NULL;
    X509 *certificate = PEM_read_bio_X509(source, NULL, NULL, "");
    BIO_free(source);
    return certificate;
}

/* The empty passphrase keeps OpenSSL from asking for one on the terminal. */
static EVP_PKEY *parse_key(const char *text)
{
    BIO *source = BIO_new_mem_buf(text, -1);
    if (!source)
        return NULL;
    EVP_PKEY *key = PEM_read_bio_PrivateKey(source, NULL, NULL, "");
    BIO_free(source);
    return key;
}

static gpupool_error *read_certificate(struct credential_file *file, const char *role,
                                       char **out_text, X509 **out)
{
    gpupool_error *error = read_text(file, STATUS_TLS_FAILED, out_text);
    if (!error)
        *out = parse_certificate(*out_text);
    if (!error && !*out)
        error = error_new(STATUS_TLS_FAILED, "it holds no PEM certificate");
    return error_wrap(error, "the %s file %s", role, file->path);
}

static gpupool_error *read_key(struct credentials *credentials, const X509 *certificate,
                               char **out_text)
{
    EVP_PKEY *key = NULL;
    gpupool_error *error = read_text(&credentials->key_file, STATUS_TLS_FAILED, out_text);
    if (!error)
        key = parse_key(*out_text);
    if (!error && !key)
        error = error_new(STATUS_TLS_FAILED, "it holds no PEM private key without a passphrase");
    if (!error && X509_check_private_key(certificate, key) != 1)
        error = error_new(STATUS_TLS_FAILED, "it does not match the certificate in %s",
                          credentials->cert_file.path);
    EVP_PKEY_free(key);
    return error_wrap(error, "the key file %s", credentials->key_file.path);
}

/* gRPC's own word for any fault in these files is "empty address list". */
static gpupool_error *load_pems(struct credentials *credentials)
{
    struct pems fresh = {.version = credentials->pems.version + 1};
    X509 *authority = NULL, *own = NULL;
    ERR_set_mark();
    gpupool_error *error = read_certificate(&credentials->ca_file, "CA", &fresh.ca, &authority);
    if (!error && credentials->cert_file.path)
        error = read_certificate(&credentials->cert_file, "certificate", &fresh.cert, &own);
    if (!error && own)
        error = read_key(credentials, own, &fresh.key);
    ERR_pop_to_mark();
    X509_free(authority);
    X509_free(own);
    if (error) {
        pems_clear(&fresh);
        return error;
    }
    pems_clear(&credentials->pems);
    credentials->pems = fresh;
    return NULL;
}

static gpupool_error *check_settings(const struct credential_settings *settings)
{
    if (settings->token && settings->token_file)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "give a token (GPUPOOL_TOKEN) or its file (GPUPOOL_TOKEN_FILE), not both");
    if (!settings->cert_file != !settings->key_file)
        return error_new(STATUS_INVALID_ARGUMENT, "a client certificate (GPUPOOL_TLS_CERT) and its "
                                                  "key (GPUPOOL_TLS_KEY) go together");
    if (!settings->ca_file && (settings->cert_file || settings->server_name))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a %s is given, but no CA (GPUPOOL_TLS_CA), so TLS would not be used",
                         settings->cert_file ? "client certificate" : "TLS server name");
    return NULL;
}

static gpupool_error *configure(struct credentials *credentials,
                                const struct credential_settings *given)
{
    TRY(check_settings(given));
    TRY(set_path(&credentials->token_file, given->token_file));
    TRY(set_path(&credentials->ca_file, given->ca_file));
    TRY(set_path(&credentials->cert_file, given->cert_file));
    TRY(set_path(&credentials->key_file, given->key_file));
    if (given->server_name) {
        struct address named;
        TRY(error_wrap(address_parse(given->server_name, &named), "the TLS server name"));
        if (address_is_unix(&named))
            return error_new(STATUS_INVALID_ARGUMENT, "the TLS server name must be a host's");
        text_copy(credentials->server_name, sizeof credentials->server_name, named.host);
    }
    credentials->has_token = given->token || given->token_file;
    credentials->settings = (struct credential_settings){
        .token_file = credentials->token_file.path,
        .ca_file = credentials->ca_file.path,
        .cert_file = credentials->cert_file.path,
        .key_file = credentials->key_file.path,
        .server_name = given->server_name ? credentials->server_name : NULL,
        .is_insecure = given->is_insecure,
    };
    if (given->ca_file) {
        /* Or OpenSSL could shut down before an exit handler of the program needs a connection. */
        (void)OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
        if (!openssl_offers_tls())
            return error_new(STATUS_TLS_FAILED, OPENSSL_HAS_NO_TLS);
        TRY(load_pems(credentials));
    }
    if (given->token_file)
        return load_token(credentials);
    if (!given->token)
        return NULL;
    return token_read(given->token, credentials->token);
}

gpupool_error *credentials_new(const struct credential_settings *settings, struct credentials **out)
{
    struct credentials *credentials = calloc(1, sizeof *credentials);
    if (!credentials)
        return error_no_memory();
    pthread_mutex_init(&credentials->lock, NULL);
    gpupool_error *error = configure(credentials, settings);
    if (error)
        credentials_free(credentials);
    else
        *out = credentials;
    return error;
}

void credentials_free(struct credentials *credentials)
{
    if (!credentials)
        return;
    free(credentials->token_file.path);
    free(credentials->ca_file.path);
    free(credentials->cert_file.path);
    free(credentials->key_file.path);
    pems_clear(&credentials->pems);
    explicit_bzero(credentials->token, sizeof credentials->token);
    pthread_mutex_destroy(&credentials->lock);
    free(credentials);
}

const struct credential_settings *credentials_settings(const struct credentials *credentials)
{
    return &credentials->settings;
}

bool credentials_use_tls(const struct credentials *credentials, const struct address *address)
{
    return credentials->settings.ca_file && !address_is_unix(address);
}

gpupool_error *credentials_check_exposure(const struct credentials *credentials,
                                          const struct address *address)
{
    if (!credentials->has_token || credentials->settings.is_insecure ||
        credentials_use_tls(credentials, address) || address_is_local(address))
        return NULL;
    return error_new(STATUS_INVALID_ARGUMENT,
                     "%s: the token would cross the network in clear text; give the server's CA "
                     "(GPUPOOL_TLS_CA), or allow it with GPUPOOL_INSECURE=1",
                     address->text);
}

bool credentials_copy_token(struct credentials *credentials, char out[MAX_TOKEN_BYTES + 1])
{
    if (!credentials->has_token)
        return false;
    pthread_mutex_lock(&credentials->lock);
    if (has_changed(&credentials->token_file))
        error_free(load_token(credentials));
    text_copy(out, MAX_TOKEN_BYTES + 1, credentials->token);
    pthread_mutex_unlock(&credentials->lock);
    return true;
}

static void refresh_pems(struct credentials *credentials)
{
    INVARIANT(holds_mutex(&credentials->lock));
    /* Each file is asked, so that each stamp is brought up to date. */
    bool has_new_ca = has_changed(&credentials->ca_file);
    bool has_new_cert = has_changed(&credentials->cert_file);
    bool has_new_key = has_changed(&credentials->key_file);
    if (has_new_ca || has_new_cert || has_new_key)
        error_free(load_pems(credentials));
}

uint64_t credentials_pem_version(struct credentials *credentials)
{
    pthread_mutex_lock(&credentials->lock);
    refresh_pems(credentials);
    uint64_t version = credentials->pems.version;
    pthread_mutex_unlock(&credentials->lock);
    return version;
}

static char *copy_text(const char *text)
{
    if (!text)
        return NULL;
    return strdup(text);
}

bool credentials_copy_pems(struct credentials *credentials, struct pems *out)
{
    pthread_mutex_lock(&credentials->lock);
    refresh_pems(credentials);
    const struct pems *pems = &credentials->pems;
    *out = (struct pems){copy_text(pems->ca), copy_text(pems->cert), copy_text(pems->key),
                         pems->version};
    bool is_whole = out->ca && (!pems->cert || (out->cert && out->key));
    pthread_mutex_unlock(&credentials->lock);
    return is_whole;
}
