// Secret branches among threads, signal handlers and exceptions: concurrent KEY
#include <signal.h>
#include <sys/time.h>

#include <thread>
#include <vector>

#include "key.h"

static uint8_t key[32];

NOINLINE static void step(volatile uint64_t *total, unsigned turn) {
    if (turn == 1000003) {
        throw turn;
    }
    *total = *total * 33 + turn;
}

NOINLINE static void work(volatile uint64_t *total, unsigned turn) {
    if (key[turn % 32] >> turn % 7 & 1) {
        step(total, turn);
        *total ^= 1;
    }
    *total += 7;
}

static void interrupt(int) {
    volatile uint64_t own = 0;
    for (unsigned turn = 0; turn < 32; turn++) {
        work(&own, turn);
    }
}

int main(int argc, char **argv) {
    unsigned turns = argc > 2 ? 1000010 : 100;
    const itimerval often = {{0, 200}, {0, 200}};
    volatile uint64_t totals[3] = {};
    std::vector<std::thread> threads;
    read_key(argv[1], key, sizeof key);
    key[1000003 % 32] |= 1 << 1000003 % 7;
    signal(SIGALRM, interrupt);
    if (argc > 2) {
        setitimer(ITIMER_REAL, &often, nullptr);
    }
    for (auto &total : totals) {
        threads.emplace_back([&total, turns] {
            try {
                for (unsigned turn = 0; turn < turns; turn++) {
                    work(&total, turn);
                }
            } catch (unsigned turn) {
                total += turn;
            }
        });
    }
    for (auto &thread : threads) {
        thread.join();
    }
    show(totals[0] + totals[1] + totals[2]);
}
