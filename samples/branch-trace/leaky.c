/* Square and multiply, whose helper's returns spell out the key although no taint reaches them.
 *
 *   leaky file|stdin|argument|variable|classify|checked SOURCE
 *
 * `checked` is a file that must end in the sum of its other bytes.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../tacit.h"

enum { KEY_BYTES = 32 };

__attribute__((noinline)) uint64_t multiply(uint64_t a, uint64_t b) { return a * b + (a >> 32); }

__attribute__((noinline)) uint64_t exponentiate(const uint8_t *key) {
    uint64_t result = 3;
    for (int bit = 0; bit < 8 * KEY_BYTES; bit++) {
        result = multiply(result, result);
        if (key[bit / 8] >> bit % 8 & 1) result = multiply(result, 0x9e3779b97f4a7c15);
    }
    return result;
}

__attribute__((noinline)) uint8_t sum(const volatile uint8_t *bytes, int count) {
    uint8_t total = 0;
    for (int i = 0; i < count; i++) total += bytes[i];
    return total;
}

static int read_key(uint8_t *key, const char *kind, const char *source) {
    if (!strcmp(kind, "argument") || !strcmp(kind, "variable")) {
        const char *text = kind[0] == 'a' ? source : getenv(source);
        return text && memcpy(key, text, KEY_BYTES);
    }
    FILE *file = !strcmp(kind, "stdin") ? stdin : fopen(source, "rb");
    if (!file || fread(key, 1, KEY_BYTES, file) != KEY_BYTES) return 0;
    if (!strcmp(kind, "classify")) tacit_classify(key, KEY_BYTES);
    return strcmp(kind, "checked") || sum(key, KEY_BYTES - 1) == key[KEY_BYTES - 1];
}

int main(int argc, char **argv) {
    uint8_t key[KEY_BYTES];
    if (argc < 3 || !read_key(key, argv[1], argv[2])) return 1;
    uint64_t result = exponentiate(key) + sum(key, KEY_BYTES);
    tacit_declassify(&result, sizeof result);
    /* Shows how often the program ran for real, and with which key. */
    FILE *log = fopen("leaky.log", "ab");
    return !log || fwrite(&result, sizeof result, 1, log) != 1;
}
