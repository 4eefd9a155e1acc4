/* Writes whose patterns are known, for `tacit trace` and `tacit diff`. Each primitive takes the key's
 * first 256 bits in turn. Built with -pthread; the arguments are those of the workloads. */
#include "../workloads/driver.h"
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define KEY_BITS 256
#define PAGE_BYTES 4096
#define NAMED __attribute__((noipa))

static uint64_t key_bit(int index) { return key[index / 8] >> index % 8 & 1; }

/* A constant-time conditional swap, a byte at a time. */
NAMED static void swap_bytes(volatile uint8_t *left, volatile uint8_t *right, uint8_t mask) {
    for (int i = 0; i < 16; i++) {
        uint8_t a = left[i], b = right[i], difference = (a ^ b) & mask;
        left[i] = a ^ difference;
        right[i] = b ^ difference;
    }
}

static void bytewise(void) {
    static _Alignas(16) uint8_t left[32] = "the left operand", right[32] = "THE_RIGHT_HAND_2";
    for (int i = 0; i < KEY_BITS; i++) swap_bytes(left, right, -key_bit(i));
}

_Alignas(16) volatile uint64_t counted_block[2];
_Thread_local _Alignas(16) volatile uint64_t own_block[2];

/* Stores secrets, but beside a count, so that no block ever repeats. */
static void counted(void) {
    static uint64_t count;
    for (int i = 0; i < KEY_BITS; i++) counted_block[0] = ++count << 8 | key[i / 8];
}

NAMED static void store_string(void *to, uint64_t value) {
    size_t words = 6;
    __asm__ volatile("rep stosq" : "+D"(to), "+c"(words) : "a"(value) : "memory");
}

NAMED static void copy_backwards(uint64_t *to, const uint64_t *from) {
    size_t words = 4;
    to += words - 1, from += words - 1;
    __asm__ volatile("std; rep movsq; cld" : "+D"(to), "+S"(from), "+c"(words) : : "memory");
}

NAMED static void store_vector(void *to, uint64_t value) {
    __asm__ volatile("vmovq %1, %%xmm0; vpbroadcastq %%xmm0, %%ymm0; vmovdqu %%ymm0, (%0); vzeroupper"
                     : : "r"(to), "r"(value) : "xmm0", "memory");
}

NAMED static void store_thread_local(uint64_t value) { own_block[0] = value; }

NAMED static void set_bit(uint64_t *words, uint64_t bit) {
    __asm__ volatile("btsq %1, (%0)" : : "r"(words), "r"(bit) : "cc", "memory");
}

/* Every block stays where the key has a zero, and takes a new content where it has a one. */
static void forms(void) {
    static _Alignas(16) uint64_t string[6], copy[4], vector[6];
    uint64_t ones = 0;
    for (int i = 0; i < KEY_BITS; i++) {
        ones += key_bit(i);
        store_string(string, ones);
        copy_backwards(copy, string);
        store_vector(vector + 1, ones);
        store_thread_local(ones);
    }
    /* The bit's number reaches far beyond the operand. */
    static _Alignas(16) uint64_t bits[32];
    bits[31] = key_bit(0);
    set_bit(bits, 31 * 64);
}

/* Always a new content, in a block that the key chooses. */
NAMED static void store_at(volatile uint64_t *to) {
    static uint64_t count;
    *to = ++count;
}

static void indexed(void) {
    static _Alignas(16) uint64_t table[4];
    for (int i = 0; i < KEY_BITS; i++) store_at(table + 2 * key_bit(i));
}

NAMED static void multiply(void) { __asm__ volatile(""); }

NAMED static void square_and_multiply(void) {
    for (int i = 0; i < KEY_BITS; i++)
        if (key_bit(i)) multiply();
}

static void branching(void) {
    square_and_multiply();
    bytewise();
}

static void *thread_main(void *unused) {
    forms();
    return unused;
}

static void threaded(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, thread_main, NULL) && !pthread_join(thread, NULL));
}

static void forking(void) {
    int status;
    if (fork() == 0) forms(), _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
}

/* An atomic instruction keeps its mask, beside stores that draw short ones. */
NAMED static void exchange(uint64_t *word, uint64_t value) { __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); }

static void exchanging(void) {
    static _Alignas(16) uint64_t word;
    for (int index = 0; index < 256; index++) exchange(&word, key_bit(index));
    bytewise();
}

/* One byte of the word lies in a block of its own, and holds a bit of the key. */
NAMED static void store_across(void *to, uint64_t value) { memcpy(to, &value, sizeof value); }

static void straddling(void) {
    static _Alignas(16) uint8_t blocks[32];
    for (int index = 0; index < 4096; index++) store_across(blocks + 15, key_bit(index % 256));
}

static void *guarded;

static void allow_writing(int signal) {
    (void)signal;
    mprotect(guarded, PAGE_BYTES, PROT_READ | PROT_WRITE);
}

/* Each store faults before it succeeds, on a page that cannot be read or one that can. */
static void faulting(void) {
    guarded = mmap(NULL, PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, allow_writing);
    uint64_t ones = 0;
    for (int i = 0; i < KEY_BITS; i++) {
        mprotect(guarded, PAGE_BYTES, i % 2 ? PROT_NONE : PROT_READ);
        store_vector(guarded, ones += key_bit(i));
    }
}

int main(int argc, char **argv) {
    static const struct primitive table[] = {
        {"bytewise", NULL, bytewise, 0}, {"counted", NULL, counted, 0},     {"forms", NULL, forms, 0},
        {"indexed", NULL, indexed, 0},   {"branching", NULL, branching, 0}, {"threaded", NULL, threaded, 0},
        {"forking", NULL, forking, 0},   {"faulting", NULL, faulting, 0},   {"exchanging", NULL, exchanging, 0},
        {"straddling", NULL, straddling, 0}, {0}};
    return drive(argc, argv, table);
}
