// Between the heap and the libraries the original has nothing, and the runtime keeps its own memory there.
// Calls that name those addresses must find nothing, and must not take that memory away.
//$ build; mask_all; same
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define GIB ((uintptr_t)1 << 30)

int main(void) {
    uintptr_t start = ((uintptr_t)sbrk(0) + 4 * GIB) & -GIB, end = ((uintptr_t)stdout - 4 * GIB) & -GIB;
    int ends[2], reached = 0;
    if (pipe(ends) != 0 || start >= end) return 1;
    for (uintptr_t at = start; at < end; at += GIB / 8) {
        reached += write(ends[1], (void *)at, 1) != -1 || errno != EFAULT;
        reached += mprotect((void *)at, 4096, PROT_NONE) != -1 || errno != ENOMEM;
    }
    printf("reached %d, unmapping gives %d\n", reached, munmap((void *)start, end - start));
    printf("goes on: %d\n", getpid() > 0);
}
