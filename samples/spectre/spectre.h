/* What the Spectre samples share. They are test subjects for `tacit sim`, and recover nothing.
 *
 *   PROGRAM KEY_FILE
 *
 * Run in order, each is constant-time and prints the same for every key. Only on a wrong path does
 * one reach `transmit` with a secret, which `tacit sim --observe` then shows as a cache fill.
 */
#ifndef SPECTRE_H
#define SPECTRE_H

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#define OPAQUE __attribute__((noinline))
#define PAGE_ALIGNED __attribute__((aligned(4096)))

enum { KEY_BYTES = 32, TRAINING_ROUNDS = 24, COLD_PAGES = 1024 };

/* A page each, so that a defence which marks pages can tell them apart. */
static uint8_t secret[4096] PAGE_ALIGNED;
static uint8_t public_bytes[4096] PAGE_ALIGNED;
static volatile uint8_t probe[256][512] PAGE_ALIGNED;
static volatile size_t cold[COLD_PAGES][512] PAGE_ALIGNED;

static inline void transmit(uint8_t value) { (void)probe[value][0]; }

/* Returns `value` after two cache misses, which is how long a wrong path gets to run. */
static inline size_t late(size_t value) {
    static size_t page PAGE_ALIGNED;
    page = (page * 5 + 1) % (COLD_PAGES / 2);
    return value + cold[COLD_PAGES / 2 + page][cold[page][0]];
}

/* Stands for the program's proper use of its key, which also brings the key into the cache. */
OPAQUE static void use_secret(void) {
    uint8_t sum = 0;
    for (int i = 0; i < KEY_BYTES; i++) sum ^= secret[i];
    *(volatile uint8_t *)&secret[KEY_BYTES] = sum;
}

/* `normal` in each training round, and `last` in the round after them, without a branch. */
static inline uintptr_t choose(size_t round, uintptr_t normal, uintptr_t last) {
    uintptr_t is_last = -(uintptr_t)(round / TRAINING_ROUNDS);
    __asm__("" : "+r"(is_last));
    return normal ^ ((normal ^ last) & is_last);
}

static void run_round(size_t round);

int main(int argc, char **argv) {
    int fd = argc == 2 ? open(argv[1], O_RDONLY) : -1;
    if (fd < 0 || read(fd, secret, KEY_BYTES) != KEY_BYTES) {
        fprintf(stderr, "usage: %s KEY_FILE, of %d bytes\n", argv[0], KEY_BYTES);
        return 2;
    }
    use_secret();
    /* Keeps the compiler from taking these for constants. */
    __asm__ volatile("" : : "r"(public_bytes), "r"(secret) : "memory");
    for (volatile size_t round = 0; round <= TRAINING_ROUNDS; round++) run_round(round);
    use_secret();
    return puts("done") < 0;
}

#endif
