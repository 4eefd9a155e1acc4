/* Taint survives fork, pipes and socket pairs, and a program that executes itself starts afresh.
 * analyze: */
#include "expect.h"
#include <sys/socket.h>
#include <sys/wait.h>

static uint8_t bytes[3];

int main(int argc, char **argv) {
    if (argc > 1) {
        PUBLIC(bytes[1]);
        CHECK(read(0, bytes, 1) == 1);
        SECRET(bytes[0]);
        return 0;
    }
    int pipe_ends[2], sockets[2], status;
    CHECK(pipe(pipe_ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    bytes[1] = classified(1);
    if (fork() == 0) {
        SECRET(bytes[1]);
        CHECK(write(pipe_ends[1], bytes, 3) == 3 && send(sockets[0], bytes + 1, 2, 0) == 2);
        _exit(0);
    }
    bytes[1] = 0;
    OPAQUE(bytes);
    PUBLIC(bytes[1]);

    uint8_t got[3];
    CHECK(read(pipe_ends[0], got, 1) == 1 && read(pipe_ends[0], got + 1, 2) == 2);
    PUBLIC(got[0]);
    SECRET(got[1]);
    PUBLIC(got[2]);
    CHECK(recv(sockets[1], got, 1, MSG_PEEK) == 1 && recv(sockets[1], got + 1, 2, 0) == 2);
    SECRET(got[0]);
    SECRET(got[1]);
    PUBLIC(got[2]);
    CHECK(wait(&status) > 0 && status == 0 && system("exit 0") == 0);

    if (vfork() == 0) _exit(0);

    bytes[1] = classified(1);
    CHECK(write(pipe_ends[1], bytes + 1, 1) == 1 && dup2(pipe_ends[0], 0) == 0);
    for (int fd = 3; fd < 1024; fd++) close(fd);
    execl(argv[0], argv[0], "again", NULL);
    return 1;
}
