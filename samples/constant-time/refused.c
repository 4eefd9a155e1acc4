/* Leaks that cannot be repaired, and a loop whose bound only training gives: refused KEY_FILE
 *
 * Each line that must be reported ends with the cause. */
#include <stdio.h>

#include "../dual-path/key.h"

static uint8_t key[32];
static volatile uint64_t total;

NOINLINE void parse_key(void) {
    if (key[0] & 1) { /* call */
        fflush(stdout);
    }
}

NOINLINE void untrained_call(void) {
    if (key[1] == 0x42) {
        fflush(stdout); /* call */
        total++;
    }
}

NOINLINE void atomic(void) {
    if (key[2] & 1) { /* instruction */
        __atomic_fetch_add(&total, 1, __ATOMIC_SEQ_CST);
    }
}

NOINLINE void ending(void) {
    if (key[3] == 0x42) { /* no-join */
        abort();
    }
}

NOINLINE void root(void) {
    double value = key[4];
    __asm__("sqrtsd %0, %0" : "+x"(value)); /* instruction */
    total += (uint64_t)(int)value;
}

NOINLINE void follows_pointer(void) {
    static const uint64_t *volatile chosen[2];
    static const uint64_t first = 1;
    uint64_t second = 2;
    chosen[0] = &first, chosen[1] = &second;
    total += *chosen[key[5] & 1]; /* table */
    chosen[1] = NULL;
}

NOINLINE void long_loop(void) {
    for (uint32_t rest = (uint32_t)key[6] << 16 | key[7] << 8 | key[8]; rest > 0x5c0000; rest -= 0x1000) total++;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    read_key(argv[1], key, sizeof key);
    parse_key(), untrained_call(), atomic(), ending(), root(), follows_pointer(), long_loop();
    show(total);
    return 0;
}
