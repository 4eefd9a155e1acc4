/* Modular exponentiation that multiplies only for the key's one bits. */
#include "sample.h"

APART uint64_t power(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (int bit = 63; bit >= 0; bit--) {
        result *= result;
        if (exponent >> bit & 1) { /* leak: branch algorithm */
            result *= base;
            USE(result);
        }
    }
    return result;
}

int main(int argc, char **argv) { USE(power(argc + 1, read_word(argv[1]))); }
