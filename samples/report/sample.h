/* What the samples for tests/report share.
 *
 * A comment "leak: KIND PART" marks each line that must have a branch, address or latency finding,
 * and no other line may have one. The first argument names the key file. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define APART __attribute__((noinline))
/* Makes the compiler compute a value, or keep a branch that it would turn into a cmov. */
#define USE(value) __asm__ volatile("" : : "r"(value) : "memory")

static inline uint64_t read_word(const char *path) {
    uint64_t word;
    if (!path || read(open(path, O_RDONLY), &word, sizeof word) != sizeof word) exit(1);
    return word;
}
