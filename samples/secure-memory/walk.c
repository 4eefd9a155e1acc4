/* Prints the cycles of two loads that miss every cache: one that needs a page-table entry from
 * memory, and one whose page is already in the TLB.
 */
#include <stdint.h>
#include <stdio.h>
#include <x86intrin.h>

#define PAGE 4096
/* Far enough apart that their entries are not fetched together. */
#define DISTANCE (1024 * PAGE)

static volatile uint8_t memory[3 * DISTANCE] __attribute__((aligned(PAGE)));

__attribute__((noipa)) static unsigned long long time_load(size_t offset) {
    /* Lets all earlier lines be verified. */
    for (uint64_t start = __rdtsc(); __rdtsc() - start < 10000;) {}
    uint64_t start = __rdtsc();
    (void)memory[offset];
    _mm_lfence();
    return __rdtsc() - start;
}

int main(void) {
    time_load(DISTANCE);
    unsigned long long walked = time_load(2 * DISTANCE), known = time_load(2 * DISTANCE + PAGE / 2);
    printf("%llu %llu\n", walked, known);
    return 0;
}
