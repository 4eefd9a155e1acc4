// A handler finds the interrupted address between the program's own labels, and resumes at another.
//$ build; mask_all; same
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <ucontext.h>
extern char spin_start[], spin_end[], risky[], rescue[];
long spin(volatile long *), peek(long *, long fallback);
__asm__(".text\nspin:\nspin_start: incq 8(%rdi); cmpq $0, (%rdi); je spin_start\nspin_end: ret\n"
        "peek: lea 1(%rsi), %r9\nrisky: mov (%rdi), %rax; ret\n.p2align 5\nrescue: mov %r9, %rax; ret\n");
static volatile long words[2], inside;
static void on_alarm(int number, siginfo_t *info, void *context) {
    char *at = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    if (words[1] && !words[0] && spin_start <= at && at < spin_end && ++inside == 50) words[0] = 1;
}
static void on_fault(int number, siginfo_t *info, void *context) {
    greg_t *at = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    if (*at == (greg_t)risky) *at = (greg_t)rescue;
}
int main(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = on_alarm, .sa_flags = SA_SIGINFO}, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, 0);
    spin(words);
    printf("%ld %ld %ld\n", inside, peek(&(long){7}, 1), peek(0, 41));
}
