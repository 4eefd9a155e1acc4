/* A secret named by its value counts from where the program has put all of it together.
 * analyze: --secret-value key.hex */
#include "expect.h"

static uint8_t decoded[40];

int main(void) {
    FILE *text = fopen("key.hex", "r");
    for (int i = 31; i >= 0; i--) {
        CHECK(fseek(text, 2 * i, SEEK_SET) == 0 && fscanf(text, "%2hhx", &decoded[4 + i]) == 1);
        if (i == 1) PUBLIC(decoded[35]);
    }
    PUBLIC(decoded[3]);
    SECRET(decoded[4]);
    SECRET(decoded[35]);
    PUBLIC(decoded[36]);

    uint8_t raw[32];
    CHECK(read(open("key", O_RDONLY), raw, 32) == 32);
    SECRET(raw[31]);
}
