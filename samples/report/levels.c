/* Chooses its code by the processor's features, as libraries do. Each path has a leak of its own. */
#include "sample.h"

#define PATH(name) \
    APART void name(uint64_t key) { \
        if (key & 1) USE(#name); \
    }

PATH(sse2)
PATH(sse4)
PATH(aesni)
PATH(avx2)
PATH(avx512)

int main(int argc, char **argv) {
    uint64_t key = read_word(argc > 1 ? argv[1] : "/dev/stdin");
    if (__builtin_cpu_supports("avx512f")) avx512(key);
    else if (__builtin_cpu_supports("avx2")) avx2(key);
    else if (__builtin_cpu_supports("aes")) aesni(key);
    else if (__builtin_cpu_supports("sse4.2")) sse4(key);
    else sse2(key);
}
