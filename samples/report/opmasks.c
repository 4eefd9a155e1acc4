/* AVX-512: what its masks choose, hide and give away, in the lower and the upper registers and lanes. */
#include <immintrin.h>

#include "sample.h"

static volatile __mmask16 low_half = 0x00ff, all = 0xffff;
static volatile int zero;
static _Alignas(64) int32_t lanes[48];

/* Keeps the compiler from looking through a vector. */
static __m512i opaque(__m512i vector) {
    __asm__ volatile("" : "+v"(vector));
    return vector;
}

APART void merged(__m512i key) {
    __m512i half = opaque(_mm512_mask_mov_epi32(key, low_half, _mm512_set1_epi32(zero)));
    if (_mm512_mask_test_epi32_mask(low_half, half, half)) USE(0);
    if (_mm512_mask_test_epi32_mask(all, half, half)) USE(1); /* leak: branch algorithm */
}

APART void stored(__m512i key) {
    _mm512_mask_storeu_epi32(lanes, low_half, key);
    if (*(volatile int32_t *)&lanes[8]) USE(0);
    if (*(volatile int32_t *)&lanes[7]) USE(1); /* leak: branch algorithm */
}

APART void upper_lanes(__m512i key) {
    __m512i mask = opaque(_mm512_maskz_set1_epi32(~low_half, -1)), upper = opaque(_mm512_and_si512(key, mask));
    if (_mm256_movemask_epi8(_mm512_castsi512_si256(upper))) USE(0);
    if (_mm256_movemask_epi8(_mm512_extracti64x4_epi64(upper, 1))) USE(1); /* leak: branch algorithm */
}

APART void upper_registers(__m512i key) {
    register __m512i mask __asm__("zmm27") = _mm512_maskz_set1_epi32(low_half, -1);
    __asm__ volatile("vpandd %1, %0, %0" : "+v"(mask) : "v"(key));
    if (_mm256_movemask_epi8(_mm512_extracti64x4_epi64(mask, 1))) USE(0);
    if (_mm256_movemask_epi8(_mm512_castsi512_si256(mask))) USE(1); /* leak: branch algorithm */
}

APART void secret_mask(__m512i key) {
    __mmask16 chosen = _mm512_test_epi32_mask(key, key);
    opaque(_mm512_mask_mov_epi32(key, chosen, _mm512_set1_epi32(zero)));
    __asm__ volatile("vpcompressd %1, %0%{%2%}" : "=m"(lanes[16]) : "v"(key), "Yk"(chosen)); /* leak: address algorithm */
}

APART void gathered(__m512i key) {
    __m512i found = _mm512_mask_i32gather_epi32(key, all, _mm512_set1_epi32(zero), lanes + 40, 4);
    if (_mm512_test_epi32_mask(found, found)) USE(0);
    __m512i index = _mm512_and_si512(key, _mm512_set1_epi32(7));
    opaque(_mm512_i32gather_epi32(index, lanes + 40, 4)); /* leak: address algorithm */
}

int main(int argc, char **argv) {
    __m512i key = _mm512_set1_epi64(read_word(argv[argc - 1]));
    merged(key), stored(key), upper_lanes(key), upper_registers(key), secret_mask(key), gathered(key);
}
