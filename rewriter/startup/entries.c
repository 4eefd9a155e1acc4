/* Starts the library, and stands in for the functions that make memory: allocators and new threads. */
#include "startup.h"

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>
#include <unistd.h>

#define CALLER ((uintptr_t)__builtin_return_address(0))

struct settings settings = {.magic = "tacit settings 1"};

/* The definitions that the program would have used. */
#define REPLACED(each) \
    each(malloc) each(calloc) each(realloc) each(free) each(memalign) each(aligned_alloc) each(posix_memalign) \
    each(valloc) each(pvalloc) each(malloc_usable_size) each(pthread_create) each(thrd_create)
#define DECLARE(name) __typeof__(name) *name;
#define FIND(name) next.name = dlsym(RTLD_NEXT, #name);
static struct {
    REPLACED(DECLARE)
} next;

static bool has_started, has_been_called, uses_arena;

/* An allocator in LD_PRELOAD comes before this one, and could not free the arena's blocks. */
static bool is_first_allocator(void) {
    void *(*volatile allocate)(size_t) = malloc;
    free(allocate(1));
    if (!has_been_called)
        warn_once("tacit: another allocator is preloaded, so secret heap blocks are not kept from transient "
                  "execution; take it out of LD_PRELOAD\n");
    return has_been_called;
}

/* The loader and other libraries may allocate before constructors run. No second thread exists by then. */
__attribute__((constructor)) static void start(void) {
    if (has_started) return;
    has_started = true;
    int saved = errno;
    REPLACED(FIND)
    if (settings.flags & SPLITS_STACKS) prepare_splitting();
    if (settings.flags & MARKS_STACKS) mark_first_stack();
    if (settings.shadows) mark_runtime_area();
    /* Masking spills registers to the thread's header. */
    if (settings.shadows) mark(pthread_self(), THREAD_HEADER_BYTES);
    follow_modules();
    if ((settings.flags & USES_ARENA) && is_first_allocator()) {
        arena_open();
        uses_arena = true;
    }
    errno = saved;
}

/* Only a call that training saw, and whose blocks stayed public, is known not to want the arena. */
static bool wants_arena(uintptr_t caller) {
    if (!has_started) start();
    if (!has_been_called) has_been_called = true;
    /* The loader allocates between mapping a library and running its code. */
    if (is_loader(caller)) follow_modules();
    return uses_arena && !is_public_site(caller);
}

/* For a block that had to come from the ordinary heap after all. */
static void *overflowed(void *block) {
    if (block)
        warn_once("tacit: the arena for secrets is full, so some are not kept from transient execution; "
                  "lift `ulimit -v`\n");
    return block;
}

static bool is_power_of_two(size_t value) { return value && !(value & (value - 1)); }

/* The body of an allocator function, whose `ordinary` form serves where the arena does not. */
#define ALLOCATE(bytes, alignment, zeroed, ordinary) \
    if (!wants_arena(CALLER) || !is_power_of_two(alignment)) return ordinary; \
    void *block = arena_allocate(bytes, alignment, zeroed); \
    return block ? block : overflowed(ordinary)

EXPORTED void *malloc(size_t bytes) { ALLOCATE(bytes, 1, false, next.malloc(bytes)); }

EXPORTED void *calloc(size_t count, size_t each) {
    size_t bytes;
    if (__builtin_mul_overflow(count, each, &bytes)) bytes = SIZE_MAX;
    ALLOCATE(bytes, 1, true, next.calloc(count, each));
}

EXPORTED void *memalign(size_t alignment, size_t bytes) {
    ALLOCATE(bytes, alignment, false, next.memalign(alignment, bytes));
}

EXPORTED void *aligned_alloc(size_t alignment, size_t bytes) {
    ALLOCATE(bytes, alignment, false, next.aligned_alloc(alignment, bytes));
}

EXPORTED void *valloc(size_t bytes) { ALLOCATE(bytes, PAGE, false, next.valloc(bytes)); }

EXPORTED void *pvalloc(size_t bytes) {
    ALLOCATE(bytes > -PAGE ? bytes : (bytes + PAGE - 1) & -PAGE, PAGE, false, next.pvalloc(bytes));
}

EXPORTED int posix_memalign(void **result, size_t alignment, size_t bytes) {
    if (!wants_arena(CALLER) || !is_power_of_two(alignment) || alignment < sizeof(void *))
        return next.posix_memalign(result, alignment, bytes);
    void *block = arena_allocate(bytes, alignment, false);
    if (!block) block = overflowed(next.memalign(alignment, bytes));
    if (block) *result = block;
    return block ? 0 : ENOMEM;
}

static size_t usable_bytes(void *block) {
    return arena_holds(block) ? arena_usable_bytes(block) : next.malloc_usable_size(block);
}

static void release(void *block) {
    if (arena_holds(block)) arena_free(block);
    else next.free(block);
}

EXPORTED size_t malloc_usable_size(void *block) {
    if (!has_started) start();
    return usable_bytes(block);
}

EXPORTED void free(void *block) {
    if (!has_started) start();
    release(block);
}

/* A block may move into the arena, and leaves it only if there is no room. */
EXPORTED void *realloc(void *old, size_t bytes) {
    if (!wants_arena(CALLER) && !arena_holds(old)) return next.realloc(old, bytes);
    if (old && !bytes) {
        release(old);
        return NULL;
    }
    size_t old_bytes = usable_bytes(old);
    if (arena_holds(old) && bytes <= old_bytes) return old;
    void *block = arena_allocate(bytes, 1, false);
    if (!block) block = overflowed(next.malloc(bytes));
    if (block && old) {
        memcpy(block, old, bytes < old_bytes ? bytes : old_bytes);
        release(old);
    }
    return block;
}

/* A thread of either kind; C11's returns an int, in the same register. */
struct routine {
    void *(*run)(void *);
    void *argument;
};

static void *run_thread(void *handed) {
    struct routine routine = *(struct routine *)handed;
    next.free(handed);
    if ((settings.flags & (MARKS_STACKS | MARKS_THREAD_STORAGE)) || settings.shadows) mark_own_stack();
    if (settings.shadows) mark_runtime_area();
    return routine.run(routine.argument);
}

static struct routine *hand_over(void *run, void *argument) {
    if (!has_started) start();
    struct routine *routine = next.malloc(sizeof *routine);
    if (routine) *routine = (struct routine){run, argument};
    return routine;
}

EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                            void *argument) {
    struct routine *routine = hand_over(run, argument);
    int error = routine ? next.pthread_create(thread, attributes, run_thread, routine) : EAGAIN;
    if (error) next.free(routine);
    return error;
}

EXPORTED int thrd_create(thrd_t *thread, thrd_start_t run, void *argument) {
    struct routine *routine = hand_over(run, argument);
    int result = routine ? next.thrd_create(thread, (void *)run_thread, routine) : thrd_nomem;
    if (result != thrd_success) next.free(routine);
    return result;
}
