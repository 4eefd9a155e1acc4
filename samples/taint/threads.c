/* Taint passes among more threads than the machine has cores, and stores to atomic words are noted.
 * analyze:
 * build: -pthread */
#include "expect.h"
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#define THREADS 80

static uint8_t relay[THREADS + 1];
static _Atomic long turn = -1;
static pthread_barrier_t all_started;

/* The hand-over is a plain store, with no system call and no locked instruction after it. */
static void *pass_on(void *argument) {
    long index = (long)argument;
    pthread_barrier_wait(&all_started);
    while (atomic_load_explicit(&turn, memory_order_acquire) != index) sched_yield();
    relay[index + 1] = relay[index];
    atomic_store_explicit(&turn, index + 1, memory_order_release);
    while (index == 0 && atomic_load_explicit(&turn, memory_order_acquire) < 3) continue;
    return NULL;
}

static void atomic_words(void) {
    static int counter, other;
    __asm__ volatile("lock incl %0" : "+m"(counter));
    __asm__ volatile(LABEL(atomic_store) "movl $0, %0" : "=m"(counter));
    __asm__ volatile(LABEL(ordinary_store) "movl $0, %0" : "=m"(other));

    int *block = malloc(16);
    __asm__ volatile("lock incl %0" : "+m"(block[0]));
    free(block);
    block = malloc(16);
    __asm__ volatile(LABEL(ordinary_store) "movl $0, %0" : "=m"(block[0]));
}

static void *outlive_main(void *argument) {
    SECRET(relay[THREADS]);
    return argument;
}

int main(void) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&all_started, NULL, THREADS);
    for (long i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, pass_on, (void *)i) == 0);
    relay[0] = classified(1);
    atomic_store_explicit(&turn, 0, memory_order_release);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    atomic_words();
    CHECK(pthread_create(&threads[0], NULL, outlive_main, NULL) == 0);
    syscall(SYS_exit, 0);
}
