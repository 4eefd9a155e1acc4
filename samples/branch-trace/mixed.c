/* Ordinary work between calls of a primitive, in the manner of SpectreGuard's synthetic benchmark.
 *
 *   mixed chacha20|c25519 KEY_FILE ROUNDS SEARCHES
 *
 * Each round makes so many binary searches of public data, then runs the primitive once.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "portable.h"

#define PAGE_ALIGNED __attribute__((aligned(4096)))

enum { ENTRIES = 4096 };

/* Pages of their own keep secrets from making public data secret. */
static uint8_t key[4096] PAGE_ALIGNED, buffer[4096] PAGE_ALIGNED;
static uint32_t sorted[ENTRIES] PAGE_ALIGNED, visits[ENTRIES] PAGE_ALIGNED;

__attribute__((noinline)) uint32_t search(uint32_t state, long count) {
    while (count--) {
        state = state * 1664525 + 1013904223;
        uint32_t low = 0, high = ENTRIES;
        while (high - low > 1) {
            uint32_t middle = (low + high) / 2;
            if (sorted[middle] <= state) visits[low = middle]++;
            else high = middle;
        }
    }
    return state;
}

__attribute__((noinline)) void primitive(int is_chacha) {
    if (is_chacha) portable_chacha20(buffer, sizeof buffer, key);
    else portable_x25519(buffer, key);
}

__attribute__((noinline)) uint32_t rounds(int is_chacha, long count, long searches) {
    uint32_t state = 1;
    while (count--) {
        state = search(state, searches);
        primitive(is_chacha);
    }
    return state;
}

int main(int argc, char **argv) {
    if (argc != 5 || read(open(argv[2], O_RDONLY), key, 32) != 32) return 2;
    for (uint32_t i = 0; i < ENTRIES; i++) sorted[i] = i << 20;
    uint32_t state = rounds(!strcmp(argv[1], "chacha20"), atol(argv[3]), atol(argv[4]));
    return write(1, buffer, 32) < 0 || write(1, &state, sizeof state) < 0;
}
