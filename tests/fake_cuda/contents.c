/* Each page has a value, and its bytes are stored XORed with it. Untouched storage thus reads as
 * that value, and a write to part of a page changes nothing that the rest depends on. So processes
 * share a page without a lock, which one that is paused or killed would never give up. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/fake_cuda/fake.h"

#define PAGE_BYTES (32 * KIB)

struct page {
    uint8_t stored_value; /* XORed with GARBAGE, which a table of zeros therefore holds. */
    bool has_bytes;
};

struct contents {
    uint8_t *bytes;
    struct page *pages; /* They follow the bytes. NULL if those are the caller's host memory. */
    uint64_t size;
    bool is_shared;
};

uint64_t contents_storage_bytes(uint64_t size)
{
    size = round_up(size, PAGE_BYTES);
    return size + round_up(size / PAGE_BYTES * sizeof(struct page), HOST_PAGE_BYTES);
}

struct contents *contents_new(uint64_t size, int fd)
{
    uint64_t storage_bytes = contents_storage_bytes(size);
    uint8_t *bytes = mmap(NULL, storage_bytes, PROT_READ | PROT_WRITE,
                          fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    madvise(bytes, storage_bytes, MADV_NOHUGEPAGE);
    madvise(bytes, storage_bytes, MADV_DONTFORK);
    struct contents *contents = must_allocate(sizeof *contents);
    *contents = (struct contents){bytes, (struct page *)(bytes + round_up(size, PAGE_BYTES)), size,
                                  fd >= 0};
    return contents;
}

struct contents *contents_of_host(void *memory)
{
    struct contents *contents = must_allocate(sizeof *contents);
    contents->bytes = memory;
    return contents;
}

void contents_free(struct contents *contents)
{
    if (contents && contents->pages)
        munmap(contents->bytes, contents_storage_bytes(contents->size));
    free(contents);
}

static uint8_t value_of(const struct page *page)
{
    return page->stored_value ^ GARBAGE;
}

static bool is_uniform(const uint8_t *bytes, uint64_t size)
{
    return memcmp(bytes, bytes + 1, size - 1) == 0;
}

static void copy_xored(uint8_t *target, const uint8_t *source, uint8_t value, uint64_t size)
{
    if (value == 0) {
        memcpy(target, source, size);
        return;
    }
    for (uint64_t i = 0; i < size; i++)
        target[i] = source[i] ^ value;
}

static void make_uniform(struct contents *contents, uint64_t number, uint8_t value)
{
    if (contents->pages[number].has_bytes)
        madvise(contents->bytes + number * PAGE_BYTES, PAGE_BYTES,
                contents->is_shared ? MADV_REMOVE : MADV_DONTNEED);
    contents->pages[number] = (struct page){.stored_value = value ^ GARBAGE};
}

/* Not if shared: another process may be writing to the rest of the page. */
static void collapse_if_uniform(struct contents *contents, uint64_t number)
{
    const uint8_t *bytes = contents->bytes + number * PAGE_BYTES;
    if (!contents->is_shared && bytes[0] == bytes[PAGE_BYTES - 1] && is_uniform(bytes, PAGE_BYTES))
        make_uniform(contents, number, bytes[0] ^ value_of(&contents->pages[number]));
}

static uint64_t run_in_page(uint64_t offset, uint64_t size)
{
    return min_u64(size, PAGE_BYTES - offset % PAGE_BYTES);
}

static void fill_in_page(struct contents *contents, uint64_t offset, uint8_t value, uint64_t size)
{
    struct page *page = &contents->pages[offset / PAGE_BYTES];
    if (size == PAGE_BYTES) {
        make_uniform(contents, offset / PAGE_BYTES, value);
    } else if (page->has_bytes || value_of(page) != value) {
        page->has_bytes = true;
        memset(contents->bytes + offset, value ^ value_of(page), size);
        collapse_if_uniform(contents, offset / PAGE_BYTES);
    }
}

static void write_in_page(struct contents *contents, uint64_t offset, const uint8_t *source,
                          uint64_t size)
{
    struct page *page = &contents->pages[offset / PAGE_BYTES];
    if (is_uniform(source, size)) {
        fill_in_page(contents, offset, source[0], size);
        return;
    }
    page->has_bytes = true;
    if (size == PAGE_BYTES)
        page->stored_value = GARBAGE; /* A value of 0, with which copies are fastest. */
    copy_xored(contents->bytes + offset, source, value_of(page), size);
}

void contents_write(struct contents *contents, uint64_t offset, const void *source, uint64_t size)
{
    if (!contents->pages) {
        memmove(contents->bytes + offset, source, size);
        return;
    }
    for (uint64_t done = 0, run; done < size; done += run, offset += run) {
        run = run_in_page(offset, size - done);
        write_in_page(contents, offset, (const uint8_t *)source + done, run);
    }
}

void contents_read(const struct contents *contents, uint64_t offset, void *target, uint64_t size)
{
    if (!contents->pages) {
        memmove(target, contents->bytes + offset, size);
        return;
    }
    for (uint64_t done = 0, run; done < size; done += run, offset += run) {
        const struct page *page = &contents->pages[offset / PAGE_BYTES];
        run = run_in_page(offset, size - done);
        if (page->has_bytes)
            copy_xored((uint8_t *)target + done, contents->bytes + offset, value_of(page), run);
        else
            memset((uint8_t *)target + done, value_of(page), run);
    }
}

void contents_fill(struct contents *contents, uint64_t offset, uint8_t value, uint64_t size)
{
    if (!contents->pages) {
        memset(contents->bytes + offset, value, size);
        return;
    }
    for (uint64_t done = 0, run; done < size; done += run, offset += run) {
        run = run_in_page(offset, size - done);
        fill_in_page(contents, offset, value, run);
    }
}
