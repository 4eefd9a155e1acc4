/* A Montgomery ladder over numbers that keep their length after their digits: big_number KEY
 *
 * The length must stay public, and the top digit must not. */
#include <stdio.h>
#include <string.h>

#include "../tacit.h"
#include "key.h"

#define DIGITS 4

struct number {
    uint32_t digits[DIGITS];
    int length;
};

NOINLINE void multiply(struct number *result, const struct number *left, const struct number *right) {
    static uint32_t product[2 * DIGITS];
    int length = left->length;
    memset(product, 0, sizeof product);
    for (int i = 0; i < length; i++) {
        uint64_t carry = 0;
        for (int j = 0; j < length; j++) {
            carry += (uint64_t)left->digits[i] * right->digits[j] + product[i + j];
            product[i + j] = (uint32_t)carry;
            carry >>= 32;
        }
        product[i + length] = (uint32_t)carry;
    }
    for (int i = 0; i < length; i++) {
        result->digits[i] = product[i] + 977 * product[i + length];
    }
    if (result->digits[DIGITS - 1] >> 31) {
        for (int i = 0; i < length; i++) {
            result->digits[i] -= 0x40000003;
        }
    }
}

int main(int argc, char **argv) {
    uint8_t key[2];
    FILE *file = fopen(argv[argc - 1], "rb");
    struct number *low = malloc(sizeof *low), high = {{5, 0x9e3779b9, 0x7f4a7c15, 0x1234567}, argc + 2};
    if (argc != 2 || !file || !low || fread(key, 1, sizeof key, file) != sizeof key) {
        return 2;
    }
    *low = (struct number){{1}, high.length};
    __asm__ volatile("" : "+m"(high.length), "+m"(low->length));
    for (int i = 0; i < 16; i++) {
        if (key[i / 8] >> i % 8 & 1) {
            multiply(low, low, &high);
            multiply(&high, &high, &high);
        } else {
            multiply(&high, low, &high);
            multiply(low, low, low);
        }
    }
    uint32_t top = low->digits[DIGITS - 1];
    show(top);
    tacit_declassify(&top, sizeof top);
    if (top == 0x12345678) {
        puts("What is declassified may steer anything.");
    }
    return 0;
}
