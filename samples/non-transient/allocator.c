/* An allocator of a program's own, which never reuses memory and accepts only its own blocks. */
#include <stdlib.h>
#include <string.h>

static char pool[64 << 20] __attribute__((aligned(16)));
static size_t used;

void *malloc(size_t bytes) {
    size_t *block = (size_t *)(pool + used) + 2;
    used += (bytes + 31) & -16;
    block[-1] = bytes;
    return block;
}

void *calloc(size_t count, size_t each) { return malloc(count * each); }

void free(void *block) {
    if (block && (size_t)((char *)block - pool) >= sizeof pool) abort();
}

void *realloc(void *old, size_t bytes) {
    size_t kept = old ? ((size_t *)old)[-1] : 0;
    void *block = malloc(bytes);
    return old ? memcpy(block, old, kept < bytes ? kept : bytes) : block;
}
