/* Registers keep their taint across a handler, and a fault ends its block where it strikes.
 * analyze: */
#include "expect.h"
#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>

static sigjmp_buf recovery;
static volatile sig_atomic_t ticks;
static uint8_t before, after;

static void tick(int number) {
    __asm__ volatile("xor %%r8d, %%r8d" : : : "r8", "cc");
    PUBLIC(number);
    ticks++;
}

static void recover(int number) { siglongjmp(recovery, number); }

int main(void) {
    signal(SIGALRM, tick);
    signal(SIGSEGV, recover);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
    uint64_t kept;
    __asm__ volatile("mov %1, %%r8; 1: cmpl $5, %2; jl 1b; mov %%r8, %0"
                     : "=r"(kept)
                     : "r"((uint64_t)classified(1)), "m"(ticks)
                     : "r8", "cc");
    SECRET(kept);
    alarm(0);

    if (!sigsetjmp(recovery, 1))
        __asm__ volatile("mov %2, %0; movb $0, 0; mov %2, %1"
                         : "+m"(before), "+m"(after)
                         : "q"(classified(1)));
    OPAQUE(&before);
    OPAQUE(&after);
    SECRET(before);
    PUBLIC(after);
}
