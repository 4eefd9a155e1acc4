/* Linked into a sample, this makes it print the version of the glibc that it runs on, if asked to. */
#include <gnu/libc-version.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor)) static void print_version_if_asked(void) {
    if (!getenv("PRINT_GLIBC_VERSION")) return;
    puts(gnu_get_libc_version());
    exit(0);
}
