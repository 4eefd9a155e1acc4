/* recoded KEY_FILE: walks a key by digits that come from a table filled at run time, where narrow taint is lost.
 * A key and its complement take the same branches, as a digit says only whether two neighbouring bits differ. */
#include <stdint.h>
#include <stdio.h>

static volatile uint8_t digits[4];
static volatile uint64_t steps;

__attribute__((noinline)) void walk(const uint8_t *key) {
    for (int bit = 0; bit < 8 * 31; bit++) {
        int pair = (key[bit / 8] | key[bit / 8 + 1] << 8) >> bit % 8 & 3;
        if (digits[pair]) steps++;
    }
}

int main(int argc, char **argv) {
    uint8_t key[32];
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file || fread(key, 1, sizeof key, file) != sizeof key) return 1;
    digits[1] = digits[2] = 1;
    walk(key);
}
