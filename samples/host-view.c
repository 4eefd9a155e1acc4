/* host-view KEY_FILE: handles a key, prints where two blocks and their masks are, and waits for its input to end.
 * Meanwhile a test reads its memory from outside, as a host would. */
#include <emmintrin.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static uint8_t key[32];
static __m128i blocks[256];

/* Two blocks, half a page apart, that come to hold zeros whatever the key is. */
static APART void select_none(volatile __m128i *to, __m128i none) {
    __m128i selected = _mm_and_si128(_mm_loadu_si128((const void *)key), none);
    to[0] = selected, to[128] = selected;
}

/* Under masking the store to a file faults, while a register holds the key. */
static APART void log_to_file(volatile __m128i *file, volatile __m128i *result) {
    __m128i secret = _mm_loadu_si128((const void *)key);
    __asm__ volatile("" : "+x"(secret));
    *file = _mm_cmpeq_epi8(secret, secret);
    *file = _mm_add_epi8(secret, secret);
    __asm__ volatile("" : "+x"(secret));
    *result = _mm_add_epi16(secret, secret);
    __asm__ volatile("pxor %0, %0" : "+x"(secret));
}

int main(int argc, char **argv) {
    if (argc != 2 || read(open(argv[1], O_RDONLY), key, sizeof key) != sizeof key) return 1;
    int fd = fileno(tmpfile());
    if (ftruncate(fd, 4096)) return 1;
    log_to_file(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), &blocks[1]);
    select_none(blocks, _mm_set1_epi32(argc - 2));
    /* The masking runtime keeps the distance to the masks here. Without it, the word is zero. */
    uint64_t distance;
    __asm__ volatile("mov %%fs:0xe8, %0" : "=r"(distance));
    printf("%lu %lu %lu\n", (uint64_t)&blocks[0], (uint64_t)&blocks[128], distance);
    fflush(stdout);
    return getchar() != EOF;
}
