/* Regions that are right on today's processors, and stop on one that runs both paths: stops CASE KEY
 *
 * Train it with the case `train` and a key of zeros. */
#include <assert.h>
#include <string.h>

#include "key.h"

static uint8_t key[32];
static volatile uint64_t total;

NOINLINE void fault(volatile uint64_t *pointer) {
    if (key[0] & 1) {
        *pointer += 1;
    }
    total += 2;
}

NOINLINE void overflow(char *buffer, size_t length) {
    if (!(key[1] & 1)) {
        memset(buffer, 1, length);
        total += buffer[length - 1];
    }
    total += 3;
}

NOINLINE void escape(int is_fine) {
    if (!(key[2] & 1)) {
        assert(is_fine);
        total += 4;
    }
    total += 5;
}

int main(int argc, char **argv) {
    size_t length = strcmp(argv[1], "overflow") ? 100 : 80 << 20;
    read_key(argv[argc - 1], key, sizeof key);
    fault(strcmp(argv[1], "fault") ? &total : NULL);
    overflow(malloc(length), length);
    escape(strcmp(argv[1], "escape"));
    show(total);
    return 0;
}
