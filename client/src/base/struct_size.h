/* Reading and writing the caller's structs and buffers. A public struct starts with its size, which
 * may be that of an older or a newer header, and the library touches only that many bytes. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* Copies the caller's options, which may be NULL, over a zeroed struct of this library's size. */
gpupool_error *read_options(const void *options, void *out, size_t size);

/* Check a result's struct_size before the work, and write it after. */
gpupool_error *check_result(const void *result);
void write_result(void *result, const void *value, size_t size);

/* *size goes in as the buffer's and comes out as the size needed. False if the buffer is short. */
bool write_string(const char *text, char *buffer, size_t *size);
