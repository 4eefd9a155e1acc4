/* The start-up library of `--defense non-transient`, which a hardened program loads before all others. */
#ifndef STARTUP_H
#define STARTUP_H

#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define PAGE ((uintptr_t)4096)

/* What the rewriter fills in; src/non_transient/settings.rs must agree. Addresses are a module's own. */
enum { MOST_MODULES = 128, MOST_RANGES = 1024, MOST_SITES = 8192, NAME_BYTES = 64 };
enum { MARKS_STACKS = 1, USES_ARENA = 2, MARKS_THREAD_STORAGE = 4, MARKS_MAPPINGS = 8, SPLITS_STACKS = 16 };

struct slice {
    uint32_t start, end;
};

struct module {
    /* Together they tell the file from others, and from its own later versions. */
    uint32_t code_bytes, data_start, data_bytes;
    struct slice ranges, public_sites;
    char name[NAME_BYTES];
};

struct settings {
    char magic[16];
    uint32_t flags;
    /* How many buffers masking keeps for each byte. */
    uint32_t shadows;
    uint32_t module_count;
    struct module modules[MOST_MODULES];
    struct slice ranges[MOST_RANGES];
    /* Sorted within each module: where calls return whose blocks never held a secret. */
    uint32_t public_sites[MOST_SITES];
};

extern struct settings settings;

/* marking.c */
void say(const char *line);
void warn_once(const char *line);
void mark(uintptr_t start, size_t bytes);
void mark_first_stack(void);
void mark_own_stack(void);
void mark_runtime_area(void);

/* stacks.c */
void prepare_splitting(void);
void split_stack(uintptr_t start, size_t bytes);

/* requests.c */
long own_syscall(long number, ...) __attribute__((visibility("hidden")));

/* modules.c */
void follow_modules(void);
bool is_loader(uintptr_t address);
bool is_public_site(uintptr_t return_address);

/* arena.c */
void arena_open(void);
bool arena_holds(const void *block);
/* Null if it has no room. `alignment` is a power of two. */
void *arena_allocate(size_t bytes, size_t alignment, bool zeroed);
size_t arena_usable_bytes(void *block);
void arena_free(void *block);

#endif
