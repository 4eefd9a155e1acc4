/* Reports the 16-byte blocks that each store touches, as they were before it and after it.
 *
 * A call before each store copies its blocks. They are read again at the next store, or when the
 * thread's records are sent, and nothing else can have written them by then. The reports travel in
 * messages of their own, because a run's record is still being filled while its stores execute. */
#include "client.h"

#define BLOCK_BYTES 16ul
#define PAGE_BYTES 4096ul
#define MESSAGE_HEADER_WORDS 2
#define ENTRY_HEADER_WORDS 4
/* The legacy area, the header, and the upper halves of the ymm registers. */
#define XSAVE_BYTES 832
#define DIRECTION_FLAG 0x400

/* What is known about a store when its block is built. It fits in a register. */
union form {
    struct {
        int displacement;
        ushort bytes;
        byte scale;
        bool uses_fs : 1, uses_gs : 1, has_short_address : 1, index_counts_bits : 1;
    };
    uint64 word;
};

struct writes {
    /* The store that has been copied, but not read again. It is empty if there is none. */
    uint64 start, end, instruction, position;
    byte *before;
    size_t before_capacity;
    uint64 readable_pages[16]; /* forgotten at every system call */
    uint64 used, message[MESSAGE_WORDS];
};

bool reports_writes;

static uint64 round_down(uint64 address, uint64 unit) { return address & -unit; }
static uint64 round_up(uint64 address, uint64 unit) { return (address + unit - 1) & -unit; }

static void copy_blocks(void *to, const void *from, size_t bytes) {
    for (size_t word = 0; word < bytes / 8; word++) ((uint64 *)to)[word] = ((volatile uint64 *)from)[word];
}

static bool is_readable(struct writes *writes, uint64 page) {
    uint64 *known = &writes->readable_pages[page / PAGE_BYTES % COUNT(writes->readable_pages)];
    byte probe;
    if (*known != page + 1 && dr_safe_read((void *)page, 1, &probe, NULL)) *known = page + 1;
    return *known == page + 1;
}

static void send_entries(struct thread *thread) {
    struct writes *writes = thread->writes;
    if (writes->used == MESSAGE_HEADER_WORDS) return;
    writes->message[0] = thread->buffer[0];
    writes->message[1] = RECORD_FLAG | (writes->used - 1) << 8 | RECORD_WRITES;
    stream_send(writes->message, writes->used * 8);
    writes->used = MESSAGE_HEADER_WORDS;
}

static void finish_store(struct thread *thread) {
    struct writes *writes = thread->writes;
    const byte *before = writes->before;
    for (uint64 start = writes->start, end; start < writes->end; start = end) {
        end = round_down(start, BLOCK_BYTES) + PAGE_BYTES;
        if (end > writes->end) end = writes->end;
        uint64 first = round_down(start, BLOCK_BYTES), bytes = round_up(end, BLOCK_BYTES) - first;
        uint64 words = ENTRY_HEADER_WORDS + 2 * bytes / 8;
        if (writes->used + words > MESSAGE_WORDS) send_entries(thread);
        uint64 *entry = writes->message + writes->used;
        entry[0] = writes->position, entry[1] = writes->instruction, entry[2] = start, entry[3] = end - start;
        copy_blocks(entry + ENTRY_HEADER_WORDS, before, bytes);
        copy_blocks(entry + ENTRY_HEADER_WORDS + bytes / 8, (void *)first, bytes);
        writes->used += words;
        before += bytes;
    }
    writes->end = writes->start;
}

/* A store that will fault, or a masked one, may reach beyond the memory that exists. */
static void start_store(struct thread *thread, uint64 instruction, uint64 start, uint64 bytes, bool uses_gs) {
    struct writes *writes = thread->writes;
    finish_store(thread);
    uint64 readable = round_down(start, PAGE_BYTES), end = start + bytes < start ? UINT64_MAX : start + bytes;
    while (readable < end && is_readable(writes, readable)) readable += PAGE_BYTES;
    if (end > readable) end = readable;
    if (end <= start) return;

    uint64 first = round_down(start, BLOCK_BYTES), span = round_up(end, BLOCK_BYTES) - first;
    if (span > writes->before_capacity) {
        dr_global_free(writes->before, writes->before_capacity);
        writes->before = dr_global_alloc(writes->before_capacity = span);
    }
    copy_blocks(writes->before, (void *)first, span);
    writes->start = start, writes->end = end, writes->instruction = instruction;
    writes->position = (uint64)uses_gs << 32 | (thread->slots->cursor - thread->buffer);
}

static void before_store(uint64 instruction, uint64 form_word, uint64 base, uint64 index) {
    union form form = {.word = form_word};
    if (form.index_counts_bits) {
        int unused_bits = 64 - 8 * form.bytes;
        index = round_down((int64)(index << unused_bits) >> unused_bits >> 3, form.bytes);
    }
    uint64 address = base + index * form.scale + form.displacement;
    if (form.has_short_address) address = (uint)address;
    if (form.uses_fs || form.uses_gs) address += machine_segment_base(form.uses_gs ? DR_SEG_GS : DR_SEG_FS);
    start_store(thread_of(dr_get_current_drcontext()), instruction, address, form.bytes, form.uses_gs);
}

static void before_string_store(uint64 instruction, uint64 element) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_INTEGER | DR_MC_CONTROL};
    dr_get_mcontext(context, &state);
    uint64 bytes = state.xcx > UINT64_MAX / element ? UINT64_MAX : state.xcx * element;
    uint64 start = state.xflags & DIRECTION_FLAG ? state.xdi + element - bytes : state.xdi;
    start_store(thread_of(context), instruction, start, bytes, false);
}

static opnd_t whole_register(reg_id_t reg) {
    return reg_is_gpr(reg) ? opnd_create_reg(reg_to_pointer_sized(reg)) : OPND_CREATE_INTPTR(0);
}

static void insert_call(void *context, instrlist_t *block, instr_t *store, opnd_t target) {
    opnd_t instruction = OPND_CREATE_INTPTR(instr_get_app_pc(store));
    int opcode = instr_get_opcode(store);
    union form form = {.word = 0};
    form.bytes = opnd_get_size(target) == OPSZ_xsave ? XSAVE_BYTES : opnd_size_in_bytes(opnd_get_size(target));
    if (form.bytes == 0) return;
    if (instr_is_rep_string_op(store)) {
        dr_insert_clean_call_ex(context, block, store, before_string_store, DR_CLEANCALL_READS_APP_CONTEXT, 2,
                                instruction, OPND_CREATE_INTPTR(form.bytes));
        return;
    }
    form.uses_fs = opnd_get_segment(target) == DR_SEG_FS;
    form.uses_gs = opnd_get_segment(target) == DR_SEG_GS;
    reg_id_t index = DR_REG_NULL;
    opnd_t base;
    if (opnd_is_base_disp(target)) {
        base = whole_register(opnd_get_base(target));
        index = opnd_get_index(target);
        form.displacement = opnd_get_disp(target);
        form.scale = opnd_get_scale(target);
        form.has_short_address = reg_is_32bit(opnd_get_base(target)) || reg_is_32bit(index);
    } else {
        base = OPND_CREATE_INTPTR(opnd_get_addr(target));
    }
    if ((opcode == OP_bts || opcode == OP_btr || opcode == OP_btc) && opnd_is_reg(instr_get_src(store, 0)) &&
        index == DR_REG_NULL) {
        index = opnd_get_reg(instr_get_src(store, 0));
        form.index_counts_bits = true, form.scale = 1;
    }
    /* The callee uses no vector register, and the smallest `before` holds any store but a string. */
    dr_insert_clean_call_ex(context, block, store, before_store, DR_CLEANCALL_NOSAVE_XMM, 4, instruction,
                            OPND_CREATE_INTPTR(form.word), base, whole_register(index));
}

/* Call this once the block claims its run, whose end tells the reader where the stores belong. */
void writes_instrument(void *context, instrlist_t *block) {
    if (!reports_writes) return;
    for (instr_t *next = instrlist_first_app(block); next; next = instr_get_next_app(next))
        for (int i = 0; i < instr_num_dsts(next); i++)
            if (opnd_is_memory_reference(instr_get_dst(next, i)))
                insert_call(context, block, next, instr_get_dst(next, i));
}

void writes_flush(struct thread *thread) {
    if (!thread->writes) return;
    finish_store(thread);
    send_entries(thread);
    memset(thread->writes->readable_pages, 0, sizeof thread->writes->readable_pages);
}

/* Call this before the tracer itself writes the program's memory. A store that faulted and changed
 * nothing is dropped. */
void writes_settle(struct thread *thread, app_pc faulted) {
    struct writes *writes = thread->writes;
    if (!writes) return;
    uint64 first = round_down(writes->start, BLOCK_BYTES), span = round_up(writes->end, BLOCK_BYTES) - first;
    bool wrote = writes->instruction != (uint64)faulted;
    for (uint64 i = 0; writes->start < writes->end && i < span && !wrote; i++)
        wrote = writes->before[i] != ((byte *)first)[i];
    if (!wrote) writes->end = writes->start;
    finish_store(thread);
}

void writes_open(struct thread *thread) {
    if (!reports_writes) return;
    struct writes *writes = thread->writes = dr_global_alloc(sizeof *writes);
    memset(writes, 0, offsetof(struct writes, message));
    writes->used = MESSAGE_HEADER_WORDS;
    writes->before = dr_global_alloc(writes->before_capacity = PAGE_BYTES);
}

void writes_close(struct thread *thread) {
    if (!thread->writes) return;
    dr_global_free(thread->writes->before, thread->writes->before_capacity);
    dr_global_free(thread->writes, sizeof *thread->writes);
}
