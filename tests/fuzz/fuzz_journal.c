/* Journals whose checksums pass, but whose records may say anything. The input edits the records of
 * a sound one, which the real writer then writes. A restore must refuse that, or else give a sound
 * ledger whose own journal can be restored in turn. */
#include <string.h>
#include <unistd.h>

#include "server/core/restore/restore.h"
#include "server/trust/guest_list.h"
#include "tests/fuzz/rich_journal.h"

/* The tables of a larger pool would take too long to check. */
#define MAX_TRIED_LAYOUT_BYTES (4 * GIB)

/* What the new daemon finds besides the journal. */
static struct surroundings {
    uint64_t heap_bytes[HEAP_COUNT];
    uint64_t missing_keys; /* As bits. */
    bool is_unchanged;
} surroundings;

static struct drafts drafts;
static struct ledger ledger;
static struct tenant tenants[RICH_TENANTS]; /* The last also stands for any other name. */

/* ---- Edits ---- */

static uint64_t *take_word(struct input *input)
{
    size_t index = take_byte(input) % (drafts.count + 1), word = take_byte(input);
    if (index == drafts.count)
        return (uint64_t *)&drafts.summary + word % (sizeof drafts.summary / sizeof(uint64_t));
    struct draft *draft = &drafts.items[index];
    return &draft->words[word % max_u64(draft->size / sizeof(uint64_t), 1)];
}

static void edit_word(struct input *input)
{
    static const uint64_t units[] = {1,   ID_SLOTS, BLOCK_UNIT_BYTES,
                                     MIB, 8 * MIB,  UINT64_C(1) << 32};
    static const uint64_t edges[] = {0,      1,         UINT32_MAX,          TIB,       MAX_ID - 1,
                                     MAX_ID, INT64_MAX, -RICH_GRANULE_BYTES, UINT64_MAX};
    uint64_t *word = take_word(input);
    switch (take_byte(input) % 4) {
    case 0: {
        uint64_t unit = TAKE_ONE_OF(input, units);
        *word += unit * (uint64_t)(int8_t)take_byte(input);
        break;
    }
    case 1:
        *word = *take_word(input);
        break;
    case 2:
        *word = TAKE_ONE_OF(input, edges);
        break;
    default:
        *word ^= UINT64_C(1) << take_byte(input) % 64;
    }
}

static void edit_record(struct input *input)
{
    struct draft *draft = &drafts.items[take_byte(input) % drafts.count];
    switch (take_byte(input) % 4) {
    case 0:
        if (drafts.count > 1)
            *draft = drafts.items[--drafts.count];
        break;
    case 1:
        if (drafts.count < MAX_DRAFTS)
            drafts.items[drafts.count++] = *draft;
        break;
    case 2:
        draft->size = take_byte(input);
        break;
    default:
        draft->kind = take_byte(input) % (RECORD_KINDS + 1);
    }
}

static void edit(struct input *input)
{
    uint8_t choice = take_byte(input) % 8;
    if (choice == 7) {
        surroundings.missing_keys |= UINT64_C(1) << take_byte(input) % 32;
    } else if (choice == 6) {
        uint64_t *budget = &surroundings.heap_bytes[take_byte(input) % HEAP_COUNT];
        *budget = take_byte(input) * MIB;
    } else if (choice == 5) {
        edit_record(input);
    } else {
        edit_word(input);
    }
}

static int write_drafts(void)
{
    struct journal *journal = NULL;
    struct record records[MAX_DRAFTS] = {{0}};
    int descriptor = -1;
    REQUIRE_OK(journal_create(&journal, &descriptor));
    for (size_t i = 0; i < drafts.count; i++)
        journal_write(journal, &records[i], drafts.items[i].kind,
                      &(struct iovec){drafts.items[i].words, drafts.items[i].size}, 1);
    journal_commit(journal, &drafts.summary);
    journal_close(journal);
    return descriptor;
}

/* ---- What a restore asks of its caller ---- */

static gpupool_error *find_tenant(void *state, const char *name, bool is_needed,
                                  struct tenant **out)
{
    (void)state;
    *out = is_needed ? &tenants[RICH_TENANTS - 1] : NULL;
    for (size_t i = 0; i < COUNT_OF(tenants); i++)
        if (strcmp(tenants[i].name, name) == 0)
            *out = &tenants[i];
    return NULL;
}

static gpupool_error *remember(void *state, const struct call_key *key, enum status status,
                               struct iovec answer)
{
    (void)state;
    REQUIRE(key->tenant && status < STATUS_COUNT);
    REQUIRE(!key->request_id || strlen(key->request_id) <= MAX_REQUEST_ID_BYTES);
    REQUIRE(answer.iov_len <= sizeof drafts.items->words);
    return NULL;
}

static gpupool_error *find_key(void *state, uint64_t key)
{
    (void)state;
    if (key >= 64 || surroundings.missing_keys >> key & 1)
        return error_new(STATUS_NOT_FOUND, "the vault does not have it");
    return NULL;
}

static gpupool_error *adopt_addresses(void *state, struct lease_terms *terms)
{
    (void)state;
    terms->pool_base = TIB;
    return NULL;
}

/* Each extent's handle is its record. */
static struct record extent_records[MAX_DRAFTS];
static size_t extent_count;

static gpupool_error *adopt_extent(void *state, struct plan *plan, uint64_t key)
{
    gpupool_error *error = find_key(state, key);
    REQUIRE(plan->count == 1);
    if (!error) {
        plan->steps->outcome = STEP_DONE;
        plan->steps->handle = extent_count;
        record_extent(&ledger, &extent_records[extent_count++], plan->pool, plan->steps->to, key);
    }
    ledger_commit_plan(&ledger, plan);
    return error;
}

static gpupool_error *release_extents(void *state, struct plan *plan)
{
    (void)state;
    for (struct step *step = plan->steps; step < plan->steps + plan->count; step++) {
        REQUIRE(step->from && !step->to);
        step->outcome = STEP_DONE;
        journal_erase(ledger.journal, &extent_records[step->handle]);
    }
    ledger_commit_plan(&ledger, plan);
    return NULL;
}

static gpupool_error *adopt_dedicated(void *state, struct dedicated *dedicated, uint64_t used_bytes)
{
    REQUIRE(used_bytes > 0 && used_bytes <= dedicated->offsets->size);
    return find_key(state, dedicated->key);
}

/* ---- A daemon ---- */

static uint64_t next_number(void)
{
    static uint64_t number;
    return number += UINT64_C(0x9E3779B97F4A7C15);
}

static void open_ledger(const struct saved *saved)
{
    static struct guest_list guests;
    guest_list_init(&guests);
    struct ledger_config config = {.device_bytes = GIB,
                                   .tokens = &guests.store,
                                   .can_map = {[HEAP_DEVICE] = true, [HEAP_PINNED] = true},
                                   .cache_bytes = surroundings.heap_bytes[HEAP_DEVICE],
                                   .cache_index_bytes = MIB,
                                   .granule_bytes = RICH_GRANULE_BYTES,
                                   .id_slot = RICH_ID_SLOT,
                                   .random = next_number};
    memcpy(config.heap_bytes, surroundings.heap_bytes, sizeof config.heap_bytes);
    memcpy(config.former_heap_bytes, saved->device->layout_bytes, sizeof config.former_heap_bytes);
    REQUIRE_OK(ledger_init(&ledger, &config));
    ledger_advance(&ledger, SECOND, HOUR);
    memset(extent_records, 0, sizeof extent_records);
    extent_count = 0;
    for (size_t i = 0; i < COUNT_OF(tenants); i++)
        tenants[i] = (struct tenant){
            .name = {(char)('a' + i)}, .quota_bytes = NO_QUOTA, .is_configured = true};
}

static void require_sound(void)
{
    const char *fault = ledger_check(&ledger);
    REQUIRE_OF(fault, !fault);
    ledger_read_counters(&ledger, &(struct counters){0});
}

static void commit_and_close_journal(void)
{
    struct stored_device device = {.granule_bytes = RICH_GRANULE_BYTES};
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        device.layout_bytes[heap] = ledger_layout_bytes(&ledger.config, heap);
    struct record record = {0};
    journal_write(ledger.journal, &record, RECORD_DEVICE,
                  (struct iovec[]){{&device, sizeof device}, {"", 1}}, 2);
    ledger_commit_records(&ledger);
    journal_close(ledger.journal);
    ledger.journal = NULL;
}

static void close_ledger(void)
{
    while (!LIST_EMPTY(&ledger.mappings))
        mapping_close(&ledger, LIST_FIRST(&ledger.mappings));
    ledger_destroy(&ledger);
    for (const struct tenant *tenant = tenants; tenant < tenants + COUNT_OF(tenants); tenant++)
        REQUIRE(!tenant->leases && !tenant->allocations && !tenant->holds &&
                !tenant->dedicated_count && !tenant->mappings && !tenant->names &&
                !tenant->metadata_bytes && !tenant->evictable_allocations);
}

/* Gives the new daemon's journal, which the caller closes whatever the result. */
static gpupool_error *restore(const struct saved *saved, struct losses *out_losses,
                              int *out_descriptor)
{
    struct plan excess;
    open_ledger(saved);
    REQUIRE_OK(journal_create(&ledger.journal, out_descriptor));
    gpupool_error *error =
        ledger_restore(&ledger, saved, (struct tenant_hooks){NULL, find_tenant, remember},
                       (struct memory_hooks){NULL, adopt_addresses, adopt_extent, release_extents,
                                             adopt_dedicated, find_key},
                       out_losses, &excess);
    if (excess.count)
        REQUIRE_OK(release_extents(NULL, &excess));
    commit_and_close_journal();
    if (!error) {
        REQUIRE(!surroundings.is_unchanged || ledger.activity.cache_entries == RICH_ENTRIES);
        ledger_set_driver_free(&ledger, GIB / 2);
        require_sound();
        ledger_advance(&ledger, 2 * MINUTE, HOUR);
        require_sound();
    }
    close_ledger();
    return error;
}

static void require_restorable(int descriptor)
{
    struct saved *saved = NULL;
    struct losses losses;
    int next = -1;
    REQUIRE_OK(saved_open(descriptor, &saved));
    REQUIRE_OK(restore(saved, &losses, &next));
    REQUIRE(losses.lease_count == 0 && losses.name_count == 0);
    saved_close(saved);
    close(next);
}

static gpupool_error *restore_twice(const struct saved *saved)
{
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        if (saved->device->layout_bytes[heap] > MAX_TRIED_LAYOUT_BYTES)
            return NULL;
    struct losses losses;
    int next = -1;
    gpupool_error *error = restore(saved, &losses, &next);
    REQUIRE(!surroundings.is_unchanged || losses.lease_count + losses.name_count == 0);
    if (!error)
        require_restorable(next);
    close(next);
    return error;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    surroundings = (struct surroundings){.is_unchanged = size == 0};
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        surroundings.heap_bytes[heap] = RICH_BUDGET_BYTES;
    rich_journal_draft(&drafts);
    for (struct input input = {data, size}; input.left;)
        edit(&input);

    int descriptor = write_drafts();
    struct saved *saved = NULL;
    gpupool_error *error = saved_open(descriptor, &saved);
    if (!error)
        error = restore_twice(saved);
    if (error) {
        REQUIRE_OF(error->message, !surroundings.is_unchanged);
        REQUIRE_OF(error->message, error->status == STATUS_INVALID_ARGUMENT ||
                                       error->status == STATUS_LIMIT_EXCEEDED);
    }
    error_free(error);
    saved_close(saved);
    close(descriptor);
    return 0;
}
