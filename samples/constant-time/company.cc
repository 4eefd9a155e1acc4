// Threads, signals and exceptions around repaired code: company KEY_FILE
//
// It fails if a path that was not wanted shows an effect, or loses someone else's store.
#include <fenv.h>
#include <signal.h>
#include <sys/time.h>

#include <atomic>
#include <stdexcept>
#include <thread>

#include "../dual-path/key.h"

static uint8_t key[32];
static volatile long rounds = 20000, limit = 1 << 30;
// Only a thread counts in the first word, and only a handler in the second. No key selects either.
static volatile uint32_t counters[16];
static std::atomic<bool> is_done;
static volatile uint64_t handled, from_handler;

NOINLINE static uint64_t checked(uint64_t value) {
    if (limit < 0) throw std::range_error("limit");
    return value * 3;
}

NOINLINE static uint64_t step(uint64_t sum, long i) {
    if (key[i % 32] >> i % 7 & 1) sum = checked(sum) + 1;
    return sum + i;
}

NOINLINE static void count(long i) {
    if (key[i % 32] + (limit >> 30) == 0) counters[0] = 0, counters[1] = 0;
    counters[(key[i % 32] | 2) & 15] = counters[(key[i % 32] | 2) & 15] + 1;
}

NOINLINE static double halved(double value) {
    if (key[0] + (limit >> 30) == 0) value = checked(1) * value * value;
    return value / 2;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    read_key(argv[1], key, sizeof key);
    signal(SIGALRM, [](int) { from_handler = step(from_handler, 5), counters[1] = counters[1] + 1, handled = handled + 1; });
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM), sigprocmask(SIG_BLOCK, &alarm, nullptr);
    uint64_t sums[2] = {1, 2};
    uint32_t counted = 0;
    std::thread other([&] {
        for (long i = 0; i < rounds; i++) sums[1] = step(sums[1], i);
        for (; !is_done; counted++) counters[0] = counters[0] + 1;
    });
    itimerval often = {{0, 500}, {0, 500}};
    sigprocmask(SIG_UNBLOCK, &alarm, nullptr), setitimer(ITIMER_REAL, &often, nullptr);
    for (long i = 0; i < rounds; i++) sums[0] = step(sums[0], i), count(i);
    is_done = true, other.join(), sigprocmask(SIG_BLOCK, &alarm, nullptr);
    show(sums[0]), show(sums[1]), show(counters[2] + 3 * counters[15]);
    show(counters[0] - counted), show(counters[1] - static_cast<uint32_t>(handled));

    // The square would overflow.
    feclearexcept(FE_ALL_EXCEPT);
    volatile double large = 1e300;
    large = halved(large);
    show(fetestexcept(FE_OVERFLOW));

    // Training never throws. With THROW, a wanted path does, from a call that the repair has copied in.
    if (getenv("THROW")) limit = -1;
    for (long i = 0; i < 16; i++) {
        try {
            show(step(9, i));
        } catch (const std::range_error &) {
            show(0);
        }
    }
}
