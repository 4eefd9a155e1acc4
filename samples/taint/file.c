/* A secret file, through each way of reading it and under another name.
 * analyze: --secret-file key:4..16
 * build: -pie
 * build: -no-pie
 * build: -static */
#include "expect.h"
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

static void check_range(const uint8_t *bytes) {
    PUBLIC(bytes[3]);
    SECRET(bytes[4]);
    SECRET(bytes[15]);
    PUBLIC(bytes[16]);
}

int main(void) {
    uint8_t bytes[256];
    unlink("alias");
    CHECK(link("key", "alias") == 0);
    int fd = open("alias", O_RDONLY);
    CHECK(read(fd, bytes, 10) == 10 && read(fd, bytes + 10, 99) == 22);
    check_range(bytes);

    CHECK(pread(dup(fd), bytes, 2, 15) == 2);
    SECRET(bytes[0]);
    PUBLIC(bytes[1]);

    struct iovec parts[] = {{bytes + 100, 5}, {bytes + 50, 20}};
    CHECK(lseek(fd, 0, SEEK_SET) == 0 && readv(fd, parts, 2) == 25);
    PUBLIC(bytes[103]);
    SECRET(bytes[104]);
    SECRET(bytes[60]);
    PUBLIC(bytes[61]);

    uint8_t *mapped = mmap(NULL, 32, PROT_READ, MAP_PRIVATE, fd, 0);
    SECRET(mapped[4]);
    PUBLIC(mapped[16]);
    CHECK(mmap(mapped, 32, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == mapped);
    PUBLIC(mapped[4]);

    FILE *stream = fopen("key", "r");
    CHECK(fread(bytes, 1, 32, stream) == 32);
    SECRET(bytes[4]);

    /* What the kernel overwrites is public again. */
    CHECK(read(open("/dev/zero", O_RDONLY), bytes, 8) == 8);
    PUBLIC(bytes[4]);
    union {
        struct stat status;
        uint8_t bytes[32];
    } shared;
    CHECK(pread(fd, &shared, 32, 0) == 32 && fstat(fd, &shared.status) == 0);
    PUBLIC(shared.bytes[4]);
}
