/* The journal's writer and its reader, against a model: while it lives, when it is stopped after
 * any instruction, and when a bit of its file flips. */
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "server/journal/format.h"
#include "server/journal/journal.h"
#include "server/journal/saved.h"
#include "tests/unit/unit.h"

enum { MOST_THINGS = 2000, MOST_CHANGES = 6, MOST_RECORD_BYTES = 4096 };

/* A record is this, and then its version's low byte again and again. */
struct thing {
    uint64_t index, version, size; /* The size is 0 while it has no record. */
};

/* The same seed always gives the same transactions. */
struct model {
    uint64_t seed, thing_count, most_bytes;
    uint64_t transaction_count;
    struct thing things[MOST_THINGS];
};

static struct journal *journal;
static int descriptor;
static struct record device_record, records[MOST_THINGS];
static _Atomic uint64_t *acknowledged; /* How many commits have returned, in any process. */

static int open_journal(void **state)
{
    (void)state;
    const struct iovec parts[] = {{&(struct stored_device){0}, sizeof(struct stored_device)},
                                  {"uuid", sizeof "uuid"}};
    memset(records, 0, sizeof records);
    device_record = (struct record){0};
    assert_ok(journal_create(&journal, &descriptor));
    journal_write(journal, &device_record, RECORD_DEVICE, parts, COUNT_OF(parts));
    journal_commit(journal, &(struct summary){0});
    acknowledged =
        mmap(NULL, sizeof *acknowledged, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return acknowledged == MAP_FAILED;
}

static int close_journal(void **state)
{
    (void)state;
    journal_close(journal);
    munmap(acknowledged, sizeof *acknowledged);
    return close(descriptor);
}

/* ---- Writing ---- */

static void write_thing(const struct thing *thing)
{
    static uint8_t rest[MOST_RECORD_BYTES];
    size_t rest_bytes = thing->size - sizeof *thing;
    const struct iovec parts[] = {{(void *)thing, sizeof *thing},
                                  {memset(rest, (uint8_t)thing->version, rest_bytes), rest_bytes}};
    journal_write(journal, &records[thing->index], RECORD_NAME_USE, parts, COUNT_OF(parts));
}

/* Does the next transaction in the model, and with `writes` in the journal too. */
static void transact(struct model *model, bool writes)
{
    seed = model->seed << 32 | ++model->transaction_count;
    /* It grows and shrinks by turns. */
    bool shrinks = model->transaction_count / (2 * model->thing_count) % 2;
    for (uint64_t changes = 1 + random_below(MOST_CHANGES); changes > 0; changes--) {
        uint64_t index = random_below(model->thing_count);
        struct thing *thing = &model->things[index];
        uint64_t extra_bytes = random_below(1 + (model->most_bytes >> random_below(4)));
        bool erases = (random_below(4) == 0) != shrinks;
        *thing =
            (struct thing){index, thing->version + 1, erases ? 0 : sizeof *thing + extra_bytes};
        if (writes && erases)
            journal_erase(journal, &records[index]);
        else if (writes)
            write_thing(thing);
    }
    if (!writes)
        return;
    journal_commit(journal, &(struct summary){.now = model->transaction_count});
    *acknowledged = model->transaction_count;
    if (random_below(8) == 0)
        journal_trim(journal);
}

/* ---- Reading ---- */

static void assert_holds_model(const struct saved *saved, const struct model *model)
{
    const struct saved_list *list = &saved->lists[RECORD_NAME_USE];
    bool is_seen[MOST_THINGS] = {false};
    assert_int_equal(saved->summary.now, model->transaction_count);
    assert_string_equal(saved->uuid, "uuid");
    for (size_t i = 0; i < list->count; i++) {
        const struct thing *thing = list->items[i].bytes;
        require(thing->index < model->thing_count && !is_seen[thing->index]);
        is_seen[thing->index] = true;
        assert_memory_equal(thing, &model->things[thing->index], sizeof *thing);
        assert_int_equal(list->items[i].size, thing->size);
        for (size_t at = sizeof *thing; at < thing->size; at++)
            require(((const uint8_t *)thing)[at] == (uint8_t)thing->version);
    }
    for (size_t i = 0; i < model->thing_count; i++)
        require(is_seen[i] == (model->things[i].size > 0));
}

/* The writer is not running. Its last commit may have counted without having returned. The model
 * catches up with the journal, which can only go forward. */
static void assert_some_commit(struct model *model)
{
    struct saved *saved = NULL;
    assert_ok(saved_open(descriptor, &saved));
    assert_in_range(saved->summary.now, *acknowledged, *acknowledged + 1);
    while (model->transaction_count < saved->summary.now)
        transact(model, false);
    assert_holds_model(saved, model);
    saved_close(saved);
}

/* ---- A writer that lives ---- */

TEST(a_reader_finds_the_last_commit_and_nothing_of_what_follows)
{
    static struct model model = {.seed = 1, .thing_count = 100, .most_bytes = 3000};
    while (model.transaction_count < 1000) {
        transact(&model, true);
        assert_some_commit(&model);
    }
    for (size_t i = 0; i < model.thing_count; i++) {
        if (i % 2)
            journal_erase(journal, &records[i]);
        else
            write_thing(&(struct thing){i, 0, 100});
    }
    assert_some_commit(&model);
}

static uint64_t file_bytes(void)
{
    struct stat file;
    require(fstat(descriptor, &file) == 0);
    return (uint64_t)file.st_blocks * 512;
}

/* The smallest records are the worst case. */
TEST(the_file_stays_within_three_times_its_records)
{
    static struct model model = {.seed = 2, .thing_count = MOST_THINGS, .most_bytes = 32};
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    while (model.transaction_count < 10 * model.thing_count) {
        transact(&model, true);
        if (model.transaction_count % 100)
            continue;
        uint64_t live_bytes = sizeof(struct stored_device) + sizeof "uuid";
        for (size_t i = 0; i < model.thing_count; i++)
            live_bytes += model.things[i].size;
        journal_trim(journal);
        assert_int_equal(journal_size(journal).live_bytes, live_bytes);
        assert_in_range(file_bytes(), live_bytes, journal_size(journal).bytes);
        assert_in_range(journal_size(journal).bytes, live_bytes, 3 * live_bytes + 4 * page_bytes);
    }
    for (size_t i = 0; i < model.thing_count; i++)
        journal_erase(journal, &records[i]);
    journal_commit(journal, &(struct summary){0});
    journal_trim(journal);
    assert_int_equal(file_bytes(), 2 * page_bytes);
}

TEST(an_abandoned_journal_is_not_read)
{
    journal_abandon_file(descriptor);
    assert_fails(saved_open(descriptor, &(struct saved *){NULL}), NOT_FOUND, "could not keep");
}

/* ---- A writer that dies ---- */

static void die_with_parent(void)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0)
        _exit(1);
}

/* Under ASan most instructions are its own. */
#ifdef __SANITIZE_ADDRESS__
enum { STEPPED_TRANSACTIONS = 2 };
#else
enum { STEPPED_TRANSACTIONS = 20 };
#endif

/* A writer that is stopped has left in the file just what a killed one would. */
TEST(a_writer_that_is_stopped_after_any_instruction_leaves_some_commit)
{
    static struct model model = {.seed = 3, .thing_count = 6, .most_bytes = 40};
    int status;
    pid_t writer = fork();
    require(writer >= 0);
    if (writer == 0) {
        die_with_parent();
        if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) != 0 || raise(SIGSTOP) != 0)
            _exit(1);
        while (model.transaction_count < STEPPED_TRANSACTIONS)
            transact(&model, true);
        _exit(0);
    }
    require(waitpid(writer, &status, 0) == writer);
    if (!WIFSTOPPED(status))
        skip(); /* This system allows no tracing. */
    while (WIFSTOPPED(status)) {
        assert_some_commit(&model);
        require(ptrace(PTRACE_SINGLESTEP, writer, NULL, NULL) == 0);
        require(waitpid(writer, &status, 0) == writer);
        require(!WIFSTOPPED(status) || WSTOPSIG(status) == SIGTRAP);
    }
    assert_int_equal(status, 0);
    assert_int_equal(model.transaction_count, STEPPED_TRANSACTIONS);
}

TEST(a_writer_that_is_killed_leaves_some_commit)
{
    static struct model model;
    for (uint64_t round = 1; round <= 20; round++) {
        int status;
        model = (struct model){.seed = round, .thing_count = 300, .most_bytes = 3000};
        pid_t writer = fork();
        require(writer >= 0);
        if (writer == 0)
            for (die_with_parent();;)
                transact(&model, true);
        while (*acknowledged < round * 50) {
            require(waitpid(writer, &status, WNOHANG) == 0);
            sched_yield();
        }
        require(kill(writer, SIGKILL) == 0 && waitpid(writer, &status, 0) == writer);
        assert_some_commit(&model);
        require(close_journal(NULL) == 0 && open_journal(NULL) == 0);
    }
}

/* ---- Damage ---- */

static void flip(uint64_t offset, uint64_t bit)
{
    uint8_t byte;
    require(pread(descriptor, &byte, 1, (off_t)offset) == 1);
    byte ^= (uint8_t)(1U << bit);
    require(pwrite(descriptor, &byte, 1, (off_t)offset) == 1);
}

/* Whether it was reported. If not, it must have changed nothing. */
static bool try_flip(const struct model *model, uint64_t offset, uint64_t bit)
{
    struct saved *saved = NULL;
    flip(offset, bit);
    gpupool_error *error = saved_open(descriptor, &saved);
    if (error) {
        assert_int_equal(error->status, STATUS_INVALID_ARGUMENT);
        require(strstr(error->message, "is damaged") || strstr(error->message, "newer"));
    } else {
        assert_holds_model(saved, model);
    }
    saved_close(saved);
    error_free(error);
    flip(offset, bit);
    return saved == NULL;
}

TEST(a_flipped_bit_is_reported_or_changes_nothing)
{
    static struct model model = {.seed = 4, .thing_count = 16, .most_bytes = 100};
    struct journal_header header;
    uint64_t reported_count = 0;
    while (model.transaction_count < 25)
        transact(&model, true);
    require(pread(descriptor, &header, sizeof header, 0) == sizeof header);

    for (uint64_t bit = 0; bit < 8 * offsetof(struct journal_header, slot_counts); bit++)
        try_flip(&model, bit / 8, bit % 8);
    for (uint64_t at = 0; at < sizeof header; at++)
        try_flip(&model, at, random_below(8));
    for (uint32_t size_class = 0; size_class < SLOT_CLASSES; size_class++) {
        uint64_t size = (uint32_t)header.slot_counts[size_class] * slot_bytes_of(size_class);
        for (uint64_t at = 0; at < size; at++)
            reported_count += try_flip(&model, region_start(size_class) + at, random_below(8));
    }
    assert_true(reported_count >= journal_size(journal).live_bytes);
}

TEST(a_file_that_is_cut_short_is_damaged)
{
    require(ftruncate(descriptor, (off_t)region_start(0)) == 0);
    assert_fails(saved_open(descriptor, &(struct saved *){NULL}), INVALID_ARGUMENT, "cut short");
}

#define ON_NEW_JOURNAL(test) cmocka_unit_test_setup_teardown(test, open_journal, close_journal)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_NEW_JOURNAL(a_reader_finds_the_last_commit_and_nothing_of_what_follows),
        ON_NEW_JOURNAL(the_file_stays_within_three_times_its_records),
        ON_NEW_JOURNAL(an_abandoned_journal_is_not_read),
        ON_NEW_JOURNAL(a_writer_that_is_stopped_after_any_instruction_leaves_some_commit),
        ON_NEW_JOURNAL(a_writer_that_is_killed_leaves_some_commit),
        ON_NEW_JOURNAL(a_flipped_bit_is_reported_or_changes_nothing),
        ON_NEW_JOURNAL(a_file_that_is_cut_short_is_damaged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
