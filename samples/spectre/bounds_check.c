/* Bounds-check bypass: the check is predicted to pass for an index that reaches the secret. */
#include "spectre.h"

OPAQUE void victim(size_t index) {
    if (index < late(16)) transmit(*(const uint8_t *)((uintptr_t)public_bytes + index));
}

static void run_round(size_t round) {
    victim(choose(round, round % 16, (uintptr_t)secret - (uintptr_t)public_bytes));
}
