/* Pairs of functions, of which one leaks and the other only looks as if it did. */
#include <immintrin.h>

#include "sample.h"

static volatile uint64_t zero, one = 1;
static void *volatile kept;
static uint8_t writable[256], padding[256];
static _Alignas(32) int32_t lanes[32];

APART void cleared_bit(uint64_t key) {
    volatile uint8_t low = key & 0x7f;
    if (low & 0x80) USE(0);
    if (low & 0x40) USE(1); /* leak: branch algorithm */
}

APART void set_bit(uint64_t key) {
    volatile uint64_t odd = key | 1;
    if (odd == 0) USE(0);
    if (odd == 1) USE(1); /* leak: branch algorithm */
}

APART void public_mask(uint64_t key) {
    volatile uint64_t none = key & zero, some = key & one;
    if (none) USE(0);
    if (some) USE(1); /* leak: branch algorithm */
}

static uint64_t choose(uint64_t condition, uint64_t if_set, uint64_t otherwise) {
    __asm__("test %1, %1; cmovnz %2, %0" : "+r"(otherwise) : "r"(condition), "r"(if_set) : "cc");
    return otherwise;
}

APART void public_choice(uint64_t key) {
    if (choose(zero, key, 7) == 3) USE(0);
    if (choose(one, key, 7) == 3) USE(1); /* leak: branch algorithm */
}

APART void writable_table(uint64_t key) {
    volatile uint8_t found = ((volatile uint8_t *)writable)[key & 0xff]; /* leak: address algorithm */
    if (found) USE(0); /* leak: branch algorithm */
}

/* A full gather replaces every lane of its secret destination. */
APART __attribute__((target("avx2"))) void full_gather(uint64_t key) {
    __m256i all = _mm256_set1_epi32(-(int)one), index = _mm256_set1_epi32(zero);
    __m256i found = _mm256_mask_i32gather_epi32(_mm256_set1_epi32(key), lanes, index, all, 4);
    if (_mm256_movemask_epi8(found)) USE(0);
}

APART __attribute__((target("avx2"))) void lane_masks(uint64_t key) {
    __m256i secret = _mm256_set1_epi32(key), public = _mm256_set1_epi32(-(int)one);
    __asm__ volatile("vpmaskmovd %0, %1, %2" : : "x"(secret), "x"(public), "m"(lanes[8]));
    __asm__ volatile("vpmaskmovd %0, %1, %2" : : "x"(public), "x"(secret), "m"(lanes[16])); /* leak: address algorithm */
}

/* In a block of its own, so that nothing else there is secret. */
APART __attribute__((target("avx2"))) void overwrite_lanes(void) {
    _mm256_maskstore_epi32(lanes + 8, _mm256_set1_epi32(-(int)one), _mm256_setzero_si256());
}

APART void wiped_lanes(void) {
    if (*(volatile int32_t *)&lanes[8]) USE(0);
}

APART void on_stack(uint64_t key) {
    kept = __builtin_alloca(16 + (key & 0xff)); /* leak: address algorithm */
    USE(0);
}

/* The compiler ends these with a jump. Their findings lie in or at the C library. */
APART void *on_heap(uint64_t key) { return malloc(16 + (key & 0xff)); }
APART ssize_t to_kernel(uint64_t key) { return write(-1, padding, key & 0xff); }

int main(int argc, char **argv) {
    uint64_t key = read_word(argv[1]);
    cleared_bit(key), set_bit(key), public_mask(key), public_choice(key), writable_table(key);
    full_gather(key), lane_masks(key), overwrite_lanes(), wiped_lanes(), on_stack(key);
    if (argc > 2) kept = on_heap(key), zero = to_kernel(key);
}
