/* How much of each GPU is in use, by all the processes that share the file FAKE_CUDA_STATE.
 *
 * Each process has a row, and each piece of exportable memory a share. Either counts for as long as
 * its byte of the file is locked. The locks belong to open files, not to processes, so the kernel
 * drops one exactly when its last holder has gone, in whatever namespace and however it ended. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/text.h"
#include "tests/fake_cuda/machine.h"

enum { MAX_PROCESSES = 256, TABLE_LOCK = MAX_PROCESSES, FIRST_SHARE_LOCK = TABLE_LOCK + 1 };
enum { MAX_SHARES = 65536, NOBODY = -1 };

struct table {
    uint64_t rows[MAX_PROCESSES][MAX_GPUS];
    uint64_t imports[MAX_PROCESSES][MAX_GPUS];
    pid_t pids[MAX_PROCESSES];
    int share_count;
    struct share {
        uint64_t bytes; /* 0 if vacant. */
        int gpu;
        int maker; /* Its row while it holds the memory, which saves asking about each lock. */
    } shares[MAX_SHARES];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table *table;
static int fd = -1, own_row;

static bool set_lock(int file, int command, short type, int byte)
{
    return fcntl(file, command, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1}) == 0;
}

static bool is_locked(int byte)
{
    struct flock probe = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &probe) == 0 && probe.l_type != F_UNLCK;
}

/* A forked child must not keep its parent's locks alive. */
static void forget_usage_file(void)
{
    if (fd >= 0)
        close(fd);
    fd = -1;
    own_row = 0;
}

/* The shipped driver leaves it to the daemon to make the file. A process that may not open it keeps
 * a count of its own. */
static int open_shared_file(void)
{
    const char *path = text_from_environment("FAKE_CUDA_STATE");
    if (!path)
        return -1;
    if (IS_SHIPPED)
        return open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0) {
        machine_report("cannot open FAKE_CUDA_STATE");
        _Exit(2);
    }
    fchmod(file, 0666); /* Like a GPU, it is for every user. */
    return file;
}

static void open_usage_file(void)
{
    fd = open_shared_file();
    if (fd < 0)
        fd = memfd_create("fake_cuda", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, sizeof *table) != 0 ||
        (table = mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) ==
            MAP_FAILED) {
        machine_report("cannot open FAKE_CUDA_STATE");
        _Exit(2);
    }
    madvise(table, sizeof *table, MADV_DONTFORK);
    pthread_atfork(NULL, NULL, forget_usage_file);
    set_lock(fd, F_OFD_SETLKW, F_WRLCK, TABLE_LOCK);
    while (own_row < MAX_PROCESSES - 1 && !set_lock(fd, F_OFD_SETLK, F_WRLCK, own_row))
        own_row++;
    memset(table->rows[own_row], 0, sizeof *table->rows);
    memset(table->imports[own_row], 0, sizeof *table->imports);
    table->pids[own_row] = getpid();
    for (int i = 0; i < table->share_count; i++)
        if (table->shares[i].maker == own_row)
            table->shares[i].maker = NOBODY;
}

static void enter(void)
{
    pthread_mutex_lock(&lock);
    if (fd < 0)
        open_usage_file();
    while (!set_lock(fd, F_OFD_SETLKW, F_WRLCK, TABLE_LOCK) && errno == EINTR)
        continue;
}

static void leave(void)
{
    set_lock(fd, F_OFD_SETLK, F_UNLCK, TABLE_LOCK);
    pthread_mutex_unlock(&lock);
}

/* It also vacates the GPU's shares that nobody holds any more. */
static uint64_t count_free(int gpu)
{
    uint64_t used = 0;
    bool is_alive[MAX_PROCESSES];
    for (int row = 0; row < MAX_PROCESSES; row++) {
        is_alive[row] = table->rows[row][gpu] && (row == own_row || is_locked(row));
        if (is_alive[row])
            used += table->rows[row][gpu];
    }
    for (int i = 0; i < table->share_count; i++) {
        struct share *share = &table->shares[i];
        if (!share->bytes || share->gpu != gpu)
            continue;
        if ((share->maker != NOBODY && is_alive[share->maker]) || is_locked(FIRST_SHARE_LOCK + i))
            used += share->bytes;
        else
            share->bytes = 0;
    }
    return subtract_floor(machine_gpu(gpu)->model.total_bytes, used);
}

bool usage_charge(int gpu, uint64_t bytes, uint64_t margin_bytes)
{
    enter();
    bool fits = range_fits(margin_bytes, bytes, count_free(gpu));
    if (fits)
        table->rows[own_row][gpu] += bytes;
    leave();
    return fits;
}

void usage_refund(int gpu, uint64_t bytes)
{
    enter();
    table->rows[own_row][gpu] -= bytes;
    leave();
}

/* A duplicate would share this process's locks. */
static int open_again(void)
{
    char own_path[64];
    const char *path = IS_SHIPPED ? NULL : text_from_environment("FAKE_CUDA_STATE");
    (void)snprintf(own_path, sizeof own_path, "/proc/self/fd/%d", fd);
    return open(path ? path : own_path, O_RDONLY | O_CLOEXEC);
}

static int add_share(int gpu, uint64_t bytes, int *number)
{
    int i = 0;
    while (i < table->share_count && table->shares[i].bytes)
        i++;
    int token = i < MAX_SHARES ? open_again() : -1;
    if (token < 0)
        return -1;
    if (!set_lock(token, F_OFD_SETLK, F_RDLCK, FIRST_SHARE_LOCK + i)) {
        close(token);
        return -1;
    }
    table->shares[i] = (struct share){bytes, gpu, own_row};
    if (i == table->share_count)
        table->share_count++;
    *number = i;
    return token;
}

int usage_share(int gpu, uint64_t bytes, uint64_t margin_bytes, int *number)
{
    enter();
    int token =
        range_fits(margin_bytes, bytes, count_free(gpu)) ? add_share(gpu, bytes, number) : -1;
    leave();
    return token;
}

void usage_disown(int number)
{
    enter();
    table->shares[number].maker = NOBODY;
    leave();
}

uint64_t usage_free_bytes(int gpu)
{
    enter();
    uint64_t bytes = count_free(gpu);
    leave();
    return bytes;
}

bool usage_has_other_process(int gpu)
{
    bool is_found = false;
    enter();
    for (int row = 0; row < MAX_PROCESSES && !is_found; row++)
        is_found = row != own_row && table->rows[row][gpu] && is_locked(row);
    leave();
    return is_found;
}

void usage_note_import(int gpu, uint64_t bytes, bool is_added)
{
    enter();
    if (is_added)
        table->imports[own_row][gpu] += bytes;
    else
        table->imports[own_row][gpu] -= bytes;
    leave();
}

static uint64_t bytes_of_row(int row, int gpu)
{
    uint64_t bytes = table->rows[row][gpu];
    for (int i = 0; i < table->share_count; i++)
        if (table->shares[i].maker == row && table->shares[i].gpu == gpu)
            bytes += table->shares[i].bytes;
    return bytes + (machine_has_quirk("nvml-counts-imports") ? table->imports[row][gpu] : 0);
}

void usage_visit_processes(int gpu, void (*visit)(int pid, uint64_t bytes, void *context),
                           void *context)
{
    enter();
    for (int row = 0; row < MAX_PROCESSES; row++)
        if (table->rows[row][gpu] && (row == own_row || is_locked(row)))
            visit(table->pids[row], bytes_of_row(row, gpu), context);
    leave();
}
