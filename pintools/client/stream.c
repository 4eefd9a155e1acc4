/* Per-thread record buffers, and the turn that orders them.
 *
 * The threads of a process take turns: only one runs program code at a time, and it sends its
 * buffer before the next starts. So the stream has the order of execution, however they synchronise. */
#include "client.h"
#include <errno.h>
#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>

#define MIN_SHELVED_BYTES 16384
/* Kept free by everything else, so that a fault's record shares a message with its run. */
#define FAULT_WORDS 2
/* A holder that was killed never passes the turn on. */
#define SECONDS_UNTIL_TURN_IS_TAKEN 5

int stream_fd;
static uint process, next_ticket, now_serving;
static bool has_had_threads, has_a_thread;

uint stream_process(void) { return process; }

void stream_start_process(void) {
    process = raw_syscall(SYS_getpid, 0, 0, 0, 0);
    next_ticket = now_serving = 0;
    has_had_threads = false;
}

static long free_words(const struct thread *thread) {
    return thread->buffer + MESSAGE_WORDS - FAULT_WORDS - thread->slots->cursor;
}

/* Without the turn, and between steps, there is no room, which sends the next block to stream_make_room. */
void stream_update_room(struct thread *thread) {
    thread->slots->room = ROOM_BIAS + (thread->has_turn && !thread->stepping ? free_words(thread) * 8 : 0);
}

void stream_send(const uint64 *words, long bytes) {
    int slot = bytes >= MIN_SHELVED_BYTES ? shelf_put(words, bytes) : -1;
    uint64 ticket[] = {0, slot, bytes / 8};
    if (slot >= 0) words = ticket, bytes = sizeof ticket;
    long sent;
    struct iovec part = {(void *)words, bytes};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    do sent = raw_syscall(SYS_sendmsg, stream_fd, (long)&message, MSG_NOSIGNAL, 0);
    while (sent == -EINTR);
    if (sent != bytes) raw_syscall(SYS_exit_group, 125, 0, 0, 0); /* the reader is gone */
}

void stream_flush(struct thread *thread) {
    writes_flush(thread);
    long bytes = (thread->slots->cursor - thread->buffer) * 8;
    if (bytes == 8) return;
    stream_send(thread->buffer, bytes);
    thread->slots->cursor = thread->buffer + 1;
    stream_update_room(thread);
}

static void pass_turn(uint ticket) {
    __atomic_compare_exchange_n(&now_serving, &(uint){ticket}, ticket + 1, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&next_ticket, __ATOMIC_SEQ_CST) != ticket + 1)
        raw_syscall(SYS_futex, (long)&now_serving, FUTEX_WAKE_PRIVATE, INT_MAX, 0);
}

static void take_turn(void *context, struct thread *thread) {
    thread->ticket = __atomic_fetch_add(&next_ticket, 1, __ATOMIC_SEQ_CST);
    for (;;) {
        uint serving = __atomic_load_n(&now_serving, __ATOMIC_SEQ_CST);
        if ((int)(thread->ticket - serving) <= 0) break;
        struct timespec patience = {SECONDS_UNTIL_TURN_IS_TAKEN, 0};
        dr_mark_safe_to_suspend(context, true); /* fork and exit suspend every other thread */
        long result =
            raw_syscall(SYS_futex, (long)&now_serving, FUTEX_WAIT_PRIVATE, serving, (long)&patience);
        dr_mark_safe_to_suspend(context, false);
        if (result == -ETIMEDOUT) pass_turn(serving);
    }
    thread->has_turn = true;
    stream_update_room(thread);
}

/* Sends what the thread has recorded, and lets another one run. */
void stream_yield(struct thread *thread) {
    stream_flush(thread);
    if (thread->has_turn) pass_turn(thread->ticket);
    thread->has_turn = false;
    stream_update_room(thread);
}

void stream_make_room(void *context, struct thread *thread) {
    if (thread->has_turn) stream_yield(thread);
    take_turn(context, thread);
}

/* For records that other threads may rely on before this one has its next turn. */
void stream_publish(struct thread *thread) {
    if (has_had_threads || !thread->has_turn) stream_flush(thread);
}

void emit(struct thread *thread, enum record_kind kind, const uint64 *words, size_t count, const void *tail,
          size_t tail_bytes) {
    long total = 1 + count + (tail_bytes + 7) / 8;
    if (total > free_words(thread) + (kind == RECORD_FAULT ? FAULT_WORDS : 0)) stream_flush(thread);
    uint64 *record = thread->slots->cursor;
    record[total - 1] = 0;
    record[0] = RECORD_FLAG | (uint64)total << 8 | kind;
    memcpy(record + 1, words, count * 8);
    memcpy(record + 1 + count, tail, tail_bytes);
    thread->slots->cursor += total;
    stream_update_room(thread);
}

void stream_open(void *context, struct thread *thread) {
    has_had_threads |= has_a_thread;
    has_a_thread = true;
    thread->buffer = dr_thread_alloc(context, MESSAGE_WORDS * 8);
    stream_name_thread(thread);
    thread->slots->cursor = thread->buffer + 1;
    stream_update_room(thread);
}

/* A message starts with the ids of its process and its thread. */
void stream_name_thread(struct thread *thread) {
    thread->buffer[0] = (uint64)raw_syscall(SYS_gettid, 0, 0, 0, 0) << 32 | process;
    thread->system_process = raw_syscall(SYS_getpid, 0, 0, 0, 0);
}

void stream_close(void *context, struct thread *thread) {
    stream_yield(thread);
    dr_thread_free(context, thread->buffer, MESSAGE_WORDS * 8);
}
