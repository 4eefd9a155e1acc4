/* What the scenarios of a generated program share. `PROGRAM KEY_FILE N` runs scenario N; without N it runs,
 * briefly, those that training is meant to see. */
#pragma once
#include "common.h"
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* The generator names these. */
enum pattern {
    FLAG, PROGRESS, HANDSHAKE, ADD_AND_SUBTRACT, SET_AND_CLEAR, TOGGLE, EXCHANGE, COMPARE_AND_SWAP, WIDE_SWAP,
    DOUBLE, QUEUE, EXCHANGE_LOCK, TICKET_LOCK, FUTEX_HANDSHAKE, FUTEX_LOCK,
};
enum place { STACK, HEAP, STATIC, PRIVATE_MAPPING, SHARED_MAPPING, SHARED_FILE };
enum setup { MEMSET, LIBRARY_MEMSET, MEMCPY, LIBRARY_MEMCPY, ASSIGN_STRUCT, ASSIGN_FIELDS };
enum moment { BEFORE_ANY_THREAD, AFTER_A_THREAD, WHILE_PEER_WAITS };
enum peer { THREAD, PROCESS };

enum { SLOTS = 64 };

#define INLINE static inline __attribute__((always_inline))
#define JOIN(name, number) name##_##number
#define NUMBERED(name, number) JOIN(name, number)
/* A name of which each scenario has its own. */
#define OWN(name) NUMBERED(name, NUMBER)

/* Spins for a while, so that the race is close, and yields, so that a busy machine gets through. */
#define WAIT_UNTIL(done) for (unsigned spins = 1; !(done); spins++) if (spins % 512 == 0) sched_yield()

struct findings {
    uint64_t impossible, sum;
};

struct scenario {
    void (*run)(long steps);
    long steps;
    bool trained;
};

INLINE uint64_t secret(long step) {
    uint64_t word;
    memcpy(&word, key + step % 4 * sizeof word, sizeof word);
    return (word ^ word >> 7) * (2 * step + 1);
}

static NOINLINE void fill_with_secrets(void *memory, size_t len) {
    for (size_t i = 0; i < len / 8; i++) ((volatile uint64_t *)memory)[i] = secret(i);
    derive(memory, 13, 3);
}

static inline void *map_memory(size_t len, enum place place) {
    int fd = place == SHARED_FILE ? memfd_create("shared", 0) : -1;
    if (place == SHARED_FILE) CHECK(ftruncate(fd, len) == 0);
    int flags = (place == PRIVATE_MAPPING ? MAP_PRIVATE : MAP_SHARED) | (fd < 0 ? MAP_ANONYMOUS : 0);
    void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, flags, fd, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline void futex(void *word, int operation, enum peer peer, unsigned value) {
    long result = syscall(SYS_futex, word, operation | (peer == THREAD ? FUTEX_PRIVATE_FLAG : 0), value, NULL);
    CHECK(result >= 0 || errno == EAGAIN || errno == EINTR);
}

/* The second side of a scenario. It starts and reports through pipes, which need no shared memory. */
struct peer_side {
    struct findings (*play)(void *shared, long steps);
    void *shared;
    long steps;
    int go[2], report[2];
    pthread_t thread;
    pid_t process;
};

static inline void *run_peer(void *argument) {
    struct peer_side *side = argument;
    char byte;
    CHECK(read(side->go[0], &byte, 1) == 1 && write(side->report[1], &byte, 1) == 1);
    struct findings findings = side->play(side->shared, side->steps);
    CHECK(write(side->report[1], &findings, sizeof findings) == sizeof findings);
    return NULL;
}

static inline void start_peer(struct peer_side *side, enum peer peer) {
    CHECK(pipe(side->go) == 0 && pipe(side->report) == 0);
    if (peer == THREAD) CHECK(pthread_create(&side->thread, NULL, run_peer, side) == 0);
    else if ((side->process = fork()) == 0) close(side->go[1]), run_peer(side), _exit(0);
    else CHECK(side->process > 0), close(side->report[1]);
}

static inline void release_peer(struct peer_side *side) {
    char byte = 0;
    CHECK(write(side->go[1], &byte, 1) == 1 && read(side->report[0], &byte, 1) == 1);
}

static inline struct findings finish_peer(struct peer_side *side, enum peer peer) {
    struct findings findings;
    CHECK(read(side->report[0], &findings, sizeof findings) == sizeof findings);
    if (peer == THREAD) CHECK(pthread_join(side->thread, NULL) == 0), close(side->report[1]);
    else CHECK(waitpid(side->process, NULL, 0) == side->process);
    close(side->go[0]), close(side->go[1]), close(side->report[0]);
    return findings;
}

static inline void *do_nothing(void *argument) { return argument; }

static inline void run_a_thread(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, do_nothing, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static inline int run_scenarios(int argc, char **argv, const struct scenario *scenarios, long count) {
    long chosen = start(argc, argv);
    uint64_t expanded[8];
    fill_with_secrets(expanded, sizeof expanded), show("key", expanded, sizeof expanded);
    if (argc > 2) CHECK(chosen < count), scenarios[chosen].run(scenarios[chosen].steps);
    else
        for (long i = 0; i < count; i++)
            if (scenarios[i].trained) scenarios[i].run(20);
    return 0;
}
