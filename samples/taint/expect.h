/* Expectations that tests/analyze.rs checks against a sample's profile.
 *
 * Each macro puts a symbol `expect.KIND.LINE.N` on one instruction, which must also have run.
 * A sample's "analyze:" comments give tacit's arguments, and its "build:" comments the compiler's;
 * every combination is tried. The file `key` holds 32 bytes, and `key.hex` the same in hex. */
#include "../tacit.h"
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TEXT_(word) #word
#define TEXT(word) TEXT_(word)
#define LABEL(kind) "expect." #kind "." TEXT(__LINE__) ".%=: "

#define STORE(kind, value) \
    do { \
        uint64_t sink_; \
        __asm__ volatile(LABEL(kind) "mov %1, %0" : "=m"(sink_) : "r"((uint64_t)(value))); \
    } while (0)
#define BRANCH(kind, value) \
    __asm__ volatile("test %0, %0; " LABEL(kind) "jz 1f; nop; 1:" : : "r"((uint64_t)(value)) : "cc")

#define PUBLIC(value) STORE(public_store, value)
/* Secret by both strengths of taint. */
#define SECRET(value) \
    do { \
        STORE(secret_store, value); \
        BRANCH(secret_branch, value); \
    } while (0)
/* Masked, but not reported. */
#define ONLY_WIDE(value) \
    do { \
        STORE(secret_store, value); \
        BRANCH(public_branch, value); \
    } while (0)

#define CHECK(ok) ((ok) ? (void)0 : (fprintf(stderr, "failed: %s\n", #ok), exit(1)))
/* Makes the compiler forget what memory holds. */
#define OPAQUE(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

static inline uint8_t classified(uint8_t byte) {
    tacit_classify(&byte, 1);
    return byte;
}
