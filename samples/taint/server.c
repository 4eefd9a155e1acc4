/* A server whose worker drops its privileges, and its client. They meet at a socket in the
 * working folder. Without --drive the server never ends.
 * analyze: --secret-file key --drive './sample client' */
#include "expect.h"
#include <sys/socket.h>
#include <sys/un.h>

#define NOBODY 65534

int main(int argc, char **argv) {
    (void)argv;
    struct sockaddr_un address = {AF_UNIX, "socket"};
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    uint8_t key;
    if (argc > 1) return connect(fd, (struct sockaddr *)&address, sizeof address) || read(fd, &key, 1) != 1;

    CHECK(read(open("key", O_RDONLY), &key, 1) == 1);
    unlink(address.sun_path);
    CHECK(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 1) == 0);
    if (fork() != 0) pause();
    CHECK(getuid() != 0 || setuid(NOBODY) == 0);
    for (;;) {
        int client = accept(fd, NULL, NULL);
        SECRET(key);
        CHECK(write(client, "!", 1) == 1);
    }
}
