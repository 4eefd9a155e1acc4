// Cancellation unwinds through a signal frame, from a blocked system call or from anywhere.
// build: gcc -O2 -pthread -fexceptions $IN -o $OUT
// build: gcc -O2 -pthread -static $IN -o $OUT
// harden: train
// harden: --mask-all
#include "common.h"
#include <pthread.h>
#include <semaphore.h>

static sem_t ready;
static int silent[2];

static void clean_up(void *secret) { show("cleaned", secret, 32); }

static void *wait_to_be_cancelled(void *how) {
    uint8_t secret[32], scratch[64];
    derive(secret, sizeof secret, 2);
    pthread_cleanup_push(clean_up, secret);
    sem_post(&ready);
    if (how == (void *)0) CHECK(read(silent[0], scratch, 1) == 1);
    if (how == (void *)1) pause();
    if (how == (void *)2) pthread_exit(PTHREAD_CANCELED);
    for (;;) {
        derive(scratch, sizeof scratch, 3);
        pthread_testcancel();
    }
    pthread_cleanup_pop(0);
}

static void *spin(void *unused) {
    uint8_t scratch[64];
    sem_post(&ready);
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    for (;;) derive(scratch, sizeof scratch, 3);
    return unused;
}

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    uint8_t secret[32];
    derive(secret, sizeof secret, 2);
    CHECK(!pipe(silent) && !sem_init(&ready, 0, 0));
    for (long i = 0; i < rounds - 1; i++) {
        pthread_t thread;
        void *result;
        CHECK(!pthread_create(&thread, NULL, i % 5 == 4 ? spin : wait_to_be_cancelled, (void *)(i % 5)));
        sem_wait(&ready);
        usleep(i % 2 * 1000);
        pthread_cancel(thread);
        CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    }
}
