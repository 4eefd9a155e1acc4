/* The microbenchmarks of the SeMPE paper's Figure 7: nested WORKLOAD DEPTH FORM KEY
 *
 * DEPTH secret branches choose one of DEPTH + 1 runs of the workload. The FORM is
 *   b  that program;
 *   i  every path, one after another, which is the ideal that the paper measures against;
 *   c  branch-free C, which makes each statement of each path depend on a mask.
 * Depth 0 runs every depth, for training. */
#include "key.h"

#define TURNS 4
#define TERMS 2000
#define LENGTH 1000
#define SORTED 200
#define QUEENS 6

typedef uint64_t Workload(uint64_t seed);
typedef uint64_t MaskedWorkload(uint64_t seed, uint64_t mask);

static uint8_t key[32];
static uint64_t total;
static uint32_t *heap;

static inline uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33);
}

NOINLINE static uint64_t fibonacci(uint64_t seed) {
    uint64_t previous = seed, current = 1;
    for (int i = 0; i < TERMS; i++) {
        uint64_t next = previous + current;
        previous = current;
        current = next;
    }
    return current;
}

NOINLINE static uint64_t fill(uint32_t *vector, uint64_t seed) {
    for (int i = 0; i < LENGTH; i++) {
        vector[i] = next_random(&seed);
    }
    __asm__ volatile("" : : "r"(vector) : "memory");
    return vector[0] + vector[LENGTH - 1];
}

NOINLINE static uint64_t ones(uint64_t seed) {
    uint32_t vector[LENGTH];
    return fill(vector, seed);
}

/* Here every store outlives the region, and so goes through the log. */
NOINLINE static uint64_t heap_ones(uint64_t seed) {
    return fill(heap, seed);
}

static void sort(uint32_t *items, int count) {
    while (count > 1) {
        int lower = 0;
        for (int i = 0; i < count; i++) {
            uint32_t item = items[i];
            if (item <= items[count - 1]) {
                items[i] = items[lower];
                items[lower++] = item;
            }
        }
        sort(items + lower, count - lower);
        count = lower - 1;
    }
}

NOINLINE static uint64_t quicksort(uint64_t seed) {
    uint32_t items[SORTED];
    for (int i = 0; i < SORTED; i++) {
        items[i] = next_random(&seed);
    }
    sort(items, SORTED);
    return items[SORTED / 2];
}

static uint64_t place(int *columns, int row, int first) {
    uint64_t solutions = row == QUEENS;
    for (int turn = 0; turn < QUEENS && row < QUEENS; turn++) {
        int column = (first + turn) % QUEENS, other = 0;
        while (other < row && columns[other] != column && abs(columns[other] - column) != row - other) {
            other++;
        }
        if (other == row) {
            columns[row] = column;
            solutions += place(columns, row + 1, first);
        }
    }
    return solutions;
}

NOINLINE static uint64_t queens(uint64_t seed) {
    int columns[QUEENS];
    return seed + place(columns, 0, (int)(seed % QUEENS));
}

/* The barrier keeps the compiler from making a branch of it again. */
static inline uint64_t choose(uint64_t mask, uint64_t chosen, uint64_t other) {
    __asm__("" : "+r"(mask));
    return other ^ (mask & (chosen ^ other));
}

NOINLINE static uint64_t masked_fibonacci(uint64_t seed, uint64_t mask) {
    uint64_t previous = seed, current = 1, next = 0;
    for (int i = 0; i < TERMS; i++) {
        next = choose(mask, previous + current, next);
        previous = choose(mask, current, previous);
        current = choose(mask, next, current);
    }
    return current;
}

NOINLINE static uint64_t masked_ones(uint64_t seed, uint64_t mask) {
    uint32_t vector[LENGTH] = {0};
    for (int i = 0; i < LENGTH; i++) {
        uint64_t advanced = seed;
        vector[i] = (uint32_t)choose(mask, next_random(&advanced), vector[i]);
        seed = choose(mask, advanced, seed);
    }
    __asm__ volatile("" : : "r"(vector) : "memory");
    return vector[0] + vector[LENGTH - 1];
}

/* The comment in each path keeps the compiler from merging them. */
#define PATH(work, n) \
    do { \
        total += work(16 * turn + n) * (2 * n + 3); \
        __asm__ volatile("# path " #n); \
    } while (0)
#define NEST(work, n, inner) \
    if (key[n] >> turn & 1) { \
        inner; \
    } else \
        PATH(work, n)
#define NEST1(work) NEST(work, 1, PATH(work, 0))
#define NEST2(work) NEST(work, 2, NEST1(work))
#define NEST3(work) NEST(work, 3, NEST2(work))
#define NEST4(work) NEST(work, 4, NEST3(work))
#define NEST5(work) NEST(work, 5, NEST4(work))
#define NEST6(work) NEST(work, 6, NEST5(work))
#define NEST7(work) NEST(work, 7, NEST6(work))
#define NEST8(work) NEST(work, 8, NEST7(work))
#define NEST9(work) NEST(work, 9, NEST8(work))
#define NEST10(work) NEST(work, 10, NEST9(work))
#define EACH_DEPTH(m, work) \
    m(work, 1) m(work, 2) m(work, 3) m(work, 4) m(work, 5) m(work, 6) m(work, 7) m(work, 8) m(work, 9) m(work, 10)
#define DEFINE(work, depth) \
    NOINLINE static void work##depth(unsigned turn) { NEST##depth(work); }
#define NAME(work, depth) work##depth,

EACH_DEPTH(DEFINE, fibonacci)
EACH_DEPTH(DEFINE, ones)
EACH_DEPTH(DEFINE, quicksort)
EACH_DEPTH(DEFINE, queens)
EACH_DEPTH(DEFINE, heap_ones)

static const struct Benchmark {
    Workload *plain;
    MaskedWorkload *masked;
    void (*nested[10])(unsigned turn);
} BENCHMARKS[] = {
    {fibonacci, masked_fibonacci, {EACH_DEPTH(NAME, fibonacci)}},
    {ones, masked_ones, {EACH_DEPTH(NAME, ones)}},
    {quicksort, NULL, {EACH_DEPTH(NAME, quicksort)}},
    {queens, NULL, {EACH_DEPTH(NAME, queens)}},
    {heap_ones, NULL, {EACH_DEPTH(NAME, heap_ones)}},
};

NOINLINE void measured(const struct Benchmark *benchmark, int depth, char form) {
    for (unsigned turn = 0; turn < TURNS; turn++) {
        uint64_t reached = ~0ull;
        if (form == 'b') {
            benchmark->nested[depth - 1](turn);
        }
        for (int n = depth; n >= 0 && form == 'i'; n--) {
            total += benchmark->plain(16 * turn + n) * (2 * n + 3);
        }
        for (int n = depth; n >= 0 && form == 'c'; n--) {
            uint64_t goes_on = n ? -(uint64_t)(key[n] >> turn & 1) : 0, mask = reached & ~goes_on;
            total = choose(mask, total + benchmark->masked(16 * turn + n, mask) * (2 * n + 3), total);
            reached &= goes_on;
        }
    }
}

int main(int argc, char **argv) {
    heap = calloc(LENGTH, sizeof *heap);
    if (argc != 5 || !heap) {
        return 2;
    }
    unsigned chosen = atoi(argv[1]), depth = atoi(argv[2]);
    if (chosen >= sizeof BENCHMARKS / sizeof *BENCHMARKS || depth > 10) {
        return 2;
    }
    read_key(argv[4], key, sizeof key);
    for (unsigned each = depth ? depth : 1; each <= (depth ? depth : 10); each++) {
        measured(&BENCHMARKS[chosen], each, argv[3][0]);
    }
    show(total);
    return 0;
}
