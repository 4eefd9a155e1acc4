// Branches on its key in `work`, looks it up in a table, and writes it over itself.
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static unsigned char key[32];
static const unsigned char table[256] = {3, 1, 4, 1, 5};
static volatile unsigned long total, bit;

__attribute__((noinline)) void work(void) {
    for (int i = 0; i < 32; i++) {
        bit = key[i] & 2;
        if (key[i] & 1) total = total * 3 + i;
    }
}

__attribute__((noinline)) void look_up(void) { total += table[key[0]]; }

int main(int argc, char **argv) {
    if (argc < 2 || read(open(argv[1], O_RDONLY), key, sizeof key) != sizeof key) return 1;
    work();
    look_up();
    unsigned long result = total;
    return fwrite(&result, sizeof result, 1, stdout) != 1;
}
