// Handlers with siginfo, alternate stacks, guard pages, and a fast timer that reads masked data.
// build: gcc -O2 $IN -o $OUT
// build: gcc -O2 -no-pie -fno-pie $IN -o $OUT
// harden: train
// harden: --level base --mask-all
// harden: --mask-all
#include "common.h"
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>

static volatile uint64_t watched[4], allowed[2], ticks, torn, shared_count;
static volatile uint8_t watched_byte;
static sigjmp_buf recovery;
static uint8_t *guarded, alternate[1 << 16];
static volatile int should_unprotect;

static void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    CHECK(!sigaction(signal, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags}, NULL));
}

static void on_tick(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    for (int i = 0; i < 4; i++) torn += watched[i] != allowed[0] && watched[i] != allowed[1];
    torn += watched_byte != (uint8_t)allowed[0] && watched_byte != (uint8_t)allowed[1];
    /* One instruction, so the interrupted one cannot lose this update. */
    __asm__ volatile("addq $1, %0" : "+m"(shared_count));
    ticks++;
}

static void store_under_timer(long rounds) {
    memcpy((void *)allowed, key, sizeof allowed);
    for (int i = 0; i < 4; i++) watched[i] = allowed[0];
    watched_byte = (uint8_t)allowed[0];
    handle(SIGALRM, on_tick, SA_RESTART);
    if (rounds > 1) setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    uint64_t own_count = 0;
    for (; own_count < 8 || ticks < 40 * (uint64_t)(rounds - 1); own_count++) {
        watched[own_count % 4] = allowed[own_count / 4 % 2];
        watched_byte = (uint8_t)allowed[own_count % 2];
        __asm__ volatile("addq $1, %0" : "+m"(shared_count));
        if (own_count % 512 == 0) CHECK(!access("/", F_OK));
    }
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
    printf("torn %lu, lost %lu\n", torn, own_count + ticks - shared_count);
}

static void on_fault(int signal, siginfo_t *info, void *context) {
    uint8_t here, *address = info->si_addr;
    (void)context;
    long offset = address >= guarded && address < guarded + 8192 ? address - guarded : address ? -1 : -2;
    printf("signal %d, code %d, at %ld, on the alternate stack %d\n", signal, offset == -1 ? 0 : info->si_code, offset,
           &here > alternate && &here < alternate + sizeof alternate);
    if (!should_unprotect) siglongjmp(recovery, 1);
    show("before the store", guarded, 8192);
    mprotect(guarded, 8192, PROT_READ | PROT_WRITE);
}

static NOINLINE void store_word(void *to) { *(volatile uint64_t *)to = allowed[1]; }

static NOINLINE int overflow(volatile int depth) {
    volatile char frame[500] = {1};
    return depth < 0 ? 0 : overflow(depth + 1) + frame[0];
}

static void fault(void) {
    guarded = mmap(NULL, 3 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    derive(guarded, 8192, 7);
    mprotect(guarded + 4096, 4096, PROT_READ);
    CHECK(!sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL));
    handle(SIGSEGV, on_fault, SA_ONSTACK);
    handle(SIGFPE, on_fault, 0);
    volatile int zero = 0;
    if (!sigsetjmp(recovery, 1)) store_word(guarded + 4096 + 16);
    if (!sigsetjmp(recovery, 1)) store_word(guarded + 4096 - 4);
    if (!sigsetjmp(recovery, 1)) derive(guarded + 4090, 20, 1);
    if (!sigsetjmp(recovery, 1)) store_word((void *)(uintptr_t)zero);
    if (!sigsetjmp(recovery, 1)) ((void (*)(void))(uintptr_t)zero)();
    if (!sigsetjmp(recovery, 1)) zero = *(volatile int *)(uintptr_t)zero;
    if (!sigsetjmp(recovery, 1)) zero = key[0] / zero;
    if (!sigsetjmp(recovery, 1)) overflow(0);
    show("after failed stores", guarded, 8192);
    should_unprotect = 1;
    store_word(guarded + 4096 + 24);
    show("after a retried store", guarded, 8192);
}

static void on_message(int signal, siginfo_t *info, void *context) {
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    printf("got %d with %d; blocked now %d, before %d\n", signal, info->si_value.sival_int, sigismember(&blocked, signal),
           sigismember(&((ucontext_t *)context)->uc_sigmask, SIGSEGV));
}

static void queue_and_wait(void) {
    sigset_t all, none;
    sigfillset(&all), sigemptyset(&none);
    handle(SIGRTMIN, on_message, 0);
    handle(SIGUSR1, on_message, SA_RESETHAND | SA_NODEFER);
    sigprocmask(SIG_SETMASK, &all, NULL);
    for (int i = 0; i < 3; i++) sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = key[i]});
    CHECK(sigsuspend(&none) == -1 && errno == EINTR);
    sigprocmask(SIG_SETMASK, &none, NULL);
    sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = 5});
    struct sigaction now;
    CHECK(!sigaction(SIGUSR1, NULL, &now) && now.sa_handler == SIG_DFL);
    CHECK(!sigaction(SIGRTMIN, NULL, &now) && now.sa_sigaction == on_message);
}

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    store_under_timer(rounds);
    derive(alternate, 8, 1);
    store_word(alternate);
    if (rounds == 1) return 0;
    fault();
    queue_and_wait();
    signal(SIGSEGV, SIG_DFL);
    store_word(NULL);
}
