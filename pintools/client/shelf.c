/* Leaves long messages in memory that is shared with the reader. Without it, they take the socket. */
#include "client.h"
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>

#define SLOTS 16
/* A killed process never releases a slot that it has not yet sent the ticket for. */
#define MAX_WAITS 100
#define WAIT_NANOSECONDS 100000

static struct {
    uint64 messages[SLOTS][MESSAGE_WORDS];
    uint64 is_taken[SLOTS];
} *shelf;

/* A program that has dropped its privileges, or left the reader's namespaces, does not find the file. */
void shelf_init(const char *description) {
    uint64 process, fd, device, inode;
    char path[64];
    struct stat status;
    if (dr_sscanf(description, "%llu:%llu:%llu:%llu", &process, &fd, &device, &inode) != 4) return;
    dr_snprintf(path, sizeof path, "/proc/%llu/fd/%llu", process, fd);
    if (raw_syscall(SYS_stat, (long)path, (long)&status, 0, 0) != 0) return;
    if (status.st_dev != device || status.st_ino != inode) return;
    long file = raw_syscall(SYS_open, (long)path, O_RDWR, 0, 0);
    if (file < 0) return;
    size_t bytes = sizeof *shelf;
    shelf = dr_map_file(file, &bytes, 0, NULL, DR_MEMPROT_READ | DR_MEMPROT_WRITE, 0);
    raw_syscall(SYS_close, file, 0, 0, 0);
}

int shelf_put(const uint64 *message, long bytes) {
    for (int waits = 0; shelf && waits < MAX_WAITS; waits++) {
        for (int slot = 0; slot < SLOTS; slot++) {
            if (__atomic_exchange_n(&shelf->is_taken[slot], 1, __ATOMIC_ACQUIRE)) continue;
            memcpy(shelf->messages[slot], message, bytes);
            return slot;
        }
        raw_syscall(SYS_nanosleep, (long)&(struct timespec){0, WAIT_NANOSECONDS}, 0, 0, 0);
    }
    return -1;
}
