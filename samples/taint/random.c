/* Random numbers are secret, except those that libc draws for itself.
 * analyze: --secret-random
 * build: -mrdrnd */
#include "expect.h"
#include <immintrin.h>
#include <sys/random.h>

int main(void) {
    /* free leaves malloc's tcache key, a random number, in the second word. */
    uint64_t *volatile block = malloc(32);
    free(block);
    uint64_t tcache_key;
    __asm__ volatile("mov 8(%1), %0" : "=r"(tcache_key) : "r"(block));
    PUBLIC(tcache_key);

    unsigned long long words[4];
    CHECK(getrandom(words, 16, 0) == 16);
    SECRET(words[1]);
    CHECK(getrandom(words + 2, 8, GRND_NONBLOCK) == 8);
    SECRET(words[2]);
    CHECK(read(open("/dev/urandom", O_RDONLY), words + 3, 8) == 8);
    SECRET(words[3]);
    while (!_rdrand64_step(words)) continue;
    SECRET(words[0]);
}
