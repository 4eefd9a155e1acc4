// Threads under contention, on memory that holds masks.
// build: gcc -O2 -pthread $IN -o $OUT
// build: gcc -O2 -pthread -static $IN -o $OUT
// harden: train
// harden: --level base --secret-file a.key
// harden: --mask-all
#include "common.h"
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

enum { THREADS = 4, CELLS = 1 << 16 };

static struct shared {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_rwlock_t readers;
    uint64_t total;
    int turn;
} *shared;

static long rounds;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_barrier_t together;
static pthread_key_t destructor_key;
static atomic_int initialised, destroyed, torn;
static _Thread_local uint8_t own[64];
static volatile uint8_t neighbours[THREADS] __attribute__((aligned(4)));
static _Atomic uint64_t *copied, *filled;

static void initialise(void) { initialised++; }
static void destroy(void *value) { destroyed += value != NULL; }

/* Each thread's byte must not be disturbed by the others' secret stores to the same word. */
static void write_beside_others(long me) {
    for (long i = 0; i < 2000 * rounds; i++) {
        uint8_t value = (uint8_t)(key[i % 32] + i);
        neighbours[me] = value;
        torn += neighbours[me] != value;
    }
}

/* Plain atomic loads race with the first locked instruction that meets each word. */
static void count_in(_Atomic uint64_t *cells, long count) {
    for (long i = 0; i < count; i++) {
        if (i % 64 == 0) pthread_barrier_wait(&together);
        atomic_fetch_add(cells + i, 1);
        if (atomic_load(cells + (i + 1) % count) > THREADS) torn++;
    }
}

static void *work(void *argument) {
    long me = (long)argument;
    pthread_once(&once, initialise);
    pthread_setspecific(destructor_key, own);
    derive(own, sizeof own, (unsigned)me);
    for (long i = 0; i < 20 * rounds; i++) {
        pthread_mutex_lock(&shared->lock);
        while (shared->turn % THREADS != me) pthread_cond_wait(&shared->changed, &shared->lock);
        shared->total = shared->total * 31 + own[i % 64];
        shared->turn++;
        pthread_cond_broadcast(&shared->changed);
        pthread_mutex_unlock(&shared->lock);
        pthread_rwlock_rdlock(&shared->readers);
        free(copy(malloc(40 + (size_t)i % 200), own, 40));
        pthread_rwlock_unlock(&shared->readers);
    }
    write_beside_others(me);
    count_in(copied, rounds > 1 ? CELLS : 64);
    count_in(filled, rounds > 1 ? CELLS : 64);
    return (void *)(uintptr_t)digest(own, sizeof own);
}

int main(int argc, char **argv) {
    rounds = start(argc, argv);
    static const struct shared blank = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_RWLOCK_INITIALIZER, 0, 0};
    static uint8_t zeros[8 * CELLS], secret[8 * CELLS];
    /* The same routine copies a secret first, with the same sizes. */
    derive(secret, 4096, 1);
    shared = copy(malloc(sizeof *shared), secret, sizeof *shared);
    copied = copy(malloc(sizeof zeros), secret, sizeof zeros);
    copy(shared, &blank, sizeof blank);
    copy(copied, zeros, sizeof zeros);
    filled = fill(malloc(sizeof zeros), 0, sizeof zeros);
    pthread_barrier_init(&together, NULL, THREADS);
    pthread_key_create(&destructor_key, destroy);

    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++) CHECK(!pthread_create(threads + i, NULL, work, (void *)i));
    for (long i = 0; i < THREADS; i++) {
        void *result;
        CHECK(!pthread_join(threads[i], &result));
        printf("%p\n", result);
    }
    printf("total %lx, once %d, destroyed %d, torn %d\n", shared->total, initialised, destroyed, torn);
    show("copied", copied, sizeof zeros);
    show("filled", filled, sizeof zeros);
}
