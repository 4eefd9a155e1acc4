/* One function for each thing that a report tells apart. The second argument names a second key.
 * With -DNEW_LEAKS, the program has two more leaks than its baseline. */
#include "../tacit.h"
#include "sample.h"
#include <assert.h>
#include <emmintrin.h>

static const uint8_t sbox[256] = {0x63, 0x7c, 0x77};

static inline __attribute__((always_inline)) uint8_t substitute(uint8_t byte) {
    return ((const volatile uint8_t *)sbox)[byte]; /* leak: address algorithm */
}

APART void encrypt_rounds(uint64_t key) {
    for (volatile int round = 0; round < 8; round++) USE(substitute(key >> 8 * round));
}

static void even(void) { USE(0); }
static void odd(void) { USE(1); }

APART void dispatch(uint64_t key) {
    uintptr_t mask = -(key & 1), target = ((uintptr_t)odd & mask) | ((uintptr_t)even & ~mask);
    ((void (*)(void))target)(); /* leak: branch algorithm */
    USE(0);
}

APART void scale(uint64_t key) {
    __m128d pair = _mm_set_pd((double)(key & 0xffff), 3);
    __asm__ volatile("divsd %0, %0" : "+x"(pair)); /* the secret is in the other lane */
    __asm__ volatile("sqrtpd %0, %0" : "+x"(pair)); /* leak: latency algorithm */
}

APART void swap_if(volatile uint64_t *pair, uint64_t bit) {
    uint64_t one = pair[0], other = pair[1], difference = (one ^ other) & -bit;
    pair[0] = one ^ difference;
    pair[1] = other ^ difference;
}

APART void check_range(uint64_t key) {
    assert(key != 0); /* leak: branch assertion */
}

APART void skip_space(uint8_t byte) {
    if (byte == ' ') USE(0); /* leak: branch parsing */
}

APART void parse_key(uint64_t key) {
    skip_space(key);
    USE(0);
}

/* Both the parser and the algorithm call this, so it belongs to the algorithm. */
APART void compare(uint64_t one, uint64_t other) {
    if (one == other) USE(0); /* leak: branch algorithm */
#ifdef NEW_LEAKS
    if (one == 2 * other) USE(1);
#endif
}

APART void pem_header(uint64_t key) {
    static volatile uint8_t buffer[256];
    compare(key, 1);
    void *block = malloc(key & 0xff); /* leak: address parsing */
    USE(block);
    USE(buffer[key & 0xff]); /* leak: address parsing */
}

APART void compiled_in(void) {
    volatile uint64_t key = 0x7a512d79334b9c77;
    tacit_classify(&key, sizeof key);
    key += 0x1234567;
}

APART void public_work(int count) { USE(count * 3); }
APART void tail_call(uint64_t key) { encrypt_rounds(key); }

int main(int argc, char **argv) {
    uint64_t key = read_word(argv[1]), second = read_word(argv[2]), pair[2] = {key, ~key};
    parse_key(key);
    pem_header(key);
    check_range(key);
    tail_call(key);
    dispatch(second);
    public_work(argc);
    scale(key);
    compare(key, second);
    for (volatile int bit = 0; bit < 8; bit++) swap_if(pair, key >> bit & 1);
    compiled_in();
#ifdef NEW_LEAKS
    USE(key % (uint64_t)argc);
#endif
}
