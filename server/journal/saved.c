#include "server/journal/saved.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/journal/checksums.h"

enum { MAX_UUID_BYTES = 63 };

static const size_t struct_bytes[RECORD_KINDS] = {
    [RECORD_DEVICE] = sizeof(struct stored_device),
    [RECORD_ACCOUNT] = sizeof(struct stored_account),
    [RECORD_RESERVATION] = sizeof(struct stored_reservation),
    [RECORD_LEASE] = sizeof(struct stored_lease),
    [RECORD_EXTENT] = sizeof(struct stored_extent),
    [RECORD_ALLOCATION] = sizeof(struct stored_allocation),
    [RECORD_HOLD] = sizeof(struct stored_hold),
    [RECORD_MAPPING] = sizeof(struct stored_mapping),
    [RECORD_NAME] = sizeof(struct stored_name),
    [RECORD_NAME_USE] = sizeof(struct stored_name_use),
    [RECORD_RECEIPT] = sizeof(struct stored_receipt),
    [RECORD_NAMESPACE] = sizeof(struct stored_namespace),
    [RECORD_ENTRY] = sizeof(struct stored_entry),
};

struct record_tail record_tail_of(struct saved_record record, size_t size)
{
    const char *bytes = record.bytes;
    return (struct record_tail){bytes + size, bytes + record.size, false};
}

const void *record_take_bytes(struct record_tail *tail, size_t size)
{
    if (size > (size_t)(tail->end - tail->next)) {
        tail->next = tail->end;
        tail->is_overrun = true;
        return NULL;
    }
    tail->next += size;
    return tail->next - size;
}

const char *record_take_text(struct record_tail *tail, size_t most_bytes)
{
    size_t length = strnlen(tail->next, (size_t)(tail->end - tail->next));
    const char *text = record_take_bytes(tail, length <= most_bytes ? length + 1 : SIZE_MAX);
    return text ? text : "";
}

static gpupool_error *read_header(int descriptor, struct journal_header *header)
{
    struct stat file;
    if (pread(descriptor, header, sizeof *header, 0) != sizeof *header ||
        memcmp(header->magic, JOURNAL_MAGIC, sizeof header->magic) != 0 || header->version == 0)
        return saved_damage("it does not begin as a journal does");
    if (header->version > JOURNAL_VERSION)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the journal is from a newer gpupoold: it has version %" PRIu64
                         ", and this one reads up to version %d",
                         header->version, JOURNAL_VERSION);
    if (header->abandoned == JOURNAL_ABANDONED)
        return error_new(STATUS_NOT_FOUND, "the last daemon could not keep its journal up");
    const struct commit *commit = &header->commits[header->published % 2];
    if (header->abandoned || commit->summary_bytes > MAX_SUMMARY_BYTES ||
        commit->checksum != commit_checksum(commit))
        return saved_damage("its header fails its checksum");
    if (fstat(descriptor, &file) != 0 || (uint64_t)file.st_size != JOURNAL_FILE_BYTES)
        return saved_damage("it has been cut short");
    return NULL;
}

static gpupool_error *add_record(struct saved *saved, const struct slot *slot, uint64_t slot_bytes)
{
    uint32_t kind = slot->kind_and_size >> SLOT_SIZE_BITS, size = slot_size(slot);
    if (sizeof *slot + size > slot_bytes || slot->checksum != slot_checksum(slot))
        return saved_damage("a record fails its checksum");
    if (kind >= RECORD_KINDS || size < struct_bytes[kind])
        return saved_damage("a record is of no known kind");
    struct saved_list *list = &saved->lists[kind];
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 16;
        struct saved_record *items = reallocarray(list->items, capacity, sizeof *items);
        if (!items)
            return error_no_memory();
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = (struct saved_record){slot->bytes, size};
    return NULL;
}

static gpupool_error *read_region(struct saved *saved, int descriptor,
                                  const struct journal_header *header, uint32_t size_class,
                                  uint64_t *checksum)
{
    uint32_t count = (uint32_t)header->slot_counts[size_class];
    uint64_t slot_bytes = slot_bytes_of(size_class), size = count * slot_bytes;
    if (header->slot_counts[size_class] != slot_count_word(count) || size > REGION_BYTES)
        return saved_damage("its header miscounts its slots");
    if (count == 0)
        return NULL;
    char *base = mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_POPULATE, descriptor,
                      (off_t)region_start(size_class));
    if (base == MAP_FAILED)
        return error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot map the journal: %s", strerror(errno));
    saved->mappings[size_class] = (struct iovec){base, size};

    uint64_t last_transaction = header->published / 2;
    for (uint64_t at = 0; at < size; at += slot_bytes) {
        const struct slot *slot = (const void *)(base + at);
        if (!stamp_is_visible(slot->stamp, last_transaction))
            continue;
        TRY(add_record(saved, slot, slot_bytes));
        *checksum += slot->checksum;
    }
    return NULL;
}

static gpupool_error *find_device(struct saved *saved)
{
    const struct saved_list *devices = &saved->lists[RECORD_DEVICE];
    if (devices->count != 1)
        return saved_damage("it is not of one device");
    struct record_tail tail = record_tail_of(devices->items[0], sizeof *saved->device);
    saved->device = devices->items[0].bytes;
    saved->uuid = record_take_text(&tail, MAX_UUID_BYTES);
    if (tail.is_overrun)
        return saved_damage("its device has no UUID");
    for (size_t heap = 0; heap < STORED_HEAPS; heap++)
        if (saved->device->layout_bytes[heap] > MAX_SAVED_BYTES)
            return saved_damage("its device has an impossible size");
    return NULL;
}

static gpupool_error *read_all(struct saved *saved, int descriptor)
{
    struct journal_header header;
    uint64_t checksum = 0;
    TRY(read_header(descriptor, &header));
    for (uint32_t size_class = 0; size_class < SLOT_CLASSES; size_class++)
        TRY(read_region(saved, descriptor, &header, size_class, &checksum));
    const struct commit *commit = &header.commits[header.published % 2];
    if (checksum != commit->records_checksum)
        return saved_damage("it lacks some records, or has too many");
    memcpy(&saved->summary, commit->summary, min_u64(commit->summary_bytes, sizeof saved->summary));
    return find_device(saved);
}

gpupool_error *saved_open(int descriptor, struct saved **out)
{
    struct saved *saved = calloc(1, sizeof *saved + SLOT_CLASSES * sizeof *saved->mappings);
    if (!saved)
        return error_no_memory();
    gpupool_error *error = read_all(saved, descriptor);
    if (error)
        saved_close(saved);
    else
        *out = saved;
    return error;
}

void saved_close(struct saved *saved)
{
    if (!saved)
        return;
    for (size_t i = 0; i < SLOT_CLASSES; i++)
        if (saved->mappings[i].iov_base)
            munmap(saved->mappings[i].iov_base, saved->mappings[i].iov_len);
    for (size_t kind = 0; kind < RECORD_KINDS; kind++)
        free(saved->lists[kind].items);
    free(saved);
}
