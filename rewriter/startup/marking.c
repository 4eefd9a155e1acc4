/* Has pages marked non-transient: by a kernel that knows ConTExT, or else by the kernel module. */
#include "startup.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tacit_nospec.h"

/* The kernel of `tacit sim` answers this advice with 1. Linux refuses it. */
#define MADV_NON_TRANSIENT 0x4e434154
#define LARGEST_STACK ((size_t)1 << 30)

/* System calls go through own_syscall(), whose callers no cancellation request can end. */
void say(const char *line) { own_syscall(SYS_write, STDERR_FILENO, line, strlen(line)); }

void warn_once(const char *line) {
    static int has_warned;
    if (!__atomic_exchange_n(&has_warned, 1, __ATOMIC_RELAXED)) say(line);
}

/* The device is opened anew each time, as the program counts on having all descriptors to itself. */
static void mark_pages(uintptr_t start, size_t bytes) {
    static int lacks_module;
    if (__atomic_load_n(&lacks_module, __ATOMIC_RELAXED)) return;
    if (own_syscall(SYS_madvise, start, bytes, MADV_NON_TRANSIENT) == 1) return;
    long device = own_syscall(SYS_openat, AT_FDCWD, "/dev/" TACIT_NOSPEC_NAME, O_RDWR | O_CLOEXEC);
    if (device < 0) {
        __atomic_store_n(&lacks_module, errno == ENOENT, __ATOMIC_RELAXED);
        warn_once("tacit: cannot open /dev/" TACIT_NOSPEC_NAME ", so secrets are not kept from transient "
                  "execution; load the kernel module, and allow this user its device\n");
        return;
    }
    struct tacit_nospec_range range = {start, bytes};
    own_syscall(SYS_madvise, start, bytes, MADV_RANDOM);
    if (own_syscall(SYS_ioctl, device, TACIT_NOSPEC_MARK, &range) != 0)
        warn_once("tacit: the kernel module refused some pages, whose secrets are not kept from transient "
                  "execution; keep secrets out of shared mappings\n");
    own_syscall(SYS_close, device);
}

/* Where the masking runtime keeps the distance from a byte to its mask. */
static uintptr_t mask_distance(void) {
    uintptr_t distance;
    __asm__ volatile("mov %%fs:%c1, %0" : "=r"(distance) : "i"(MASK_OFFSET_AT));
    return distance;
}

/* Under masking, the masks are as sensitive as the data. */
void mark(uintptr_t start, size_t bytes) {
    int saved = errno;
    uintptr_t first = start & -PAGE, length = (start + bytes - first + PAGE - 1) & -PAGE;
    mark_pages(first, length);
    for (uint32_t shadow = 1; shadow <= settings.shadows; shadow++) {
        uintptr_t masks = first + shadow * mask_distance();
        mark_pages(masks & -PAGE, (masks % PAGE + length + PAGE - 1) & -PAGE);
    }
    errno = saved;
}

/* The masking runtime saves this thread's registers there, and decodes the buffers of its system calls. */
void mark_runtime_area(void) {
    int saved = errno;
    uintptr_t middle;
    __asm__ volatile("mov %%fs:%c1, %0" : "=r"(middle) : "i"(RUNTIME_STACK_AT));
    mark_pages(middle - AREA_BYTES_BELOW, AREA_BYTES_BELOW + AREA_BYTES_ABOVE);
    errno = saved;
}

/* The program's path is the last thing on the stack. */
void mark_first_stack(void) {
    const char *path = (const char *)getauxval(AT_EXECFN);
    uintptr_t top = ((uintptr_t)path + strlen(path) + PAGE) & -PAGE;
    struct rlimit limit = {LARGEST_STACK, LARGEST_STACK};
    getrlimit(RLIMIT_STACK, &limit);
    size_t bytes = limit.rlim_cur < LARGEST_STACK ? limit.rlim_cur : LARGEST_STACK;
    mark(top - bytes, bytes);
    split_stack(top - bytes, bytes);
}

/* A later thread has its thread-local variables on its stack. */
void mark_own_stack(void) {
    pthread_attr_t attributes;
    void *start;
    size_t bytes;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0) {
        warn_once("tacit: cannot find a thread's stack, which is not kept from transient execution\n");
        return;
    }
    pthread_attr_getstack(&attributes, &start, &bytes);
    pthread_attr_destroy(&attributes);
    mark((uintptr_t)start, bytes);
    split_stack((uintptr_t)start, bytes);
}
