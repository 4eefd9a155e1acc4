/* Reads the key of a sample, and shows its result in a way that does not depend on either. */
#ifndef KEY_H
#define KEY_H

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))

static inline void read_key(const char *path, void *key, size_t length) {
    int file = path ? open(path, O_RDONLY) : -1;
    if (file < 0 || read(file, key, length) != (ssize_t)length) {
        exit(2);
    }
    close(file);
}

/* One line of hexadecimal digits, without a table or a branch. */
static inline void show(uint64_t value) {
    char line[17];
    for (int i = 0; i < 16; i++) {
        unsigned digit = value >> (60 - 4 * i) & 15;
        line[i] = (char)('0' + digit + ((9 - digit) >> 8 & ('a' - '0' - 10)));
    }
    line[16] = '\n';
    if (write(1, line, sizeof line) != sizeof line) {
        exit(2);
    }
}

#endif
