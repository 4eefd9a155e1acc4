/* Uses the allocator in every way, from threads and across forks, and says where blocks lie.
 *
 *   PROGRAM KEY_FILE [ROUNDS [where]]
 */
#include "../behaviour/common.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/wait.h>

enum { SLOTS = 64, THREADS = 3 };

static long rounds;

static void *new_block(unsigned choice, size_t bytes) {
    size_t alignment = (size_t)8 << choice / 8 % 11;
    void *block = NULL;
    switch (choice % 6) {
    case 0: return malloc(bytes);
    case 1:
        block = calloc(bytes, 1);
        for (size_t i = 0; i < bytes; i++) CHECK(((volatile char *)block)[i] == 0);
        return block;
    case 2: CHECK(posix_memalign(&block, alignment, bytes) == 0); break;
    case 3: block = memalign(alignment, bytes); break;
    case 4: block = valloc(bytes), alignment = 4096; break;
    case 5: return reallocarray(NULL, bytes, 1);
    }
    CHECK((uintptr_t)block % alignment == 0);
    return block;
}

static void *churn(void *seed_as_pointer) {
    unsigned seed = (uintptr_t)seed_as_pointer;
    struct { void *block; size_t bytes; } slots[SLOTS] = {{0}};
    uint64_t sum = 0;
    for (long step = 0; step < 100 * rounds; step++) {
        int slot = rand_r(&seed) % SLOTS;
        size_t bytes = 1 + rand_r(&seed) % (step % 97 == 96 ? 400000 : 300);
        if (slots[slot].block && step % 2) {
            slots[slot].block = realloc(slots[slot].block, bytes);
            sum += digest(slots[slot].block, bytes < slots[slot].bytes ? bytes : slots[slot].bytes);
        } else {
            sum += digest(slots[slot].block, slots[slot].bytes);
            free(slots[slot].block);
            slots[slot].block = new_block(rand_r(&seed), bytes);
        }
        CHECK(malloc_usable_size(slots[slot].block) >= bytes && (uintptr_t)slots[slot].block % 16 == 0);
        fill(slots[slot].block, 0xee, malloc_usable_size(slots[slot].block));
        derive(slots[slot].block, slots[slot].bytes = bytes, step);
    }
    return (void *)sum;
}

static void show_refusals(void) {
    volatile size_t huge = SIZE_MAX - 4096, half = (size_t)1 << 46;
    void *block = malloc(8), *volatile result;
    errno = 0;
    result = malloc(huge), CHECK(!result && errno == ENOMEM);
    result = calloc(half, half), CHECK(!result);
    result = realloc(block, huge), CHECK(!result);
    CHECK(posix_memalign(&block, 24, 8) == EINVAL);
    free(NULL);
}

static const char *home_of(void *block) { return block < sbrk(0) ? "ordinary heap" : "arena"; }

/* Each key is wiped before it is freed. Only the last block gets one, from code that is hot by then. */
static void show_homes(volatile int is_shown) {
    static const uint8_t nothing[sizeof key];
    for (int i = 0; i < 3000; i++) {
        volatile uint8_t *block = i < 2999 ? malloc(sizeof key) : calloc(1, sizeof key);
        const uint8_t *from = i < 2998 && i % 2 ? nothing : key;
        for (size_t at = 0; at < sizeof key; at++) block[at] = from[at];
        for (size_t at = 0; at < sizeof key; at++) block[at] = 0;
        if (is_shown && i == 2999) printf("wiped: %s\n", home_of((void *)block));
        free((void *)block);
    }
    void *public = fill(malloc(sizeof key), 1, sizeof key);
    if (is_shown) printf("public: %s\nunseen: %s\n", home_of(public), home_of(fill(malloc(9), 0, 9)));
}

int main(int argc, char **argv) {
    rounds = start(argc, argv);
    show_homes(argc > 3);
    if (argc > 3) return 0;
    show_refusals();
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, churn, (void *)i) == 0);
    for (long i = 1; i < rounds && i < 8; i++) {
        if (fork() == 0) printf("child %p\n", churn((void *)9)), _exit(0);
        CHECK(wait(NULL) > 0);
    }
    for (int i = 0; i < THREADS; i++) {
        void *sum;
        CHECK(pthread_join(threads[i], &sum) == 0);
        printf("thread %p\n", sum);
    }
    return 0;
}
