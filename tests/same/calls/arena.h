/* The memory that the calls work on: choosing parts of it, storing secrets there, and showing what it holds. */
#pragma once
#include "common.h"
#include <emmintrin.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>

enum { PAGE = 4096, PAGES = 32, LONGEST = 3 * PAGE };

static uint8_t *arena;
static uint64_t random_state;

static size_t below(size_t limit) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (random_state >> 33) % limit;
}

#define ONE_OF(...) ((const int[]){__VA_ARGS__})[below(sizeof((const int[]){__VA_ARGS__}) / sizeof(int))]

static uint8_t *page_at(size_t page) { return arena + page * PAGE; }

/* Ends the line of a call. */
static long report(long result) {
    if (result < 0) printf(" = errno %d\n", errno);
    else printf(" = %ld\n", result);
    return result;
}

struct range {
    size_t first, count;
};

static struct range pick_range(void) {
    size_t count = 1 + below(6);
    return (struct range){below(PAGES - count + 1), count};
}

struct span {
    size_t offset, len;
};

/* Half of all spans start just before a page does. One may end in the guard behind the arena. */
static struct span pick_span(void) {
    size_t offset = below(2) ? below(PAGES * PAGE) : (1 + below(PAGES)) * PAGE - below(40);
    return (struct span){offset, below(ONE_OF(4, 64, 64, PAGE, LONGEST))};
}

static sigjmp_buf recovery;
static volatile sig_atomic_t expecting_fault;
static volatile struct {
    int signal, code;
    long offset;
} fault;

static void recover(int signal, siginfo_t *info, void *context) {
    (void)context;
    if (!expecting_fault) abort();
    fault.signal = signal, fault.code = info->si_code, fault.offset = (uint8_t *)info->si_addr - arena;
    siglongjmp(recovery, 1);
}

/* Whether `access` ran to its end without a fault. */
static NOINLINE bool attempt(void (*access)(struct span), struct span span) {
    if (sigsetjmp(recovery, 0)) {
        expecting_fault = false;
        return false;
    }
    expecting_fault = true;
    access(span);
    expecting_fault = false;
    return true;
}

static void read_each_page(struct span span) {
    for (size_t at = span.offset; at < span.offset + span.len; at = (at | (PAGE - 1)) + 1)
        (void)*(volatile uint8_t *)(arena + at);
}

static void rewrite_each_page(struct span span) {
    volatile uint8_t *bytes = arena;
    for (size_t at = span.offset; at < span.offset + span.len; at = (at | (PAGE - 1)) + 1) bytes[at] = bytes[at];
}

static bool readable(struct span span) { return attempt(read_each_page, span); }
static bool writable(struct span span) { return attempt(rewrite_each_page, span); }

/* The arena lies between two guards, and those between two wide gaps. A mapping without a fixed address
 * then lands in a gap, and never in a hole of the arena. */
static void reserve_arena(void) {
    const size_t gap = 32 << 20, guard = LONGEST + PAGE, kept = guard + PAGES * PAGE + guard;
    uint8_t *all = mmap(NULL, gap + kept + gap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(all != MAP_FAILED && munmap(all, gap) == 0 && munmap(all + gap + kept, gap) == 0);
    arena = all + gap + guard;
    struct sigaction action = {.sa_sigaction = recover, .sa_flags = SA_SIGINFO | SA_NODEFER};
    CHECK(sigaction(SIGSEGV, &action, NULL) == 0 && sigaction(SIGBUS, &action, NULL) == 0);
}

static uint64_t secret_word(size_t salt) {
    uint64_t word;
    memcpy(&word, key + salt % 24, sizeof word);
    return word * (2 * salt + 1);
}

#define DEFINE_STORE(name, type, value)                                                 \
    static void name(struct span span) {                                                \
        typedef type unaligned __attribute__((aligned(1), may_alias));                  \
        for (size_t at = span.offset; at < span.offset + span.len; at += sizeof(type)) { \
            volatile unaligned *to = (volatile unaligned *)(arena + at);                \
            *to = (value);                                                              \
        }                                                                               \
    }

DEFINE_STORE(store_1, uint8_t, secret_word(at))
DEFINE_STORE(store_2, uint16_t, secret_word(at))
DEFINE_STORE(store_4, uint32_t, secret_word(at))
DEFINE_STORE(store_8, uint64_t, secret_word(at))
DEFINE_STORE(store_16, __m128i, _mm_set_epi64x(secret_word(at), secret_word(at + 8)))
DEFINE_STORE(add_4, uint32_t, *to + secret_word(at))
DEFINE_STORE(store_public_1, uint8_t, 0x5a)
DEFINE_STORE(store_public_8, uint64_t, 7)

__attribute__((target("avx2"))) static void store_32(struct span span) {
    typedef uint64_t unaligned __attribute__((vector_size(32), aligned(1), may_alias));
    for (size_t at = span.offset; at < span.offset + span.len; at += sizeof(unaligned))
        *(volatile unaligned *)(arena + at) = (unaligned){1, 2, 3, 4} ^ secret_word(at);
}

static void store_secrets(void) {
    static const struct {
        const char *name;
        void (*access)(struct span);
    } stores[] = {
        {"store_1", store_1}, {"store_2", store_2},
        {"store_4", store_4}, {"store_8", store_8},
        {"store_16", store_16}, {"store_32", store_32},
        {"add_4", add_4}, {"store_public_1", store_public_1},
        {"store_public_8", store_public_8},
    };
    size_t chosen = below(sizeof stores / sizeof *stores);
    struct span span = pick_span();
    printf("%s %#zx+%zu", stores[chosen].name, span.offset, span.len);
    if (attempt(stores[chosen].access, span)) return (void)puts("");
    printf(" = signal %d code %d in page %ld\n", fault.signal, fault.code, fault.offset / PAGE);
    /* A store that straddles two pages and faults may or may not have given the first a private copy. */
    if (fault.offset >= PAGE) writable((struct span){fault.offset - 1, 1});
}

/* How far these routines get before a fault depends on the processor, so they are not left to meet one. */
static void copy_within(void) {
    struct span to = pick_span(), from = {below(PAGES * PAGE), to.len};
    if (!writable(to)) return;
    bool moving = readable(from);
    if (moving) printf("memmove %#zx+%zu from %#zx\n", to.offset, to.len, from.offset);
    else printf("memset %#zx+%zu\n", to.offset, to.len);
    if (moving) memmove(arena + to.offset, arena + from.offset, to.len);
    else fill(arena + to.offset, key[to.len % sizeof key], to.len);
}

/* As `digest`, but by words, since most of a run goes into this. */
static unsigned digest_page(const uint8_t *page) {
    uint64_t hash = 0, word;
    for (size_t at = 0; at < PAGE; at += sizeof word) {
        memcpy(&word, page + at, sizeof word);
        hash = (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15;
    }
    return hash >> 32;
}

static void show_pages(size_t first, size_t count) {
    printf("pages");
    for (size_t page = first; page < first + count; page++) {
        if (readable((struct span){page * PAGE, PAGE})) printf(" %zu:%x", page, digest_page(page_at(page)));
        else printf(" %zu:%s/%d", page, fault.signal == SIGBUS ? "BUS" : "SEGV", fault.code);
    }
    puts("");
}

static void show_one_range(void) {
    struct range range = pick_range();
    show_pages(range.first, range.count);
}
