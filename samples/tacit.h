/* Tells tacit which bytes of a C or C++ program are secret.
 *
 * Each mark is one NOP, with the pointer in rdi and the length in rsi. It does nothing when the
 * program runs on its own or hardened, so the calls can stay in a release build. */
#ifndef TACIT_H
#define TACIT_H

#include <stddef.h>
#include <stdlib.h>

#if defined(__x86_64__) && defined(__GNUC__)
/* nopl "TAC?"(%rdi,%rsi,1), as bytes so that it assembles in either syntax. */
#define TACIT_MARK_(letter, pointer, length) \
    __asm__ __volatile__(".byte 0x0f, 0x1f, 0x84, 0x37, 0x54, 0x41, 0x43, " #letter \
                         : \
                         : "D"(pointer), "S"(length) \
                         : "memory")
/* For `--defense non-transient`: marks a writable variable, as in `static TACIT_SECRET char key[32];`. */
#define TACIT_SECRET __attribute__((section("tacit_secret")))
#else
#define TACIT_SECRET
#define TACIT_MARK_(letter, pointer, length) ((void)(pointer), (void)(length))
#endif

/* From here on these bytes are secret, and so is everything computed from them. */
static __inline__ void tacit_classify(const volatile void *pointer, size_t length) {
    TACIT_MARK_(0x53, pointer, length);
}

/* From here on these bytes are public: a ciphertext, a signature or a public key, say. */
static __inline__ void tacit_declassify(const volatile void *pointer, size_t length) {
    TACIT_MARK_(0x50, pointer, length);
}

/* malloc. With `--defense non-transient`, the block lies in marked memory whatever training saw. */
static __inline__ void *tacit_malloc_nospec(size_t length) {
    void *block = malloc(length);
    TACIT_MARK_(0x4e, block, length);
    return block;
}

static __inline__ void tacit_free_nospec(void *block) { free(block); }

#endif
