/* Each way to leak that constant-time repairs: shapes NAME KEY_FILE */
#include <string.h>
#include <sys/mman.h>

#include "../dual-path/key.h"

#define SHAPE NOINLINE static uint64_t
#define BIT(i) (key[(i) / 8 % 32] >> (i) % 8 & 1)

static uint8_t key[32];
static volatile uint64_t one = 1, sink;

NOINLINE static uint64_t mix(uint64_t value, uint64_t *counts, int count) {
    uint64_t local[8];
    for (int i = 0; i < 8; i++) local[i] = value * (i + one);
    for (int i = 0; i < count; i++) counts[i] += local[i % 8];
    return value * 5 + local[count % 8];
}

NOINLINE static uint64_t eight(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, uint64_t g, uint64_t h) {
    return a + 2 * b + 3 * c + 5 * d + 7 * e + 11 * f + 13 * g + 17 * h + one;
}

SHAPE calls(void) {
    uint64_t sum = 1, *counts = calloc(5, sizeof *counts), copy[5] = {0};
    for (int i = 0; i < 24; i++) {
        if (BIT(i)) {
            sum = mix(sum, counts, 4 + one);
            if (BIT(i + 40)) memcpy(copy, counts, 39 + one);
            else memset(copy, i, 8 + one);
        } else {
            sum ^= eight(sum, one, one, one, one, one, sum >> 3, i + one);
        }
    }
    return sum + counts[4] + copy[0] + copy[4];
}

SHAPE cases(void) {
    uint64_t sum = 7;
    for (int i = 0; i < 32; i++) {
        switch (key[i] & 7) {
        case 0: sum *= 3; break;
        case 1: sum += 11; /* fall through */
        case 2: sum ^= sum >> 7; break;
        case 3: sink = sum; break;
        case 4: sum -= i; break;
        case 5: sum <<= 1; break;
        case 6: continue;
        default: sum += sink;
        }
        sum++;
    }
    return sum;
}

NOINLINE static uint64_t twice(uint64_t value) { return 2 * value; }
NOINLINE static uint64_t squared(uint64_t value) { return value * value + 1; }
NOINLINE static uint64_t noted(uint64_t value) { return sink += value; }
NOINLINE static uint64_t less(uint64_t value) { return value - 9; }

SHAPE pointers(void) {
    static uint64_t (*const steps[])(uint64_t) = {twice, squared, noted, less};
    uint64_t sum = 3;
    for (int i = 0; i < 32; i++) sum = steps[key[i] & 3](sum) + 1;
    return sum;
}

SHAPE loops(void) {
    uint64_t sum = 0;
    for (int i = 0; i < 4; i++) {
        for (int turn = 0; turn < (key[i] & 15); turn++) sum = sum * 3 + one;
        for (uint32_t rest = key[i + 4] * 0x01010101u; rest; rest >>= 1) sum += one;
        int found = 0;
        while (found < 8 + (int)one && !BIT(100 + 9 * i + found)) found++;
        sum += found;
    }
    return sum;
}

NOINLINE static uint64_t first_two(const uint64_t *pair) { return pair[0] * one + pair[1]; }

SHAPE tables(void) {
    static const uint16_t constant[256] = {5, 7, 9, [100] = 300, [255] = 1};
    static const struct __attribute__((packed)) { uint8_t tag; uint32_t value; } packed[16] = {{1, 2}, {3, 0x01020304}, [15] = {5, 6}};
    static uint8_t written[64];
    uint32_t on_stack[16] = {0};
    uint64_t sum = 0, (*on_heap)[2] = malloc(32 * sizeof *on_heap), wide[2] = {0};
    for (int i = 0; i < 32; i++) on_heap[i][0] = i * 77, on_heap[i][1] = i ^ 5;
    for (int i = 0; i < 16; i++) {
        sum = sum * 3 + constant[key[i]] + packed[key[i] & 15].value + constant[key[i] % 101];
        on_stack[key[i] >> 4] += i;
        written[key[i + 16] & 63] ^= (uint8_t)sum;
        on_heap[key[i] & 31][i & 1]++;
        sum += first_two(on_heap[key[i + 1] & 31]);
        memcpy(wide, on_heap[key[i + 2] & 31], sizeof wide);
        sum += wide[0] - wide[1];
    }
    for (int i = 0; i < 64; i++) sum = sum * 5 + written[i] + on_stack[i % 16] + on_heap[i % 32][i / 32];
    return sum;
}

SHAPE chosen(void) {
    uint64_t *near = calloc(2, 8), *far = calloc(2, 8);
    for (int i = 0; i < 32; i++) {
        uint64_t *either = BIT(i) ? near : far;
        either[1] = either[1] * 3 + i;
    }
    return near[1] ^ far[1] << 7;
}

SHAPE divisions(void) {
    uint64_t sum = 0, words[4];
    memcpy(words, key, sizeof words);
    for (int i = 0; i < 4; i++) {
        uint64_t a = words[i], b = words[3 - i] >> (13 * i) | 1;
        sum = sum * 3 + a / b + a % b + (uint64_t)((int64_t)a / (int64_t)b) + (uint64_t)((int64_t)a % (int64_t)b);
        sum += (uint32_t)a / (uint32_t)b + (uint64_t)((int32_t)a % (int32_t)b) + (uint16_t)a % (uint16_t)b + (uint8_t)a / (uint8_t)b;
        sum += (uint32_t)a / 3329 + (uint64_t)((int32_t)a / 3329) + (uint64_t)((int64_t)a % 1000003) + a / 7 + (uint16_t)a % 12289;
    }
    return sum;
}

SHAPE strings(void) {
    char text[17] = {0}, other[17] = "aabbaabbaabbaabb";
    for (int i = 0; i < 16; i++) text[i] = (char)(BIT(i) + 'a') & -(char)(key[i] > 40);
    uint64_t sum = (uint64_t)memcmp(text, other, 15 + one) * 3 + strnlen(text, 15 + one);
    sum = sum * 7 + (strncmp(text, other, 15 + one) > 0) + 2 * (strcmp(text, other) < 0) + 4 * strlen(text);
    return sum * 2 + (memchr(text, 'b', 15 + one) != NULL);
}

/* Every path that is not wanted would fault or trap. */
SHAPE faults(void) {
    uint8_t *page = mmap(NULL, 3 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(page, 3, 4096);
    if (mprotect(page + 4096, 4096, PROT_NONE) || mprotect(page + 8192, 4096, PROT_READ)) exit(2);
    volatile uint8_t *volatile null = NULL, *last = page + 4088;
    uint64_t sum = 0;
    for (int i = 0; i < 8; i++) {
        unsigned divisor = key[i] & 3, never = (key[i] | (unsigned)one) == 0, length = (key[i] & 15) % 9;
        if (divisor) sum += 1000 / divisor;
        if (never) sum += *null + page[4096];
        if (never & one) *null = 1, *(volatile uint8_t *)(page + 8192) = 1, sum /= one - 1;
        for (unsigned at = 0; at < length; at++) sum += last[at]++;
    }
    return sum;
}

SHAPE floats(void) {
    double sum = 1.5, scale = 0.25 * (double)one;
    for (int i = 0; i < 32; i++) {
        if (BIT(i)) sum = sum * 1.25 + scale, sink = i;
        else sum -= scale;
    }
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    return bits;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
#define TRY(shape) if (!strcmp(argv[1], #shape)) return read_key(argv[2], key, sizeof key), show(shape()), show(sink), 0;
    TRY(calls) TRY(cases) TRY(pointers) TRY(loops) TRY(tables) TRY(chosen) TRY(divisions) TRY(strings) TRY(faults) TRY(floats)
    return 2;
}
