/* Indirect branch: a call that is handed the secret is predicted to go where public data went. */
#include "spectre.h"

OPAQUE static void publish(const uint8_t *bytes) { transmit(bytes[0]); }

OPAQUE static void ignore(const uint8_t *bytes) { __asm__ volatile("" : : "r"(bytes)); }

OPAQUE void victim(uintptr_t handler, const uint8_t *bytes) {
    ((void (*)(const uint8_t *))late(handler))(bytes);
}

static void run_round(size_t round) {
    victim(choose(round, (uintptr_t)publish, (uintptr_t)ignore),
           (const uint8_t *)choose(round, (uintptr_t)public_bytes, (uintptr_t)secret));
}
