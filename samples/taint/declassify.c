/* tacit.h, in C and in C++, and --declassify for a plain and an indirect function.
 * analyze: --declassify seal --declassify memcmp
 * build: -x c -fno-builtin
 * build: -x c++ -fno-builtin -fno-exceptions */
#include "expect.h"

#ifdef __cplusplus
extern "C"
#endif
__attribute__((noipa)) int seal(uint8_t *out, const uint8_t *key) {
    SECRET(key[0]);
    out[0] = key[0] ^ 0x5a;
    return key[1];
}

int main(void) {
    uint8_t key[4] = {1, 2, 3, 4}, out[1];
    tacit_classify(key, 3);
    SECRET(key[2]);
    PUBLIC(key[3]);
    tacit_declassify(key + 2, 1);
    PUBLIC(key[2]);

    PUBLIC(seal(out, key));
    PUBLIC(out[0]);
    PUBLIC(memcmp(key, "\1\2", 2));
    SECRET(key[0]);
}
