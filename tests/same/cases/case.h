/* What the cases share. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define APART __attribute__((noinline, noipa))

static inline void read_key(const char *path, void *key, long len) {
    int fd = open(path, O_RDONLY);
    if (read(fd, key, len) != len) _exit(3);
    close(fd);
}
