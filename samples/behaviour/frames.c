// Functions whose slots and saved registers are kept elsewhere, as handlers, unwinders and longjmp see them.
// build: gcc -O2 $IN -o $OUT
// build: clang -O2 -fno-omit-frame-pointer -no-pie -fno-pie $IN -o $OUT
// harden: train
// harden: --level base --mask-all
// harden: --mask-all
#include "common.h"
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unwind.h>

enum { PAGE = 4096, DWARF_RBX = 3, DWARF_R12 = 12 };
static const uint64_t IN_RBX = 0x1111222233334444, IN_R12 = 0x5555666677778888, PLANTED = 0x0123456789abcdef;

static volatile uint64_t ticks, wrong, in_handler, is_pinned;
static uint64_t *guarded;
static sigjmp_buf recovery;

#define MIX(a, b, c) (a += b, c ^= a, c = c << 13 | c >> 51)

/* Has more values than there are registers. It loads `source` in each round. */
static NOINLINE uint64_t churn(uint64_t seed, long rounds, const volatile uint64_t *source) {
    uint64_t a = seed, b = ~a, c = a * 3, d = a * 5, e = a * 7, f = a * 11, g = a * 13, h = a * 17, i = a * 19;
    uint64_t j = a * 23, k = a * 29, l = a * 31, m = a * 37, n = a * 41, o = a * 43, p = a * 47, q = a * 53, r = a * 59;
    while (rounds--) {
        MIX(a, b, c), MIX(d, e, f), MIX(g, h, i), MIX(j, k, l), MIX(m, n, o), MIX(p, q, r);
        a ^= *source;
        MIX(c, f, g), MIX(i, l, m), MIX(o, r, a), MIX(b, d, h), MIX(e, j, n), MIX(k, p, q);
    }
    return a ^ b ^ c ^ d ^ e ^ f ^ g ^ h ^ i ^ j ^ k ^ l ^ m ^ n ^ o ^ p ^ q ^ r;
}

/* Keeps known values in two registers that `churn` saves. */
static NOINLINE uint64_t pin_and_churn(uint64_t seed, long rounds) {
    register uint64_t first __asm__("rbx") = IN_RBX, second __asm__("r12") = IN_R12;
    __asm__ volatile("" : "+r"(first), "+r"(second) : : "memory");
    is_pinned = 1;
    uint64_t result = churn(seed, rounds, guarded);
    is_pinned = 0;
    __asm__ volatile("" : "+r"(first), "+r"(second) : : "memory");
    return result ^ first ^ second;
}

static _Unwind_Reason_Code check_registers(struct _Unwind_Context *frame, void *found) {
    if (_Unwind_GetGR(frame, DWARF_RBX) == IN_RBX && _Unwind_GetGR(frame, DWARF_R12) == IN_R12) *(int *)found = 1;
    return *(int *)found ? _URC_END_OF_STACK : _URC_NO_REASON;
}

/* Unwinds through the interrupted function, and then needs the same homes as it. */
static void on_tick(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    int found = 0;
    if (is_pinned) _Unwind_Backtrace(check_registers, &found), wrong += !found, ticks++;
    in_handler = churn(in_handler, 3, &ticks);
}

static void unprotect(int signal, siginfo_t *info, void *context) {
    on_tick(signal, info, context);
    CHECK(!mprotect(guarded, PAGE, PROT_READ));
}

static void escape(int signal, siginfo_t *info, void *context) {
    on_tick(signal, info, context);
    is_pinned = 0;
    siglongjmp(recovery, 1);
}

static void handle(int signal, void (*handler)(int, siginfo_t *, void *)) {
    CHECK(!sigaction(signal, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL));
}

/* Spills `value`, and changes it in each round. In the last one it loads from `source`. Returns the slot. */
uint64_t spill_and_load(uint64_t value, const uint64_t *source);
__asm__(".intel_syntax noprefix; .text; .type spill_and_load, @function; spill_and_load: .cfi_startproc\n"
        "push rdi; .cfi_def_cfa_offset 16; mov ecx, 100\n"
        "1: mov rax, [rsp]; rol rax, 16; mov [rsp], rax; dec ecx; jnz 1b\n"
        "mov rdx, [rsi]; pop rax; .cfi_def_cfa_offset 8; ret\n"
        ".cfi_endproc; .size spill_and_load, . - spill_and_load; .att_syntax");

/* As a moving collector does: reads the interrupted function's slot, and changes it. */
static void replace_slot(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    uint64_t *slot = (uint64_t *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RSP];
    in_handler = *slot;
    *slot ^= PLANTED;
    CHECK(!mprotect(guarded, PAGE, PROT_READ));
}

static void under_a_timer(uint64_t seed, long rounds) {
    uint64_t expected = pin_and_churn(seed, 2000);
    handle(SIGALRM, on_tick);
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 1500}, {0, 1500}}, NULL));
    while (rounds > 1 && ticks < 20 * (uint64_t)rounds) wrong += pin_and_churn(seed, 2000) != expected;
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL));
    show("timer", &expected, sizeof expected);
}

static void at_faults(uint64_t seed) {
    static uint64_t results[3];
    handle(SIGSEGV, unprotect);
    CHECK(!mprotect(guarded, PAGE, PROT_NONE));
    results[0] = pin_and_churn(seed, 5);

    handle(SIGSEGV, replace_slot);
    CHECK(!mprotect(guarded, PAGE, PROT_NONE));
    CHECK(spill_and_load(seed, guarded) == (seed ^ PLANTED) && in_handler == seed);

    handle(SIGSEGV, escape);
    CHECK(!mprotect(guarded, PAGE, PROT_NONE));
    if (!sigsetjmp(recovery, 1)) results[1] = pin_and_churn(results[0], 5);
    results[2] = churn(results[0], 5, &results[0]);
    show("faults", results, sizeof results);
}

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    uint64_t seed = digest(key, sizeof key);
    guarded = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* The unwinder sets itself up, which a handler must not do. */
    _Unwind_Backtrace(check_registers, &(int){0});
    CHECK(spill_and_load(seed, guarded) == seed);
    under_a_timer(seed, rounds);
    if (rounds > 1) at_faults(seed);
    printf("wrong %d\n", (int)wrong);
}
