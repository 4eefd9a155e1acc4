/* Does what its argument names, for tests/events.rs. getpgid with a chosen number marks a place. */
#include <cpuid.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define THREADS 100

static pthread_barrier_t all_started;
static sigjmp_buf recovery;

static void mark(long a, long b) { syscall(SYS_getpgid, -1, a, b); }

static void *meet(void *argument) {
    pthread_barrier_wait(&all_started);
    mark((long)argument, 0);
    return NULL;
}

static void *spin(void *argument) {
    for (;;) __asm__ volatile("");
    return argument;
}

static void handle(int number) {
    mark(number, 0);
    if (number == SIGSEGV) siglongjmp(recovery, 1);
}

int main(int argc, char **argv) {
    pthread_t threads[THREADS];
    const char *task = argv[argc - 1];
    if (!strcmp(task, "loop")) {
        static uint8_t bytes[100000];
        uint8_t *next = bytes;
        mark((long)bytes, sizeof bytes);
        __asm__ volatile("jmp 1f; 1: movb $0x5a, (%0); inc %0; cmp %1, %0; jne 1b"
                         : "+b"(next)
                         : "r"(bytes + sizeof bytes)
                         : "memory", "cc");
    } else if (!strcmp(task, "threads")) {
        pthread_barrier_init(&all_started, NULL, THREADS);
        for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, meet, (void *)i);
        for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    } else if (!strcmp(task, "fork")) {
        /* Neither the fork nor the exit waits for these. */
        for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, spin, NULL);
        if (fork() == 0) execl(argv[0], argv[0], "executed", NULL);
        int status;
        wait(&status);
        return WEXITSTATUS(status);
    } else if (!strcmp(task, "executed")) {
        mark(1, 0);
        return 7;
    } else if (!strcmp(task, "signals")) {
        signal(SIGUSR1, handle);
        signal(SIGSEGV, handle);
        raise(SIGUSR1);
        if (!sigsetjmp(recovery, 1)) __asm__ volatile("nop; movb $0x5a, (%0); nop" : : "b"(0L) : "memory");
    } else if (!strcmp(task, "cpuid")) {
        unsigned eax, ebx, ecx, edx;
        __cpuid_count(7, 0, eax, ebx, ecx, edx);
        mark(ebx, ecx);
    }
    return 0;
}
