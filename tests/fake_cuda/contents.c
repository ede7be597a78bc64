#include <stdlib.h>
#include <string.h>

#include "tests/fake_cuda/fake.h"

#define PAGE_BYTES (32 * KIB)

/* A page has its own bytes, or else holds one value throughout. */
struct contents {
    size_t page_count;
    struct page {
        uint8_t *bytes;
        uint8_t value;
    } pages[];
};

struct contents *contents_new(uint64_t size, uint8_t value)
{
    size_t count = round_up(size, PAGE_BYTES) / PAGE_BYTES;
    struct contents *contents = must_allocate(sizeof *contents + count * sizeof(struct page));
    contents->page_count = count;
    for (size_t i = 0; i < count; i++)
        contents->pages[i].value = value;
    return contents;
}

void contents_free(struct contents *contents)
{
    for (size_t i = 0; i < contents->page_count; i++)
        free(contents->pages[i].bytes);
    free(contents);
}

static uint8_t *bytes_of(struct page *page)
{
    if (!page->bytes)
        page->bytes = memset(must_allocate(PAGE_BYTES), page->value, PAGE_BYTES);
    return page->bytes;
}

static void collapse_if_uniform(struct page *page)
{
    if (memcmp(page->bytes, page->bytes + 1, PAGE_BYTES - 1) != 0)
        return;
    uint8_t value = page->bytes[0];
    free(page->bytes);
    *page = (struct page){.value = value};
}

static uint64_t run_in_page(uint64_t offset, uint64_t size)
{
    return min_u64(size, PAGE_BYTES - offset % PAGE_BYTES);
}

void contents_write(struct contents *contents, uint64_t offset, const void *source, uint64_t size)
{
    for (uint64_t done = 0, run; done < size; done += run, offset += run) {
        struct page *page = &contents->pages[offset / PAGE_BYTES];
        run = run_in_page(offset, size - done);
        memcpy(bytes_of(page) + offset % PAGE_BYTES, (const char *)source + done, run);
        collapse_if_uniform(page);
    }
}

void contents_read(const struct contents *contents, uint64_t offset, void *target, uint64_t size)
{
    for (uint64_t done = 0, run; done < size; done += run, offset += run) {
        const struct page *page = &contents->pages[offset / PAGE_BYTES];
        run = run_in_page(offset, size - done);
        if (page->bytes)
            memcpy((char *)target + done, page->bytes + offset % PAGE_BYTES, run);
        else
            memset((char *)target + done, page->value, run);
    }
}

void contents_fill(struct contents *contents, uint64_t offset, uint8_t value, uint64_t size)
{
    for (uint64_t done = 0, run; done < size; done += run, offset += run) {
        struct page *page = &contents->pages[offset / PAGE_BYTES];
        run = run_in_page(offset, size - done);
        if (run == PAGE_BYTES) {
            free(page->bytes);
            *page = (struct page){.value = value};
        } else if (page->bytes || page->value != value) {
            memset(bytes_of(page) + offset % PAGE_BYTES, value, run);
            collapse_if_uniform(page);
        }
    }
}
