/* Secret branches that cannot be protected: refused KEY
 *
 * Each line that must be reported ends with the cause. */
#include <stdio.h>

#include "key.h"

static uint8_t key[32];
static volatile uint64_t total;

NOINLINE static void add(unsigned amount) {
    total = total * 31 + amount;
}

NOINLINE void system_call(void) {
    if (key[0] & 1) { /* system-call */
        long number = 39;
        __asm__ volatile("syscall" : "+a"(number) : : "rcx", "r11");
    }
}

NOINLINE void library_call(void) {
    if (key[1] & 1) { /* call */
        fflush(stdout);
    }
}

NOINLINE void recursion(unsigned depth) {
    if (depth > 0) {
        if (key[2 + depth] & 1) { /* recursion */
            recursion(depth - 1);
            add(depth);
        }
    }
}

NOINLINE void secret_count(void) {
    unsigned count = key[8] & 7;
    do {
        add(count);
        fflush(stdout);
    } while (count--); /* loop */
}

NOINLINE void atomic(void) {
    if (key[10] & 1) { /* instruction */
        __atomic_fetch_add(&total, 1, __ATOMIC_SEQ_CST);
    }
}

NOINLINE void ending(void) {
    if (key[11] == 0x42) { /* no-join */
        abort();
    }
}

NOINLINE void around_ending(void) {
    if (key[9] & 1) { /* nested */
        ending();
        add(1);
    }
}

int main(int argc, char **argv) {
    read_key(argv[argc - 1], key, sizeof key);
    system_call();
    library_call();
    recursion(argc + 1);
    secret_count();
    around_ending();
    atomic();
    ending();
    show(total);
    return 0;
}
