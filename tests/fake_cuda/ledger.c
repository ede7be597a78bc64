/* How much of each GPU is in use, by all the processes that share the file FAKE_CUDA_STATE.
 *
 * Each process has a row, and locks the byte with its number for as long as it lives. A row whose
 * lock has gone does not count, so a killed process's memory comes back as on hardware. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/text.h"
#include "tests/fake_cuda/machine.h"

enum { MAX_PROCESSES = 256, TABLE_LOCK = MAX_PROCESSES };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t (*rows)[MAX_GPUS];
static int fd = -1, own_row;

static bool set_lock(int command, short type, int byte)
{
    return fcntl(fd, command, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1}) == 0;
}

static bool is_alive(int row)
{
    struct flock probe = {.l_type = F_WRLCK, .l_start = row, .l_len = 1};
    return row == own_row || (fcntl(fd, F_GETLK, &probe) == 0 && probe.l_type != F_UNLCK);
}

static void open_ledger(void)
{
    const char *path = text_from_environment("FAKE_CUDA_STATE");
    size_t size = MAX_PROCESSES * sizeof *rows;
    fd = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)
              : memfd_create("fake_cuda", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)size) != 0 ||
        (rows = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED) {
        machine_report("cannot open FAKE_CUDA_STATE");
        _Exit(2);
    }
    set_lock(F_SETLKW, F_WRLCK, TABLE_LOCK);
    while (own_row < MAX_PROCESSES - 1 && !set_lock(F_SETLK, F_WRLCK, own_row))
        own_row++;
    memset(rows[own_row], 0, sizeof *rows);
}

static void enter(void)
{
    pthread_mutex_lock(&lock);
    if (fd < 0)
        open_ledger();
    set_lock(F_SETLKW, F_WRLCK, TABLE_LOCK);
}

static void leave(void)
{
    set_lock(F_SETLK, F_UNLCK, TABLE_LOCK);
    pthread_mutex_unlock(&lock);
}

static uint64_t count_free(int gpu)
{
    uint64_t used = 0;
    for (int row = 0; row < MAX_PROCESSES; row++)
        if (rows[row][gpu] && is_alive(row))
            used += rows[row][gpu];
    return subtract_floor(machine_gpu(gpu)->model.total_bytes, used);
}

bool ledger_charge(int gpu, uint64_t bytes, uint64_t margin_bytes)
{
    enter();
    bool fits = range_fits(margin_bytes, bytes, count_free(gpu));
    rows[own_row][gpu] += fits ? bytes : 0;
    leave();
    return fits;
}

void ledger_refund(int gpu, uint64_t bytes)
{
    enter();
    rows[own_row][gpu] -= bytes;
    leave();
}

uint64_t ledger_free_bytes(int gpu)
{
    enter();
    uint64_t bytes = count_free(gpu);
    leave();
    return bytes;
}
