/* The shared library of shapes.c. */
#include <stdint.h>

void mix_in_library(uint64_t *total, unsigned amount) {
    volatile uint64_t steps[4];
    for (int i = 0; i < 4; i++) {
        steps[i] = *total * 7 + amount + i;
        *total = steps[i];
    }
}

void branch_in_library(uint64_t *total, const uint8_t *key) {
    if (key[10] & 1) {
        mix_in_library(total, 24);
    }
    *total += 25;
}
