/* Counts and labels of blocks, by any address inside them. */
#include <stdlib.h>

#include "client/src/api/enter.h"
#include "client/src/base/struct_size.h"
#include "client/src/memory/allocate.h"
#include "common/text.h"

gpupool_error *gpupool_increment(gpupool_client *client, const void *pointer)
{
    ENTER(client, true);
    if (!pointer)
        return NULL;
    struct block *block = NULL;
    client_lock(client);
    gpupool_error *error = pointers_require_inside(&client->pointers, pointer, &block);
    if (!error)
        block->count++;
    client_unlock(client);
    return error;
}

gpupool_error *gpupool_decrement(gpupool_client *client, const void *pointer)
{
    ENTER(client, true);
    return decrement_block(client, pointer, ANYWHERE_IN_BLOCK);
}

size_t gpupool_count(gpupool_client *client, const void *pointer)
{
    if (!client || rpc_is_forked())
        return 0;
    client_lock(client);
    const struct block *block = pointers_find(&client->pointers, pointer);
    size_t count = block ? block->count : 0;
    client_unlock(client);
    return count;
}

gpupool_error *gpupool_query_label(gpupool_client *client, const void *pointer, char *buffer,
                                   size_t *size)
{
    ENTER(client, size);
    struct block *block = NULL;
    client_lock(client);
    gpupool_error *error = pointers_require_inside(&client->pointers, pointer, &block);
    if (!error && !write_string(block->label, buffer, size))
        error = error_new(STATUS_BUFFER_TOO_SMALL, "the label needs %zu bytes", *size);
    client_unlock(client);
    return error;
}

static void print_quoted(const char *text, FILE *stream)
{
    char guarded[2 * MAX_LABEL_BYTES + 1];
    size_t length = 0;
    for (; *text && length + 2 < sizeof guarded; text++) {
        if (*text == '"' || *text == '\\')
            guarded[length++] = '\\';
        guarded[length++] = *text;
    }
    guarded[length] = '\0';
    (void)fputc('"', stream);
    text_print_safely(stream, guarded);
    (void)fputc('"', stream);
}

static void print_block(const struct block *block, FILE *stream)
{
    uint64_t element_size = max_u64(block->element_size, 1);
    print_quoted(block->label, stream);
    (void)fputs(" type=", stream);
    print_quoted(*block->element_type ? block->element_type : "byte", stream);
    (void)fprintf(stream,
                  " element_size=%" PRIu64 " elements=%" PRIu64 " range=[0x%" PRIx64 ",0x%" PRIx64
                  ") count=%zu\n",
                  element_size, block->size_bytes / element_size, block->addresses->start,
                  block->addresses->start + block->size_bytes, block->count);
}

enum { LINES_AT_A_TIME = 256 };

/* A few lines at a time are made under the lock and written without it, so that a slow stream
 * cannot hold up the renewals. */
gpupool_error *gpupool_print_memory_view(gpupool_client *client, FILE *stream)
{
    ENTER(client, stream);
    for (uint64_t address = 1; address;) {
        char *text = NULL;
        size_t size = 0;
        FILE *lines = open_memstream(&text, &size);
        if (!lines)
            return error_no_memory();
        client_lock(client);
        const struct block *block = pointers_from(&client->pointers, address);
        for (int i = 0; block && i < LINES_AT_A_TIME; i++) {
            print_block(block, lines);
            block = pointers_from(&client->pointers, block->addresses->start + 1);
        }
        address = block ? block->addresses->start : 0;
        client_unlock(client);
        bool is_written =
            fclose(lines) == 0 && fwrite(text, 1, size, stream) == size && fflush(stream) == 0;
        free(text);
        if (!is_written)
            return error_new(STATUS_INTERNAL, "cannot write the memory view");
    }
    return NULL;
}
