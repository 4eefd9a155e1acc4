/* Serves Valgrind's client requests, with which tests of constant time mark their secrets.
 *
 * A request is four rotations of rdi that cancel out, and then `xchg rbx, rbx`. rax points at its code and arguments,
 * and rdx holds its result, which stays as it is where no tool answers. The codes are those of Valgrind's headers. */
#include "client.h"

enum code {
    RUNNING_ON_VALGRIND = 0x1001,
    COUNT_ERRORS = 0x1201,
    CHANGE_ERR_DISABLEMENT = 0x1801,
    MAKE_MEM_NOACCESS = 'M' << 24 | 'C' << 16,
    MAKE_MEM_UNDEFINED,
    MAKE_MEM_DEFINED,
    CHECK_MEM_IS_DEFINED = MAKE_MEM_NOACCESS + 5,
    GET_VBITS = MAKE_MEM_NOACCESS + 8,
    SET_VBITS,
    MAKE_MEM_DEFINED_IF_ADDRESSABLE = MAKE_MEM_NOACCESS + 11,
};

/* What the reader is told or asked. */
enum topic { MAKE_SECRET, MAKE_PUBLIC, SET_BITS, GET_BITS, EXPECT_PUBLIC, COUNT_LEAKS, HIDE_LEAKS, SHOW_LEAKS };

#define NO_SLOT UINT64_MAX
#define MOST_TRIES 1000
#define PIECE_BYTES 4096
/* The results of the requests that copy bits. */
#define COPIED 1
#define NOT_ADDRESSABLE 3

bool answers_as_memcheck;

static bool is_request(instr_t *instruction) {
    static const byte pattern[] = "\x48\xc1\xc7\x03\x48\xc1\xc7\x0d\x48\xc1\xc7\x3d\x48\xc1\xc7\x33\x48\x87\xdb";
    byte code[sizeof pattern - 1];
    if (instr_get_opcode(instruction) != OP_xchg ||
        !dr_safe_read(instr_get_app_pc(instruction) + 3 - sizeof code, sizeof code, code, NULL))
        return false;
    for (size_t i = 0; i < sizeof code; i++)
        if (code[i] != pattern[i]) return false;
    return true;
}

static void tell(struct thread *thread, enum topic topic, uint64 address, uint64 length) {
    EMIT(thread, RECORD_REQUEST, NULL, 0, topic, NO_SLOT, address, length);
}

/* Waits for the answer: a word, and then any bits. Leaves `result` alone if the reader cannot be reached. */
static bool ask(struct thread *thread, enum topic topic, uint64 address, uint64 length, reg_t *result, byte *bits) {
    int slot = shelf_take();
    /* The reader may be behind, with every slot waiting for it. */
    for (int tries = 1; slot < 0 && tries < MOST_TRIES; tries++) slot = shelf_take();
    if (slot < 0) return false;
    EMIT(thread, RECORD_REQUEST, NULL, 0, topic, slot, address, length);
    stream_flush(thread);
    const uint64 *answer = shelf_await(slot);
    *result = answer[0];
    if (bits) memcpy(bits, answer + 1, length);
    shelf_release(slot);
    return true;
}

static void copy_bits(struct thread *thread, enum code code, uint64 address, byte *buffer, uint64 length, reg_t *result) {
    byte bits[PIECE_BYTES];
    for (uint64 done = 0; done < length; done += PIECE_BYTES) {
        uint64 piece = length - done < PIECE_BYTES ? length - done : PIECE_BYTES;
        bool is_copied = dr_safe_read((void *)(address + done), piece, bits, NULL);
        if (is_copied && code == GET_VBITS) {
            if (!ask(thread, GET_BITS, address + done, piece, result, bits)) return;
            is_copied = dr_safe_write(buffer + done, piece, bits, NULL);
            tell(thread, MAKE_PUBLIC, (uint64)buffer + done, piece);
        } else if (is_copied && (is_copied = dr_safe_read(buffer + done, piece, bits, NULL))) {
            EMIT(thread, RECORD_REQUEST, bits, piece, SET_BITS, NO_SLOT, address + done, piece);
        }
        if (!is_copied) {
            *result = NOT_ADDRESSABLE;
            return;
        }
    }
    *result = COPIED;
}

static void serve(void) {
    void *context = dr_get_current_drcontext();
    struct thread *thread = thread_of(context);
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_INTEGER};
    dr_get_mcontext(context, &state);
    uint64 words[4];
    if (!dr_safe_read((void *)state.xax, sizeof words, words, NULL)) return;
    const uint64 code = words[0], address = words[1], length = words[2];
    bool is_public = code == MAKE_MEM_DEFINED || code == MAKE_MEM_DEFINED_IF_ADDRESSABLE;
    if (code == MAKE_MEM_UNDEFINED || is_public) tell(thread, is_public ? MAKE_PUBLIC : MAKE_SECRET, address, length);
    if (!answers_as_memcheck) return;
    if (code == MAKE_MEM_UNDEFINED || code == MAKE_MEM_NOACCESS || is_public) state.xdx = -1;
    if (code == RUNNING_ON_VALGRIND) state.xdx = 1;
    if (code == CHECK_MEM_IS_DEFINED) ask(thread, EXPECT_PUBLIC, address, length, &state.xdx, NULL);
    if (code == COUNT_ERRORS) ask(thread, COUNT_LEAKS, 0, 0, &state.xdx, NULL);
    if (code == CHANGE_ERR_DISABLEMENT) tell(thread, (int64)words[1] > 0 ? HIDE_LEAKS : SHOW_LEAKS, 0, 0);
    if (code == GET_VBITS || code == SET_VBITS) copy_bits(thread, code, address, (byte *)words[2], words[3], &state.xdx);
    dr_set_mcontext(context, &state);
}

/* A record follows the whole run in which it is sent, so a request must be the last of its block. */
void requests_end_block(void *context, instrlist_t *block) {
    instr_t *request = instrlist_first_app(block);
    while (request && !is_request(request)) request = instr_get_next_app(request);
    for (instr_t *next; request && (next = instr_get_next(request));) {
        instrlist_remove(block, next);
        instr_destroy(context, next);
    }
}

void requests_instrument(void *context, instrlist_t *block) {
    if (is_request(instrlist_last_app(block)))
        dr_insert_clean_call_ex(context, block, NULL, serve,
                                DR_CLEANCALL_READS_APP_CONTEXT | DR_CLEANCALL_WRITES_APP_CONTEXT, 0);
}
