/* Square-and-multiply modulo 2^255 - 19, which multiplies only for the key's one bits: modexp KEY */
#include <string.h>

#include "key.h"

#define WORDS 4
#define KEY_BYTES 16

typedef unsigned __int128 wide;

/* The result is below 2^256, and may be one of the factors. */
NOINLINE void multiply(uint64_t *result, const uint64_t *left, const uint64_t *right, int words) {
    uint64_t product[2 * WORDS] = {0};
    for (int i = 0; i < words; i++) {
        wide carry = 0;
        for (int j = 0; j < words; j++) {
            carry += (wide)left[i] * right[j] + product[i + j];
            product[i + j] = (uint64_t)carry;
            carry >>= 64;
        }
        product[i + words] = (uint64_t)carry;
    }
    /* 2^256 is 38 modulo the prime. */
    for (int round = 0; round < 3; round++) {
        wide carry = 0;
        for (int i = 0; i < words; i++) {
            carry += (wide)product[i + words] * 38 + product[i];
            product[i] = (uint64_t)carry;
            product[i + words] = 0;
            carry >>= 64;
        }
        product[words] = (uint64_t)carry;
    }
    memcpy(result, product, words * sizeof *result);
}

NOINLINE void power(uint64_t *result, const uint64_t *base, const uint8_t *key, int bits, int words) {
    for (int i = bits - 1; i >= 0; i--) {
        multiply(result, result, result, words);
        if (key[i / 8] >> i % 8 & 1) {
            multiply(result, result, base, words);
        }
    }
}

int main(int argc, char **argv) {
    static const uint64_t base[WORDS] = {0x243f6a8885a308d3, 0x13198a2e03707344, 0xa4093822299f31d0, 7};
    uint8_t key[KEY_BYTES];
    uint64_t *result = calloc(WORDS, sizeof *result);
    if (argc != 2 || !result) {
        return 2;
    }
    read_key(argv[1], key, sizeof key);
    result[0] = 1;
    power(result, base, key, 8 * KEY_BYTES, WORDS);
    for (int i = WORDS - 1; i >= 0; i--) {
        show(result[i]);
    }
    return 0;
}
