/* Linked into a workload, gives it a second thread from its start to its end. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *wait_forever(void *nothing) {
    for (;;) pause();
    return nothing;
}

__attribute__((constructor)) static void start_second_thread(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, wait_forever, NULL) != 0) abort();
}
