/* Marks the heap of ssh or nginx as the ConTExT paper's patches do: only what is allocated during one phase.
 * Preload it, built with -DSSH or -DNGINX, or with neither for openssl.c, under `tacit sim --policy context-light`.
 *
 * It exists to repeat the paper's figures. What the program later computes from its key stays unmarked.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ARENA_BYTES = 64 << 20, HEADER_BYTES = 16, NON_TRANSIENT_ADVICE = 0x4e434154 };

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), __libc_free(void *);

/* No block is used twice, so each starts as zeros. Its size lies in its header. */
static char arena[ARENA_BYTES] __attribute__((aligned(4096)));
static size_t used;
static bool is_marking;

static void start_marking(void) {
    if (madvise(arena, sizeof arena, NON_TRANSIENT_ADVICE) < 0) abort();
    is_marking = true;
}

#if defined SSH
/* From the connection to the end of the login. With ProxyCommand=-, ssh copies its standard input to
 * connect, and its standard error only when it opens the session. */
int dup(int descriptor) {
    if (descriptor == STDIN_FILENO) start_marking();
    if (descriptor == STDERR_FILENO) is_marking = false;
    return ((int (*)(int))dlsym(RTLD_NEXT, "dup"))(descriptor);
}

/* The paper marks ssh's own buffers, and nothing of OpenSSL's. Libraries lie above the program's break. */
static bool is_marked_for(const void *caller) { return is_marking && (uintptr_t)caller < (uintptr_t)sbrk(0); }
#else
static bool is_marked_for(const void *caller) { return (void)caller, is_marking; }
#endif

#if defined NGINX
/* While the certificate's key is read and installed. */
void *PEM_read_bio_PrivateKey(void *file, void *key, void *callback, void *data) {
    void *(*read_key)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "PEM_read_bio_PrivateKey");
    start_marking();
    return read_key(file, key, callback, data);
}

int SSL_CTX_use_PrivateKey(void *context, void *key) {
    int result = ((int (*)(void *, void *))dlsym(RTLD_NEXT, "SSL_CTX_use_PrivateKey"))(context, key);
    is_marking = false;
    return result;
}
#elif !defined SSH
/* While the key is read. The paper marks more than that, but has no patch to show it. */
void *d2i_RSAPrivateKey(void *key, void *encoded, long length) {
    void *(*decode)(void *, void *, long) = dlsym(RTLD_NEXT, "d2i_RSAPrivateKey");
    start_marking();
    void *decoded = decode(key, encoded, length);
    is_marking = false;
    return decoded;
}
#endif

static bool is_in_arena(const void *block) { return (uintptr_t)block - (uintptr_t)arena < sizeof arena; }

static void *allocate(size_t size, const void *caller) {
    if (!is_marked_for(caller)) return __libc_malloc(size);
    if (size > sizeof arena || used + size + 2 * HEADER_BYTES > sizeof arena) abort();
    char *header = arena + used;
    used += (size / HEADER_BYTES + 2) * HEADER_BYTES;
    memcpy(header, &size, sizeof size);
    return header + HEADER_BYTES;
}

void *malloc(size_t size) { return allocate(size, __builtin_return_address(0)); }

void *calloc(size_t count, size_t size) {
    const void *caller = __builtin_return_address(0);
    return is_marked_for(caller) ? allocate(count * size, caller) : __libc_calloc(count, size);
}

void *realloc(void *old, size_t size) {
    if (old != NULL && !is_in_arena(old)) return __libc_realloc(old, size);
    void *new = allocate(size, __builtin_return_address(0));
    if (old != NULL && new != NULL) {
        size_t old_size;
        memcpy(&old_size, (char *)old - HEADER_BYTES, sizeof old_size);
        memcpy(new, old, old_size < size ? old_size : size);
    }
    return new;
}

void free(void *block) {
    if (!is_in_arena(block)) __libc_free(block);
}
