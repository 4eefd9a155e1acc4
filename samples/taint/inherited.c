/* Secrets that the program is started with. The test opens `key` as descriptor 7, pipes text to
 * standard input, and sets TOKEN and OTHER.
 * analyze: --secret-stdin --secret-fd 7 --secret-env TOKEN --secret-arg 2 -- public hunter2 */
#include "expect.h"

int main(int argc, char **argv) {
    uint8_t byte;
    CHECK(argc == 3 && read(0, &byte, 1) == 1);
    SECRET(byte);
    CHECK(read(open("/dev/zero", O_RDONLY), &byte, 1) == 1);
    PUBLIC(byte);
    CHECK(read(7, &byte, 1) == 1);
    SECRET(byte);
    PUBLIC(argv[1][0]);
    SECRET(argv[2][6]);
    PUBLIC(argv[2][7]);
    SECRET(getenv("TOKEN")[0]);
    PUBLIC(getenv("OTHER")[0]);
}
