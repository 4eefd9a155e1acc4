/* Ends as its argument says, after handling the first byte of the file `key` in a place of its own. */
#include "expect.h"
#include <signal.h>
#include <sys/wait.h>

int main(int argc, char **argv) {
    uint8_t key;
    CHECK(argc > 1 && read(open("key", O_RDONLY), &key, 1) == 1);
    if (!strcmp(argv[1], "succeed")) {
        SECRET(key);
        return puts("output") < 0;
    }
    if (!strcmp(argv[1], "fail")) {
        SECRET(key);
        return 3;
    }
    if (!strcmp(argv[1], "workers")) {
        /* Two crash, one exits, and one is told to stop. */
        if (fork() == 0) __asm__ volatile("movb $0, 0");
        if (fork() == 0) abort();
        if (fork() == 0) _exit(1);
        pid_t idle = fork();
        while (idle == 0) pause();
        kill(idle, SIGKILL);
        while (wait(NULL) > 0) continue;
        return 0;
    }
    if (!strcmp(argv[1], "crash")) __asm__ volatile("movb $0, 0");
    if (argc > 2) fputs("waiting\n", stderr);
    for (;;) pause();
}
