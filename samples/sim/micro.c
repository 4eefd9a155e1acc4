/* Microbenchmarks that each show one figure of a core, as cycles for one step.
 *
 *   micro NAME[:NUMBER]...
 *
 * Under `tacit sim`, rdtsc counts the core's cycles. Each result is the difference between a long and
 * a short run, which takes out the cost of starting and stopping.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <x86intrin.h>

#define LINE 64
#define UNROLL 240
#define TEXT(x) #x
#define REPEAT(count, code) ".rept " TEXT(count) "\n" code "\n.endr\n"
#define LOOP(code) "1:\n" code "\ndec %0\njnz 1b"
#define SCRATCH "rax", "rcx", "rdx", "r8", "r9", "r10", "r11", "cc", "memory"

/* A run of `turns` times UNROLL steps of one piece of code, which may use the line at %1. */
#define CHAIN(name, per_repeat, code)                                                                  \
    static void name(long turns) {                                                                     \
        static uint64_t line[8] __attribute__((aligned(LINE)));                                        \
        __asm__ volatile(LOOP(REPEAT(UNROLL / per_repeat, code)) : "+r"(turns) : "r"(line) : SCRATCH); \
    }

CHAIN(add_chain, 1, "add %%rcx, %%rax")
CHAIN(multiply_chain, 1, "imul %%rcx, %%rax")
CHAIN(independent_adds, 6, "add %1,%%rax; add %1,%%rdx; add %1,%%r8; add %1,%%r9; add %1,%%r10; add %1,%%r11")
CHAIN(independent_multiplies, 1, "imul $3, %%rcx, %%rax")
CHAIN(nops, 1, "nop")
CHAIN(independent_loads, 1, "mov (%1), %%rax")
/* The load names the address in another way than the store, so that only addresses can match them. */
CHAIN(forwarding, 1, "lea 8(%1), %%rcx; mov %%rax, 8(%1); mov (%%rcx), %%rax")
CHAIN(failed_forwarding, 1, "mov %%al, (%1); mov (%1), %%rax")

static long number;
static void **cursor, **other_cursor;

static uint64_t next_random(void) {
    static uint64_t state = 88172645463325252u;
    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

/* Links lines into one cycle in random order. */
static void **make_cycle(size_t lines) {
    void **first = aligned_alloc(4096, lines * LINE + 4096);
    const size_t step = LINE / sizeof *first;
    for (size_t i = 0; i < lines; i++) first[i * step] = &first[i * step];
    for (size_t i = lines - 1; i > 0; i--) {
        void **here = &first[i * step], **there = &first[next_random() % i * step], *kept = *here;
        *here = *there;
        *there = kept;
    }
    return first;
}

static void chase(long turns) {
    __asm__ volatile(LOOP(REPEAT(UNROLL, "mov (%1), %1")) : "+r"(turns), "+r"(cursor)::"cc", "memory");
}

static void prepare_chase(void) {
    cursor = make_cycle((size_t)number * 1024 / LINE);
    chase(number * 1024 / LINE / UNROLL + 1);
}

/* A chain of multiplies, with a branch on its result that goes as `number` says: 0 never, 1 at random. */
static void branches(long turns) {
    static uint64_t state = 1;
    turns *= UNROLL;
    __asm__ volatile(LOOP("imul %3, %1; inc %1; mov %1, %%rax; shr $63, %%rax\n"
                          "test %2, %%rax; jz 2f; nop; 2: or $0, %%rax; and $0, %%rax; add %%rax, %1")
                     : "+r"(turns), "+r"(state)
                     : "r"(number), "r"(6364136223846793005)
                     : "rax", "cc");
}

/* Each turn is one inner loop of `number` trips. */
static void inner_loops(long turns) {
    __asm__ volatile(LOOP("mov %1, %%rcx; 2: dec %%rcx; jnz 2b") : "+r"(turns) : "r"(number) : "rcx", "cc");
}

/* An indirect jump that goes to four places in turn. */
static void rotating_jump(long turns) {
    turns *= UNROLL;
    __asm__ volatile(LOOP("mov %0, %%rax; and $3, %%rax; lea 2f(%%rip), %%rcx; add %%rcx, %%rax; jmp *%%rax\n"
                          "2: nop; nop; nop")
                     : "+r"(turns)::"rax", "rcx", "cc");
}

/* Reads one word from each line of memory that was never touched. */
static void stream(long turns) {
    turns *= UNROLL;
    char *next = mmap(NULL, (size_t)turns * LINE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    __asm__ volatile(LOOP("mov (%1), %%rax; add $64, %1") : "+r"(turns), "+r"(next)::"rax", "cc");
}

/* Two pointer chases `number` instructions apart. Their misses overlap if the window holds both. */
static void (*window_loop)(long turns, void ***first, void ***second);

static void prepare_window(void) {
    static const uint8_t start[] = {0x48, 0x8b, 0x06, 0x48, 0x8b, 0x0a}; /* rax = *rsi; rcx = *rdx */
    static const uint8_t loads[][3] = {{0x48, 0x8b, 0x00}, {0x48, 0x8b, 0x09}};
    static const uint8_t count[] = {0x48, 0xff, 0xcf, 0x0f, 0x85};          /* dec rdi; jnz */
    static const uint8_t end[] = {0x48, 0x89, 0x06, 0x48, 0x89, 0x0a, 0xc3}; /* store both; ret */
    size_t size = 2 * (size_t)number + 64;
    uint8_t *code = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *top = (uint8_t *)memcpy(memset(code, 0x90, size), start, sizeof start) + sizeof start, *at = top;
    for (int i = 0; i < 2; i++) at = (uint8_t *)memcpy(at, loads[i], 3) + 3 + number - 1;
    at = (uint8_t *)memcpy(at, count, sizeof count) + sizeof count + 4;
    int32_t back = (int32_t)(top - at);
    memcpy(at - 4, &back, 4);
    memcpy(at, end, sizeof end);
    mprotect(code, size, PROT_READ | PROT_EXEC);
    window_loop = (void (*)(long, void ***, void ***))code;
    if (!other_cursor) cursor = make_cycle(1 << 11), other_cursor = make_cycle(1 << 11);
}

static void window(long turns) { window_loop(turns * UNROLL, &cursor, &other_cursor); }

static const struct benchmark {
    const char *name;
    void (*run)(long turns);
    long turns;
    void (*prepare)(void);
} benchmarks[] = {
    {"add-chain", add_chain, 20, NULL},
    {"multiply-chain", multiply_chain, 20, NULL},
    {"adds", independent_adds, 20, NULL},
    {"multiplies", independent_multiplies, 20, NULL},
    {"nops", nops, 20, NULL},
    {"loads", independent_loads, 20, NULL},
    {"forwarding", forwarding, 20, NULL},
    {"failed-forwarding", failed_forwarding, 20, NULL},
    {"branches", branches, 40, NULL},
    {"loops", inner_loops, 20, NULL},
    {"switch", rotating_jump, 20, NULL},
    {"stream", stream, 20, NULL},
    {"chase", chase, 8, prepare_chase},
    {"window", window, 1, prepare_window},
};

__attribute__((noinline)) double cycles(const struct benchmark *benchmark, long turns) {
    uint64_t start = __rdtsc();
    benchmark->run(turns);
    return (double)(__rdtsc() - start);
}

int main(int argc, char **argv) {
    const struct benchmark *end = benchmarks + sizeof benchmarks / sizeof *benchmarks;
    for (int i = 1; i < argc; i++) {
        const struct benchmark *it = benchmarks;
        size_t name_len = strcspn(argv[i], ":");
        while (it < end && (strlen(it->name) != name_len || strncmp(it->name, argv[i], name_len))) it++;
        if (it == end) return fprintf(stderr, "no benchmark is called %s\n", argv[i]), 2;
        number = argv[i][name_len] ? atol(argv[i] + name_len + 1) : 1;
        if (it->prepare) it->prepare();
        cycles(it, it->turns);
        double shorter = cycles(it, it->turns), longer = cycles(it, 2 * it->turns);
        printf("%s %.3f\n", argv[i], (longer - shorter) / (double)(it->turns * UNROLL));
    }
    return 0;
}
