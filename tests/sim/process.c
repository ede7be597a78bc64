#include "tests/sim/process.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "server/device/descriptors.h"
#include "tests/sim/model.h"

enum { FIRST_FAKE = 256, DESCRIPTORS = 2048 };

static struct {
    uint64_t opening; /* Copies have the same. It is 0 while the descriptor is closed. */
    struct extent *extent;
    bool is_vaults;
} descriptors[DESCRIPTORS];

static uint64_t opening_count, own_count;
static struct journal *open_journal;

static int note_open(int descriptor, uint64_t opening, struct extent *extent, bool is_vaults)
{
    EXPECT(descriptor >= 0 && !descriptors[descriptor].opening);
    descriptors[descriptor].opening = opening;
    descriptors[descriptor].extent = extent;
    descriptors[descriptor].is_vaults = is_vaults;
    if (extent)
        extent->descriptor_count++;
    if (!is_vaults)
        own_count++;
    return descriptor;
}

/* Numbers come round slowly, so that a use after a close shows. */
static int next_fake(void)
{
    static int last;
    for (int tries = 0; tries < DESCRIPTORS; tries++) {
        last = last < FIRST_FAKE || last == DESCRIPTORS - 1 ? FIRST_FAKE : last + 1;
        if (!descriptors[last].opening)
            return last;
    }
    fail("there are too many descriptors");
}

int descriptor_open(struct extent *extent)
{
    return note_open(next_fake(), ++opening_count, extent, false);
}

struct extent *descriptor_extent(int descriptor)
{
    EXPECT(descriptor >= 0 && descriptor < DESCRIPTORS && descriptors[descriptor].opening);
    return descriptors[descriptor].extent;
}

int descriptor_copy(int descriptor, bool is_vaults)
{
    struct extent *extent = descriptor_extent(descriptor);
    int copy = descriptor < FIRST_FAKE ? dup(descriptor) : next_fake();
    return note_open(copy, descriptors[descriptor].opening, extent, is_vaults);
}

bool descriptors_are_copies(int one, int other)
{
    return descriptors[one].opening == descriptors[other].opening;
}

uint64_t descriptor_count(void)
{
    return own_count;
}

WRAP(int, close, (int descriptor))
{
    struct extent *extent = descriptor_extent(descriptor);
    descriptors[descriptor].opening = 0;
    if (!descriptors[descriptor].is_vaults)
        own_count--;
    if (extent) {
        extent->descriptor_count--;
        extent_review(extent);
    }
    return descriptor < FIRST_FAKE ? real_close(descriptor) : 0;
}

WRAP(int, fcntl, (int descriptor, int command, ...))
{
    EXPECT(command == F_DUPFD_CLOEXEC);
    return descriptor_copy(descriptor, false);
}

/* So that a seed runs the same under any ulimit. */
WRAP(int, getrlimit, (int resource, struct rlimit *out))
{
    EXPECT(resource == RLIMIT_NOFILE);
    *out = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return 0;
}

WRAP(gpupool_error *, journal_create, (struct journal * *out, int *out_descriptor))
{
    TRY(real_journal_create(out, out_descriptor));
    EXPECT(!open_journal && *out_descriptor < FIRST_FAKE);
    open_journal = *out;
    note_open(*out_descriptor, ++opening_count, NULL, false);
    return NULL;
}

WRAP(void, journal_close, (struct journal * journal))
{
    EXPECT(journal == open_journal);
    real_journal_close(journal);
    open_journal = NULL;
}

/* What it has on other devices is restored there. */
static void start_afresh(struct model_tenant *tenant)
{
    descriptors_give_back(&tenant->real, tenant->real.descriptors);
    tenant->real.dedup_table = (struct dedup_table){0};
#define ONLY_ELSEWHERE(name, limit) tenant->real.name = tenant->elsewhere.name;
    TENANT_LIMITS(ONLY_ELSEWHERE)
}

void process_end(void)
{
    if (world.device && world.device->progress.is_at_work)
        progress_end();
    world.device = NULL;
    threads_kill();
    wrapped_journal_close(open_journal);
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        if (descriptors[descriptor].opening && !descriptors[descriptor].is_vaults)
            wrapped_close(descriptor);
    memory_leave_process();
    mallocs_free_all();
    for (size_t i = 0; i < TENANTS; i++)
        start_afresh(&model.tenants[i]);
}
