// The kernel updates robust and priority-inheriting mutexes itself, also in memory that had masks.
//$ build -pthread; mask_all; same
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
static pthread_mutex_t *make(pthread_mutex_t *mutex, int protocol) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind), pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED), pthread_mutexattr_setprotocol(&kind, protocol);
    return pthread_mutex_init(mutex, &kind), mutex;
}
static void *die_holding(void *mutex) { return pthread_mutex_lock(mutex), usleep(50000), NULL; }
int main(int argc, char **argv) {
    pthread_mutex_t *heap = malloc(2 * sizeof *heap);
    (&memset)(heap, argc, 2 * sizeof *heap);
    __asm__ volatile("" ::"r"(heap) : "memory");
    int file = fileno(tmpfile());
    ftruncate(file, 4096);
    pthread_mutex_t *shared = make(mmap(0, 4096, 3, MAP_SHARED, file, 0), PTHREAD_PRIO_NONE);
    if (!fork()) die_holding(shared), _exit(0);
    wait(0), printf("%d\n", pthread_mutex_lock(shared) == EOWNERDEAD);
    for (int inherits = 0; inherits < 2; inherits++) {
        pthread_t thread;
        pthread_create(&thread, 0, die_holding, make(heap + inherits, inherits ? PTHREAD_PRIO_INHERIT : PTHREAD_PRIO_NONE));
        while (pthread_mutex_trylock(heap + inherits) == 0) pthread_mutex_unlock(heap + inherits), usleep(1000);
        pthread_join(thread, 0), printf("%d\n", pthread_mutex_lock(heap + inherits) == EOWNERDEAD);
    }
}
