/* Secret sizes and contents never reach the allocator's results, its metadata or the stack pointer.
 * analyze:
 * build: -fno-builtin
 * build: -fno-builtin -static */
#include "expect.h"

int main(void) {
    for (int round = 0; round < 50; round++) {
        size_t size = classified(round + 1) * 40;
        uint8_t *block = round % 2 ? malloc(size) : calloc(size, 1);
        PUBLIC(block);
        uint64_t *volatile words = (uint64_t *)block;
        PUBLIC(words[-1]);
        for (int i = 0; i < 40; i++) block[i] = classified(i);

        void *neighbour = malloc(24);
        PUBLIC(neighbour);
        block = realloc(block, size * 200);
        PUBLIC(block);
        SECRET(block[39]);
        /* Large blocks move by mremap. */
        block = realloc(block, size * 4000);
        SECRET(block[39]);
        free(block);
        free(neighbour);
    }
    PUBLIC(__builtin_alloca(classified(9)));
}
