/* Runs about as many instructions as the second argument says, leaking in every way as it goes. */
#include "sample.h"

/* Rounds longer than ten instructions are filled up with NOPs. */
#ifndef INSTRUCTIONS_PER_ROUND
#define INSTRUCTIONS_PER_ROUND 10
#endif

int main(int argc, char **argv) {
    static uint8_t table[256];
    uint64_t key = read_word(argv[1]), rounds = argc > 2 ? atol(argv[2]) / INSTRUCTIONS_PER_ROUND : 1;
    __asm__ volatile("jmp 2f\n"
                     "1: rol %0; movzbl %b0, %%eax; mov %b0, (%2,%%rax); div %b3; test %0, %0; jz 3f\n"
                     "3: ret\n"
                     "2: call 1b; .fill %c4, 1, 0x90; dec %1; jnz 2b"
                     : "+q"(key), "+r"(rounds)
                     : "r"(table), "q"(3), "i"(INSTRUCTIONS_PER_ROUND - 10)
                     : "rax", "cc", "memory");
}
