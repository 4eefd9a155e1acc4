// Code that holds a key calls code that does not, in the ways that a second stack could upset: split KEY_FILE [search]
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include <cstdio>

#define APART extern "C" __attribute__((noipa))

static unsigned long key[4];
static thread_local jmp_buf back;
static thread_local volatile unsigned long handled;
static const volatile unsigned long *last_frame;

APART unsigned long busy(unsigned long seed) {
    volatile unsigned long words[200];
    for (auto &word : words) word = seed *= 3;
    return words[seed % 200];
}

APART unsigned long saves_registers(unsigned long seed) {
    asm volatile("" : : : "rbx", "r12", "r13", "r14", "r15");
    last_frame = static_cast<unsigned long *>(__builtin_frame_address(0));
    return busy(seed) + 1;
}

APART unsigned long leaves(unsigned long way) {
    unsigned long result = busy(way);
    if (way % 4 == 1) throw result;
    if (way % 4 == 2) longjmp(back, 1);
    if (way % 4 == 3) raise(SIGUSR1);
    return result + handled;
}

APART unsigned long has_stack_arguments(long, long, long, long, long, long, long seventh, long eighth) {
    return busy(seventh) + eighth;
}

APART unsigned long rounds(int count) {
    volatile unsigned long copy[2] = {key[0], key[1]};
    for (int round = 0; round < count; round++) copy[round & 1] = copy[round & 1] * 5 + busy(round);
    return copy[0] ^ copy[1];
}

APART void *all_ways(void *result) {
    volatile unsigned long sum = rounds(20);
    for (volatile unsigned long way = 0; way < 8; way = way + 1) {
        try {
            if (!setjmp(back)) sum = sum * 3 + leaves(way) + has_stack_arguments(1, 2, 3, 4, 5, 6, way, 8);
        } catch (unsigned long thrown) {
            sum = sum ^ thrown;
        }
    }
    *static_cast<unsigned long *>(result) = sum;
    return nullptr;
}

// Whether the callee's frame got a word of the key.
APART bool frame_gets_key() {
    register unsigned long held asm("rbx") = key[2] ^ 1;
    asm volatile("" : "+r"(held));
    saves_registers(7);
    asm volatile("" : "+r"(held));
    bool is_found = false;
    for (int word = 1; word <= 6; word++) is_found |= last_frame[-word] == held;
    return is_found;
}

int main(int argc, char **argv) {
    if (argc < 2 || read(open(argv[1], O_RDONLY), key, sizeof key) != sizeof key) return 2;
    signal(SIGUSR1, [](int) { handled = handled + busy(2); });
    bool is_found = frame_gets_key();
    if (argc > 2) return puts(is_found ? "key in frame" : "no key in frame") < 0;
    unsigned long results[3];
    for (int index = 0; index < 2; index++) {
        pthread_t thread;
        if (pthread_create(&thread, nullptr, all_ways, results + index) || pthread_join(thread, nullptr)) return 2;
    }
    all_ways(results + 2);
    return write(1, results, sizeof results) != sizeof results;
}
