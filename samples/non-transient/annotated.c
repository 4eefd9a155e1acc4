/* With tacit.h, secrets are marked though training is told of none. PLACE is "static" or "heap". */
#include "../spectre/spectre.h"
#include "tacit.h"

#include <string.h>

static TACIT_SECRET uint8_t kept[KEY_BYTES];

OPAQUE void victim(size_t index) {
    if (index < late(16)) transmit(*(const uint8_t *)((uintptr_t)public_bytes + index));
}

static void run_round(size_t round) {
    uint8_t *block = tacit_malloc_nospec(KEY_BYTES);
    uint8_t *place = strcmp(getenv("PLACE"), "heap") ? kept : block;
    /* In this test the first copy, in `secret`, is out of the wrong path's reach. It goes by the
     * kernel, as a store from an unmarked register would tell the cache that the words are public. */
    int ends[2];
    if (pipe(ends) || write(ends[1], secret, KEY_BYTES) < 0 || read(ends[0], place, KEY_BYTES) < 0) abort();
    close(ends[0]), close(ends[1]);
    (void)*(volatile uint8_t *)place;
    __builtin_ia32_lfence();
    victim(choose(round, round % 16, (uintptr_t)place - (uintptr_t)public_bytes));
    tacit_free_nospec(block);
}
