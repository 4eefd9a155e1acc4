/* ChaCha20 (RFC 8439) and X25519 (RFC 7748) in portable C, so that the compiler's flags decide their loops. */
#ifndef PORTABLE_H
#define PORTABLE_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

static uint32_t rotated(uint32_t word, int count) { return word << count | word >> (32 - count); }

static void quarter_round(uint32_t *x, int a, int b, int c, int d) {
    x[a] += x[b], x[d] = rotated(x[d] ^ x[a], 16);
    x[c] += x[d], x[b] = rotated(x[b] ^ x[c], 12);
    x[a] += x[b], x[d] = rotated(x[d] ^ x[a], 8);
    x[c] += x[d], x[b] = rotated(x[b] ^ x[c], 7);
}

/* With a nonce of zeros. */
static void portable_chacha20(uint8_t *data, size_t length, const uint8_t key[32]) {
    uint32_t start[16] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574}, x[16];
    memcpy(start + 4, key, 32);
    for (size_t done = 0; done < length; done += sizeof x, start[12]++) {
        memcpy(x, start, sizeof x);
        for (int round = 0; round < 10; round++) {
            for (int i = 0; i < 4; i++) quarter_round(x, i, 4 + i, 8 + i, 12 + i);
            for (int i = 0; i < 4; i++) quarter_round(x, i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4);
        }
        for (int i = 0; i < 16; i++) x[i] += start[i];
        for (size_t i = 0; i < sizeof x && done + i < length; i++) data[done + i] ^= (uint8_t)(x[i / 4] >> 8 * (i % 4));
    }
}

/* A number modulo 2^255 - 19, in ten signed limbs of 26 and 25 bits in turn. */
enum { LIMBS = 10 };
typedef int64_t element[LIMBS];

static int width_of(int limb) { return 26 - (limb & 1); }

static void carry(element x, int wrap) {
    for (int i = 0; i < LIMBS; i++) {
        int64_t excess = x[i] >> width_of(i);
        x[i] &= ((int64_t)1 << width_of(i)) - 1;
        if (i + 1 < LIMBS) x[i + 1] += excess;
        else x[0] += wrap * excess;
    }
}

static void add(element sum, const element x, const element y, int sign) {
    for (int i = 0; i < LIMBS; i++) sum[i] = x[i] + sign * y[i];
}

static void multiply(element product, const element x, const element y) {
    int64_t wide[2 * LIMBS] = {0};
    for (int i = 0; i < LIMBS; i++)
        for (int j = 0; j < LIMBS; j++) wide[i + j] += x[i] * y[j] * (1 + (i & j & 1));
    for (int i = 0; i < LIMBS; i++) product[i] = wide[i] + 19 * wide[i + LIMBS];
    carry(product, 19), carry(product, 19);
}

static void swap_if(element x, element y, int64_t bit) {
    for (int i = 0; i < LIMBS; i++) {
        int64_t difference = -bit & (x[i] ^ y[i]);
        x[i] ^= difference, y[i] ^= difference;
    }
}

/* The public key of a private one. */
static void portable_x25519(uint8_t result[32], const uint8_t key[32]) {
    static const element base = {9}, a24 = {121665};
    element x2 = {1}, z2 = {0}, x3 = {9}, z3 = {1}, a, b, c, d;
    for (int i = 254; i >= 0; i--) {
        int64_t bit = i == 254 ? 1 : i < 3 ? 0 : key[i / 8] >> i % 8 & 1;
        swap_if(x2, x3, bit), swap_if(z2, z3, bit);
        add(a, x2, z2, 1), add(b, x2, z2, -1), add(c, x3, z3, 1), add(d, x3, z3, -1);
        multiply(d, d, a), multiply(c, c, b), multiply(a, a, a), multiply(b, b, b);
        add(x3, d, c, 1), multiply(x3, x3, x3);
        add(z3, d, c, -1), multiply(z3, z3, z3), multiply(z3, z3, base);
        multiply(x2, a, b), add(b, a, b, -1);
        multiply(z2, b, a24), add(z2, z2, a, 1), multiply(z2, z2, b);
        swap_if(x2, x3, bit), swap_if(z2, z3, bit);
    }
    /* The inverse is the power 2^255 - 21. */
    memcpy(a, z2, sizeof a);
    for (int i = 253; i >= 0; i--) {
        multiply(a, a, a);
        if (i != 2 && i != 4) multiply(a, a, z2);
    }
    multiply(a, a, x2), carry(a, 19);
    /* Adding 19 carries out of the top limb just if the number is not yet below the prime. */
    int64_t excess = 19;
    for (int i = 0; i < LIMBS; i++) excess = (a[i] + excess) >> width_of(i);
    a[0] += 19 * excess, carry(a, 0);
    memset(result, 0, 32);
    for (int i = 0, at = 0; i < LIMBS; i++)
        for (int bit = 0; bit < width_of(i); bit++, at++) result[at / 8] |= (uint8_t)((a[i] >> bit & 1) << at % 8);
}

#endif
