/* Compresses a secret coefficient with a division, as Kyber's reference code once did. */
#include "sample.h"

static volatile uint32_t modulus = 3329;

APART uint32_t compress(uint32_t coefficient) {
    return (2 * coefficient + modulus / 2) / modulus & 1; /* leak: latency algorithm */
}

int main(int argc, char **argv) {
    USE(argc / modulus);
    USE(compress(read_word(argv[1]) & 0xfff));
}
