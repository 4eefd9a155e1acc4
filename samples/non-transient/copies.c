/* Bounds-check bypass that reaches a copy of the key. PLACE names where; unset, each place has a turn. */
#include "../spectre/spectre.h"
#include "places.h"

OPAQUE void victim(size_t index) {
    if (index < late(16)) transmit(*(const uint8_t *)((uintptr_t)public_bytes + index));
}

static void run_round(size_t round) {
    uint8_t stack[PLACE_BYTES];
    const char *wanted = getenv("PLACE");
    for (const char *const *name = place_names; *name; name++) {
        if (wanted && strcmp(wanted, *name)) continue;
        uint8_t *place = copy_to_place(*name, secret, stack);
        __builtin_ia32_mfence();
        victim(choose(round, round % 16, (uintptr_t)place - (uintptr_t)public_bytes));
    }
}
