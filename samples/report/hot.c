/* A function that runs often enough to be replayed as machine code, under two stacks and with changing taint. */
#include "sample.h"

#define ROUNDS 30000

static const volatile uint8_t table[256];
static volatile uint64_t cells[3];

APART void mix(volatile uint64_t *to, const volatile uint64_t *from, uint64_t value) {
    *to = value;
    USE(table[*from & 0xff]); /* leak: address algorithm */
}

/* The lookup is secret only in the rounds in which it reads what was just stored. */
APART void sometimes(uint64_t key, int round) {
    mix(cells, cells + round % 3, key);
    cells[0] = 0;
}

APART void always(uint64_t key) {
    mix(cells, cells, key);
    cells[0] = 0;
}

int main(int argc, char **argv) {
    uint64_t key = read_word(argv[1]);
    for (int round = 0; round < ROUNDS; round++) {
        sometimes(key, round);
        sometimes(argc, round);
        always(key);
    }
}
