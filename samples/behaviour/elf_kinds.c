// One program with the things that compilers and linkers do differently, built in many ways.
// build: gcc -O0 $IN -o $OUT -lm
// build: gcc -O1 -no-pie -fno-pie $IN -o $OUT -lm
// build: gcc -O2 -static $IN -o $OUT -lm
// build: gcc -O3 -march=haswell -static-pie -s $IN -o $OUT -lm
// build: gcc -Os -s -Wl,-z,pack-relative-relocs,-z,now -fno-plt -fcf-protection -fstack-protector-all $IN -o $OUT -lm
// build: gcc -O2 -Wl,-z,noseparate-code,-z,lazy -fno-asynchronous-unwind-tables -s $IN -o $OUT -lm
// build: gcc -O2 -mindirect-branch=thunk -mfunction-return=thunk -fcf-protection=none $IN -o $OUT -lm
// build: clang -O0 -no-pie -fno-pie $IN -o $OUT -lm
// build: clang -O1 -fuse-ld=gold $IN -o $OUT -lm
// build: clang -O2 -fuse-ld=lld $IN -o $OUT -lm
// build: clang -O3 -march=haswell -s $IN -o $OUT -lm
// harden: train
// harden: --mask-all
#include "common.h"
#include <fenv.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <ucontext.h>

static _Thread_local uint64_t counters[8] = {1, 2, 3};
static jmp_buf escape;
static ucontext_t outer, inner;
static int constructed;

__attribute__((constructor)) static void construct(void) { constructed = 7; }
__attribute__((destructor)) static void destruct(void) { printf("destructor %d\n", constructed); }

static int twice(int x) { return 2 * x; }
__attribute__((used)) static int (*choose(void))(int) { return twice; }
int chosen(int) __attribute__((ifunc("choose")));

static NOINLINE uint64_t by_case(unsigned which, uint64_t x) {
    switch (which % 9) {
    case 0: return x * 3;
    case 1: x ^= 0x55; /* fall through */
    case 2: return x + counters[x & 7]++;
    case 3: return x >> 3;
    case 4: return (uint64_t)chosen((int)(x & 0xffff));
    case 5: return x / (which + 1);
    case 6: return ~x;
    case 7: return x << (which & 31);
    default: return 9;
    }
}

static NOINLINE long by_label(const uint8_t *program, size_t len) {
    static void *const labels[] = {&&add, &&shift, &&negate};
    long value = 1;
#define NEXT if (!len--) return value; goto *labels[*program++ % 3]
    NEXT;
add: value += 17; NEXT;
shift: value = value * 2 % 100003; NEXT;
negate: value = -value; NEXT;
}

static NOINLINE long double sum(int count, ...) {
    va_list arguments;
    va_start(arguments, count);
    long double total = 0;
    while (count--) total += va_arg(arguments, double) * va_arg(arguments, long double);
    va_end(arguments);
    return total;
}

static int by_value(const void *a, const void *b) { return *(const uint8_t *)a - *(const uint8_t *)b; }

static NOINLINE void descend(int depth) {
    char frame[depth + 1];
    derive(frame, sizeof frame, 3);
    if (depth == 20) longjmp(escape, (frame[7] & 63) + 1);
    if (depth < 20) descend(depth + 1);
    show("unreachable", frame, 1);
}

static void coroutine(int a, int b, int c, int d, int e, int f) {
    printf("arguments %d %d %d %d %d %d\n", a, b, c, d, e, f);
    for (int i = 0; i < 3; i++) {
        printf("coroutine %d\n", key[i]);
        swapcontext(&inner, &outer);
    }
}

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    uint8_t bytes[700];
    derive(bytes, sizeof bytes, 5);
    show("derived", bytes, sizeof bytes);
    if (rounds == 1) return 0;

    /* Training sees none of this. */
    uint64_t value = 1;
    for (unsigned i = 0; i < sizeof bytes; i++) value += by_case(bytes[i], value);
    printf("%llx %ld\n", (unsigned long long)value, by_label(bytes, sizeof bytes));
    qsort(bytes, sizeof bytes, 1, by_value);
    memmove(bytes + 3, bytes, 600);
    show("sorted", bytes, sizeof bytes);

    fesetround(FE_UPWARD);
    printf("%.18Lg %.15g %a\n", sum(2, 1.5, expl(key[0] / 64.0L), (double)key[1], 0.1L), sin(key[2]), strtod("0.1", NULL));
    fenv_t environment;
    feholdexcept(&environment);
    feupdateenv(&environment);

    int jumped = setjmp(escape);
    if (!jumped) descend(0);
    printf("jumped %d\n", jumped);

    static char stack[1 << 16];
    getcontext(&inner);
    inner.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    inner.uc_link = &outer;
    makecontext(&inner, (void (*)(void))coroutine, 6, 1, 2, 3, 4, 5, key[9]);
    for (volatile int i = 0; i < 4; i++) swapcontext(&outer, &inner);
    return 3;
}
