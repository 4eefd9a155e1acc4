// File, socket and event calls, on buffers that are masked before the kernel reads or writes them.
// build: gcc -O2 $IN -o $OUT
// harden: train
// harden: --level base --mask-all
// harden: --mask-all
#include "common.h"
#include <arpa/inet.h>
#include <dirent.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <time.h>

/* Leaves stale masks on a variable that the kernel is about to write. */
#define STALE(name) (derive(&name, sizeof name, 9), &name)

static uint8_t sent[70000], got[70000];

static void files(void) {
    char folder[] = "calls-XXXXXX", path[64], target[64];
    CHECK(mkdtemp(folder) && !chdir(folder));
    snprintf(path, sizeof path, "file-%d", key[0]);
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    CHECK(write(fd, sent, sizeof sent) == sizeof sent);
    CHECK(writev(fd, (struct iovec[]){{sent + 1, 5}, {path, 4}, {sent, 900}}, 3) == 909);
    CHECK(preadv(fd, (struct iovec[]){{STALE(got), 7}, {got + 100, 5000}}, 2, sizeof sent) == 909);
    show("short read", got, sizeof got);
    struct stat status;
    CHECK(!fstat(fd, STALE(status)) && !symlink(path, "link"));
    printf("%ld %o %.*s\n", status.st_size, status.st_mode, (int)readlink("link", *STALE(target), sizeof target), target);
    struct flock lock = {.l_type = F_WRLCK, .l_len = key[1]};
    CHECK(!fcntl(fd, F_GETLK, &lock) && lock.l_type == F_UNLCK);
    struct dirent **names;
    for (int i = scandir(".", &names, NULL, alphasort); i--;) puts(names[i]->d_name);
    CHECK(!unlink("link") && !unlink(path) && !chdir("..") && !rmdir(folder));

    void *volatile bad = (void *)8;
    CHECK(open(bad, O_RDONLY) == -1 && errno == EFAULT);
    CHECK(pwrite(fd, bad, 4, 0) == -1 && errno == EFAULT && pread(fd, bad, 4, 0) == -1 && errno == EFAULT);
}

static void sockets(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}, peer;
    socklen_t len = sizeof address;
    int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0), type, waiting;
    CHECK(!bind(server, (void *)&address, len) && !listen(server, 1) && !getsockname(server, (void *)STALE(address), &len));
    CHECK(!connect(client, (void *)&address, len));
    int accepted = accept4(server, (void *)STALE(peer), &len, 0), events = epoll_create1(0);
    CHECK(peer.sin_addr.s_addr == address.sin_addr.s_addr && !getsockopt(client, SOL_SOCKET, SO_TYPE, STALE(type), &len));
    CHECK(!epoll_ctl(events, EPOLL_CTL_ADD, accepted, &(struct epoll_event){EPOLLIN, {.u64 = digest(key, 32)}}));
    CHECK(send(client, sent, 100, 0) == 100);
    struct epoll_event ready[4];
    struct pollfd polled = {accepted, POLLIN, 0};
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(accepted, &readable);
    CHECK(epoll_wait(events, *STALE(ready), 4, -1) == 1 && poll(&polled, 1, -1) == 1);
    CHECK(select(accepted + 1, &readable, NULL, NULL, &(struct timeval){5, 0}) == 1 && FD_ISSET(accepted, &readable));
    CHECK(!ioctl(accepted, FIONREAD, STALE(waiting)) && recv(accepted, STALE(got), 200, 0) == 100);
    printf("%d %d %d %lx %lx\n", type, waiting, polled.revents, ready[0].data.u64, digest(got, 200));
}

static void messages(void) {
    int pair[2], counter = eventfd(key[2], 0);
    CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, *STALE(pair)));
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &counter, sizeof counter);
    struct msghdr message = {.msg_iov = (struct iovec[]){{sent, 9}, {sent + 50, 40}}, .msg_iovlen = 2,
                             .msg_control = &control, .msg_controllen = sizeof control};
    struct mmsghdr batch[2] = {{message, 0}, {message, 0}};
    CHECK(sendmsg(pair[0], &message, 0) == 49 && sendmmsg(pair[0], batch, 2, 0) == 2 && batch[1].msg_len == 49);
    message.msg_iov = batch[0].msg_hdr.msg_iov = batch[1].msg_hdr.msg_iov = (struct iovec[]){{STALE(got), 20}, {got + 30, 10}};
    CHECK(STALE(control) && recvmsg(pair[1], &message, 0) == 30 && message.msg_flags == MSG_TRUNC);
    memcpy(&counter, CMSG_DATA(&control.header), sizeof counter);
    uint64_t count;
    CHECK(read(counter, STALE(count), 8) == 8 && recvmmsg(pair[1], batch, 2, 0, NULL) == 2);
    printf("%lu %u %lx\n", count, batch[1].msg_len, digest(got, 64));
}

static void queries(void) {
    struct timespec before, after;
    struct timeval day;
    struct utsname names;
    struct rlimit limit;
    uint64_t expiries;
    CHECK(!clock_gettime(CLOCK_REALTIME, STALE(before)) && !gettimeofday(STALE(day), NULL));
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    CHECK(!timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1000 + key[3]}, NULL));
    CHECK(read(timer, STALE(expiries), 8) == 8 && !nanosleep(&(struct timespec){0, key[4]}, NULL));
    CHECK(!clock_gettime(CLOCK_REALTIME, STALE(after)) && before.tv_sec <= day.tv_sec && day.tv_sec <= after.tv_sec);
    CHECK(labs(time(NULL) - after.tv_sec) < 100 && day.tv_usec < 1000000 && after.tv_nsec < 1000000000);
    CHECK(!uname(STALE(names)) && !getrlimit(RLIMIT_NOFILE, STALE(limit)) && getrandom(got, 16, 0) == 16);
    printf("%lu %s %lu\n", expiries, names.release, limit.rlim_cur);
}

int main(int argc, char **argv) {
    start(argc, argv);
    derive(sent, sizeof sent, 1);
    files(), sockets(), messages(), queries();
}
