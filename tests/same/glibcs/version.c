/* Linked into a sample, this has it use the character sets of the glibc that it runs on, and print that
 * glibc's version if asked to. */
#include <gnu/libc-version.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void prepare(void) {
#ifdef CHARACTER_SETS
    setenv("GCONV_PATH", CHARACTER_SETS, 1);
#endif
    if (!getenv("PRINT_GLIBC_VERSION")) return;
    puts(gnu_get_libc_version());
    fflush(stdout);
    _exit(0);
}
