/* The calls that move data between the arena and a file, a pipe, or sockets that only talk to each other. */
#pragma once
#include "arena.h"
#include "mapping.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { PIPE, UNIX_STREAM, UNIX_DATAGRAM, UNIX_PACKET, TCP, UDP, CHANNELS };
enum { RECEIVER, SENDER };
enum { MOST_PARTS = 3 };

static const char *const channel_names[] = {"pipe", "unix-stream", "unix-datagram", "unix-packet", "tcp", "udp"};
static int channels[CHANNELS][2];
/* It is never mapped, so that no call copies a page onto itself. */
static int unmapped_file;

static int bind_to_loopback(int type, struct sockaddr_in *address) {
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof *address;
    int fd = socket(AF_INET, type, 0);
    CHECK(bind(fd, (void *)address, len) == 0 && getsockname(fd, (void *)address, &len) == 0);
    return fd;
}

static void open_channels(void) {
    unmapped_file = open_nameless_file();
    CHECK(ftruncate(unmapped_file, 4 * LONGEST) == 0);
    CHECK(pipe(channels[PIPE]) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, channels[UNIX_STREAM]) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, channels[UNIX_DATAGRAM]) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channels[UNIX_PACKET]) == 0);

    struct sockaddr_in addresses[2];
    for (int end = 0; end < 2; end++) channels[UDP][end] = bind_to_loopback(SOCK_DGRAM, &addresses[end]);
    for (int end = 0; end < 2; end++)
        CHECK(connect(channels[UDP][end], (void *)&addresses[!end], sizeof *addresses) == 0);

    int listener = bind_to_loopback(SOCK_STREAM, addresses), sender = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(listen(listener, 1) == 0 && connect(sender, (void *)addresses, sizeof *addresses) == 0);
    CHECK(setsockopt(sender, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    channels[TCP][SENDER] = sender, channels[TCP][RECEIVER] = accept(listener, NULL, NULL);
    close(listener);
    for (int channel = 0; channel < CHANNELS; channel++)
        CHECK(fcntl(channels[channel][RECEIVER], F_SETFL, O_NONBLOCK) == 0);
}

struct buffers {
    int count;
    struct span spans[MOST_PARTS];
    struct iovec parts[MOST_PARTS];
};

static struct buffers pick_buffers(void) {
    struct buffers buffers = {.count = ONE_OF(1, 1, 2, MOST_PARTS)};
    for (int i = 0; i < buffers.count; i++) {
        struct span span = pick_span();
        span.len /= buffers.count;
        buffers.spans[i] = span, buffers.parts[i] = (struct iovec){arena + span.offset, span.len};
    }
    return buffers;
}

static bool all_are(bool (*quality)(struct span), const struct buffers *buffers) {
    for (int i = 0; i < buffers->count; i++)
        if (!quality(buffers->spans[i])) return false;
    return true;
}

static void print_buffers(const struct buffers *buffers) {
    for (int i = 0; i < buffers->count; i++) printf(" %#zx+%zu", buffers->spans[i].offset, buffers->spans[i].len);
}

/* Shows the pages that an input call was given. If it could have met a fault, the bytes beyond the count
 * that it returned are unspecified, and are overwritten first. */
static void show_input(const struct buffers *buffers, long result) {
    size_t counted = result < 0 ? 0 : result;
    bool sound = all_are(writable, buffers);
    for (int i = 0; i < buffers->count && !sound; i++) {
        struct span span = buffers->spans[i];
        size_t kept = counted < span.len ? counted : span.len;
        attempt(store_public_1, (struct span){span.offset + kept, span.len - kept});
        counted -= kept;
    }
    for (int i = 0; i < buffers->count; i++) {
        struct span span = buffers->spans[i];
        show_pages(span.offset / PAGE, (span.offset % PAGE + span.len) / PAGE + 1);
    }
}

static long plain_input(int fd, const struct buffers *to) {
    printf(to->count == 1 ? " read" : " readv");
    return to->count == 1 ? read(fd, to->parts->iov_base, to->parts->iov_len) : readv(fd, to->parts, to->count);
}

static long plain_output(int fd, const struct buffers *from) {
    printf(from->count == 1 ? " write" : " writev");
    if (from->count == 1) return write(fd, from->parts->iov_base, from->parts->iov_len);
    return writev(fd, from->parts, from->count);
}

static void use_file(void) {
    static uint8_t contents[4 * LONGEST];
    struct buffers buffers = pick_buffers();
    const struct iovec *parts = buffers.parts;
    bool input = below(2), positioned = below(2), single = buffers.count == 1;
    /* Input may meet the end of the file. Output never extends it. */
    size_t offset = below(input ? sizeof contents : sizeof contents - LONGEST);
    int fd = unmapped_file;
    long result;
    printf("file at %#zx", offset), print_buffers(&buffers);
    if (!positioned) {
        lseek(fd, offset, SEEK_SET);
        result = input ? plain_input(fd, &buffers) : plain_output(fd, &buffers);
    } else if (input) {
        printf(single ? " pread" : " preadv");
        result = single ? pread(fd, parts->iov_base, parts->iov_len, offset) : preadv(fd, parts, buffers.count, offset);
    } else {
        printf(single ? " pwrite" : " pwritev");
        result = single ? pwrite(fd, parts->iov_base, parts->iov_len, offset) : pwritev(fd, parts, buffers.count, offset);
    }
    report(result);
    if (input) show_input(&buffers, result);
    else CHECK(pread(fd, contents, LONGEST, offset) == LONGEST), show("file holds", contents, LONGEST);
}

static long send_from(int channel, struct buffers *from) {
    int fd = channels[channel][SENDER];
    if (channel == PIPE || below(2)) return plain_output(fd, from);
    printf(from->count == 1 ? " send" : " sendmsg");
    if (from->count == 1) return send(fd, from->parts->iov_base, from->parts->iov_len, 0);
    return sendmsg(fd, &(struct msghdr){.msg_iov = from->parts, .msg_iovlen = from->count}, 0);
}

static long receive_into(int channel, struct buffers *to) {
    int fd = channels[channel][RECEIVER], flags = ONE_OF(0, MSG_PEEK, MSG_TRUNC, MSG_PEEK | MSG_TRUNC);
    if (channel == PIPE || below(4) == 0) return plain_input(fd, to);
    printf(to->count == 1 ? " recv flags %#x" : " recvmsg flags %#x", flags);
    if (to->count == 1) return recv(fd, to->parts->iov_base, to->parts->iov_len, flags);
    struct msghdr message = {.msg_iov = to->parts, .msg_iovlen = to->count};
    long result = recvmsg(fd, &message, flags);
    if (result >= 0) printf(" giving flags %#x", message.msg_flags);
    return result;
}

/* Loopback may deliver after the sender's call has returned. */
static void await_delivery(int fd, long len) {
    for (int arrived = -1; arrived < len;) {
        CHECK(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) == 1);
        CHECK(ioctl(fd, FIONREAD, &arrived) == 0);
    }
}

/* Sends once, receives twice, and leaves the channel empty. */
static void use_channel(void) {
    static uint8_t rest[LONGEST];
    int channel = below(CHANNELS), receiver = channels[channel][RECEIVER];
    struct buffers from = pick_buffers();
    /* How much TCP takes before a fault depends on when earlier data was acknowledged. */
    if (channel == TCP && !all_are(readable, &from)) return;
    /* Not every call sends an empty datagram, so it would be unclear whether to wait for one. */
    if (channel == UDP && from.spans->len == 0) return;
    printf("%s", channel_names[channel]), print_buffers(&from);
    long sent = report(send_from(channel, &from));
    if (sent > 0 && channel >= TCP) await_delivery(receiver, sent);
    for (int i = 0; i < 2; i++) {
        struct buffers to = pick_buffers();
        printf("%s", channel_names[channel]), print_buffers(&to);
        show_input(&to, report(receive_into(channel, &to)));
    }
    for (long len; (len = read(receiver, rest, sizeof rest)) >= 0;) printf("%ld left", len), show("", rest, len);
}
