/* Secret branches of many shapes, all of which can be protected: shapes KEY
 *
 * Link it with shapes_library.c. Train it with a key of zeros, which leaves half of it unseen. */
#include <assert.h>
#include <string.h>

#include "key.h"

void mix_in_library(uint64_t *total, unsigned amount);
void branch_in_library(uint64_t *total, const uint8_t *key);

static uint8_t key[32];
static volatile unsigned public_three = 3;
static volatile uint64_t total;
static __thread volatile uint16_t per_thread;

NOINLINE static void add(unsigned amount) {
    total = total * 31 + amount;
}

NOINLINE void early_return(void) {
    if (key[0] & 1) {
        add(1);
        return;
    }
    add(2);
    if (key[0] & 2) {
        return;
    }
    add(3);
    add(4);
}

/* Each path must see its own stores, and not the other's. */
NOINLINE void every_memory(volatile uint32_t *heap) {
    volatile uint8_t local[3] = {1, 2, 3};
    if (key[1] & 1) {
        local[1] += 5;
        heap[0] += local[1];
        per_thread += (uint16_t)heap[0];
    } else {
        heap[0] ^= 9;
        local[1] += (uint8_t)heap[0];
        heap[1] = per_thread + local[1];
    }
    add(local[1] + heap[0] + heap[1] + per_thread);
}

NOINLINE void nested_and_unseen(void) {
    if (key[2] & 1) {
        add(5);
        if (key[3] > 100 || key[4] & 4) {
            add(6);
            add(7);
        }
        for (unsigned i = 0; i < public_three; i++) {
            add(i);
        }
    }
}

/* No secret byte flows to `flag`, so training takes the second branch for public. */
NOINLINE static void set(volatile int *flag) {
    *flag = 1;
}

NOINLINE void secret_afterwards(volatile int *flag) {
    if (key[5] & 1) {
        set(flag);
    }
    add(8);
    if (*flag) {
        add(9);
        add(10);
    }
}

NOINLINE void bulk(char *heap, size_t length) {
    struct { uint64_t words[40]; } block = {{1, 2, 3}};
    if (key[6] & 1) {
        memset(heap, 7, length);
        memmove(heap + 3, heap, length);
        memset(&block, 0, sizeof block);
    } else {
        memcpy(heap + 1, "a string that is long enough for any length here", length);
        block.words[2] = 9;
    }
    __asm__ volatile("" : : "r"(&block) : "memory");
    add(heap[0] + 3 * heap[2] + 5 * heap[length + 2] + block.words[2]);
}

NOINLINE void public_switch_and_assertion(unsigned choice) {
    if (!(key[7] & 1)) {
        assert(choice < 100);
        switch (choice) {
        case 0: add(11); break;
        case 1: total += 12; break;
        case 2: total ^= 13; break;
        case 3: total *= 15; break;
        case 4: total -= 16; break;
        case 5: total <<= 1; break;
        }
    }
    add(17);
}

/* Compilers share the last call between the paths, which then differ only in its arguments. */
NOINLINE void ladder(void) {
    static _Alignas(4096) uint64_t sides[2][512];
    if (key[8] & 1) {
        mix_in_library(sides[0], 18);
        mix_in_library(sides[1], 19);
    } else {
        mix_in_library(sides[1], 20);
        mix_in_library(sides[0], 21);
    }
    add(sides[0][0] + 3 * sides[1][0]);
}

NOINLINE void tail_call_to_library(uint64_t *value) {
    volatile uint64_t kept[2] = {*value, 5};
    add(22);
    if (key[9] & 1) {
        *value += kept[0] + kept[1];
        return;
    }
    mix_in_library(value, 23);
}

/* The branch has two bytes between a call and a jump's target. The flags come from the callee, pass
 * a store, and are used after the join. */
uint64_t cramped(const uint8_t *byte, uint64_t *out);
__asm__(".text\n"
        "cramped_test: xor %eax, %eax; testb $1, (%rdi); ret\n"
        ".type cramped, @function\n"
        "cramped: push %rbx; movabs $0x1111111111111111, %rbx; mov $1, %ecx\n"
        "    call cramped_test\n"
        "    jz 2f\n"
        "1:  sub $1, %ecx; jnz 1b\n"
        "    stc; mov %rbx, (%rsi); adc %rbx, %rbx; stc\n"
        "2:  adc %rbx, %rax; pop %rbx; ret\n"
        ".size cramped, . - cramped\n");

int main(int argc, char **argv) {
    uint64_t value = 1;
    read_key(argv[argc - 1], key, sizeof key);
    add(public_three);
    early_return();
    every_memory(calloc(2, sizeof(uint32_t)));
    nested_and_unseen();
    secret_afterwards(calloc(1, sizeof(int)));
    bulk(calloc(64, 1), 7 * public_three);
    public_switch_and_assertion(public_three);
    ladder();
    tail_call_to_library(&value);
    branch_in_library(&value, key);
    add(cramped(&key[11], &value));
    show(total + value);
    return 0;
}
