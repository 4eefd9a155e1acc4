/* Keeps two balances, for faults to be injected into, and then uses the first in one way.
 *
 *   ledger load|store|divide|print|open|neighbour|ignore
 *
 * `deposit` is called three times, and then `audit`.
 */
#include <fcntl.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define PAGE 4096
#define LINE 64
/* Enough to overflow a 7-bit counter twice. */
#define REWRITES 300

typedef volatile uint8_t Page[PAGE] __attribute__((aligned(PAGE)));
Page balance = {'0'}, savings = {'5'};

__attribute__((noipa)) void deposit(void) { balance[0]++; }

static char divide_by_balance(void) {
    uint16_t dividend = '3';
    __asm__ volatile("divb %1" : "+a"(dividend) : "m"(balance[0]) : "cc");
    return (char)('0' + dividend);
}

/* Writes a block of the same page to memory again and again. */
static void rewrite_neighbour(void) {
    for (int round = 0; round < REWRITES; round++) {
        balance[PAGE / 2] = (uint8_t)round;
        _mm_clflush((const void *)&balance[PAGE / 2]);
        _mm_mfence();
    }
}

__attribute__((noipa)) int audit(const char *use) {
    char result = '-';
    if (strcmp(use, "print") == 0) return write(1, (const void *)balance, 1) != 1;
    if (strcmp(use, "load") == 0) result = (char)balance[0];
    if (strcmp(use, "store") == 0) balance[LINE - 1] = 1;
    if (strcmp(use, "divide") == 0) result = divide_by_balance();
    if (strcmp(use, "open") == 0) (void)open((const char *)balance, O_RDONLY);
    if (strcmp(use, "neighbour") == 0) rewrite_neighbour();
    return write(1, &result, 1) != 1;
}

int main(int argc, char **argv) {
    for (int round = 0; round < 3; round++) deposit();
    return argc == 2 ? audit(argv[1]) : 2;
}
