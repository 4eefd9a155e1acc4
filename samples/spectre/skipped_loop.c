/* Skipped loop, after Listing 1 of the Cassandra paper: the plaintext may be published, but a loop
 * that is predicted to end early publishes a state that still depends on the key. */
#include "spectre.h"

OPAQUE static uint8_t encrypt(uint8_t state, const uint8_t *key, size_t rounds) {
    while (rounds--) state = (uint8_t)((state ^ key[rounds]) + 0x35);
    return state;
}

OPAQUE void victim(uint8_t state, const uint8_t *key, size_t rounds) {
    size_t count = late(rounds), i = 0;
    do state = (uint8_t)(state - 0x35) ^ key[i];
    while (++i != count);
    transmit(state);
}

static void run_round(size_t round) {
    const uint8_t *key = (const uint8_t *)choose(round, (uintptr_t)public_bytes, (uintptr_t)secret);
    size_t rounds = choose(round, 1, 8);
    victim(encrypt('p', key, rounds), key, rounds);
}
