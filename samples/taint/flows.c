/* Flows that depend on the addresses and counts which the tracer captures.
 * analyze:
 * build: -mavx2 -mno-red-zone */
#include "expect.h"
#include <immintrin.h>

static const uint8_t constant_table[256] = {1, 2, 3};
static uint8_t writable_table[256];
static __thread uint8_t per_thread[2];

static void tables(uint8_t secret) {
    OPAQUE(writable_table);
    SECRET(constant_table[secret]);
    SECRET(writable_table[secret]);
    __asm__ volatile(LABEL(secret_address) "movzbl (%0), %%eax" : : "r"(constant_table + secret) : "eax");
    __asm__ volatile(LABEL(secret_address) "prefetcht0 (%0)" : : "r"(constant_table + secret));
    __asm__ volatile(LABEL(secret_store) "movb $0, (%0)" : : "r"(writable_table + secret) : "memory");
    ONLY_WIDE(writable_table[1]);

    uint8_t translated = 1;
    __asm__ volatile("xlat" : "+a"(translated) : "b"(writable_table) : "memory");
    ONLY_WIDE(translated);
    uint8_t bit;
    __asm__ volatile("btl %2, (%1); setc %0" : "=q"(bit) : "r"(writable_table + 16), "r"(-120) : "memory");
    ONLY_WIDE(bit);
}

static void masks(uint64_t secret) {
    uint64_t chosen = 1, mask;
    __asm__("cmp $1, %1; cmove %2, %0" : "+r"(chosen) : "r"(secret), "r"(2ul) : "cc");
    SECRET(chosen);
    __asm__("cmp $1, %1; sbb %0, %0" : "=r"(mask) : "r"(secret) : "cc");
    SECRET(mask);
    __asm__ volatile(LABEL(secret_store) "push %0; " LABEL(secret_load) "pop %0" : "+r"(secret));
    __asm__ volatile("xor %k0, %k0" : "+r"(secret) : : "cc");
    PUBLIC(secret);
}

static void strings(uint8_t secret) {
    uint8_t from[64] = {0}, to[64] = {0}, *source = from, *target = to;
    size_t count = 40;
    from[33] = secret;
    __asm__ volatile(LABEL(secret_store) "rep movsb" : "+S"(source), "+D"(target), "+c"(count) : : "memory");
    SECRET(to[33]);
    PUBLIC(to[32]);

    source = from + 40, target = to + 20, count = 10;
    __asm__ volatile("std; rep movsb; cld" : "+S"(source), "+D"(target), "+c"(count) : : "memory");
    SECRET(to[13]);

    target = to, count = 3;
    __asm__ volatile("rep stosb" : "+D"(target), "+c"(count) : "a"(secret) : "memory");
    SECRET(to[2]);
    PUBLIC(to[3]);

    target = from, count = -1;
    __asm__ volatile(LABEL(public_branch) "repne scasb"
                     : "+D"(target), "+c"(count) : "a"(0) : "memory", "cc");
    target = from, count = -1;
    __asm__ volatile(LABEL(secret_branch) "repne scasb"
                     : "+D"(target), "+c"(count) : "a"(1) : "memory", "cc");
    SECRET(count);
}

static void vectors(uint8_t secret) {
    int words[32] = {0}, out[8] = {0};
    words[20] = secret;
    OPAQUE(words);
    __m256i indices = _mm256_setr_epi32(0, 1, 2, 3, 4, 20, 6, 7);
    __m256i gathered = _mm256_mask_i32gather_epi32(indices, words, indices, _mm256_set1_epi32(-1), 4);
    _mm256_maskstore_epi32(out, _mm256_set1_epi32(-1), gathered);
    OPAQUE(out);
    SECRET(out[5]);
    PUBLIC(out[4]);
    SECRET(_mm256_movemask_epi8(_mm256_cmpeq_epi8(gathered, indices)) & 0x100000);

    static uint8_t area[1024] __attribute__((aligned(64)));
    uint64_t restored;
    __asm__ volatile("vmovq %1, %%xmm5; " LABEL(secret_store) "xsave (%2); vpxor %%xmm5, %%xmm5, %%xmm5;"
                     "xrstor (%2); vmovq %%xmm5, %0"
                     : "=r"(restored)
                     : "r"((uint64_t)secret), "r"(area), "a"(6), "d"(0)
                     : "xmm5", "memory");
    SECRET(restored);
}

/* The steps of a vectorised string search, with the secret in byte 3. */
static void comparisons(uint8_t secret) {
    uint8_t bytes[16] = {0, 0, 0, secret};
    OPAQUE(bytes);
    __m128i loaded = _mm_loadu_si128((const __m128i *)bytes);
    unsigned mask;
    __asm__("pcmpeqb %2, %1; pmovmskb %1, %0" : "=r"(mask), "+x"(loaded) : "x"(_mm_set1_epi8(1)));
    SECRET(mask);
    PUBLIC(mask >> 8);

    __m128i moved;
    __asm__("pshufd $0x1b, %1, %0" : "=x"(moved) : "x"(loaded));
    SECRET(_mm_extract_epi8(moved, 15));
    PUBLIC(_mm_extract_epi8(moved, 3));
    __asm__("pshufb %1, %0" : "+x"(moved) : "x"(_mm_set1_epi8(15)));
    SECRET(_mm_extract_epi8(moved, 0));
    __asm__("pxor %0, %0; pcmpeqb %1, %1" : "+x"(moved), "+x"(loaded));
    PUBLIC(_mm_extract_epi8(moved, 0));
    PUBLIC(_mm_extract_epi8(loaded, 3));
}

int main(void) {
    uint8_t secret = classified(1);
    tables(secret);
    masks(secret);
    strings(secret);
    vectors(secret);
    comparisons(secret);
    per_thread[1] = secret;
    uint8_t *plain_address = per_thread;
    __asm__ volatile("" : "+r"(plain_address) : : "memory");
    SECRET(plain_address[1]);
    PUBLIC(plain_address[0]);
}
