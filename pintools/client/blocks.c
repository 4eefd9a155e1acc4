/* Instruments each block to record its id and the registers from which its addresses follow.
 *
 * A register is captured before the first instruction that needs it, and again only once it has
 * changed. The inserted code leaves the flags alone and has restored every register by the time a
 * program instruction runs, so a fault needs no repair. */
#include "client.h"

#define GPR(name) (1ull << (DR_REG_##name - DR_REG_RAX))
#define GPR_COUNT 16
#define FS_BASE_BIT 16
#define GS_BASE_BIT 17
#define FIRST_VECTOR_BIT 32
#define VECTOR_COUNT 16
#define VECTOR_WORDS 4
#define MAX_INSTRUCTION_BYTES 15

#define REG opnd_create_reg
#define INSERT(instruction) instrlist_meta_preinsert(block, where, instruction)

struct capture {
    instr_t *before; /* NULL for the block's end */
    uint64 registers;
};

struct plan {
    struct capture captures[MAX_INSTRUCTIONS + 1];
    uint capture_count, run_words, code_bytes;
    /* The definition's tail: a word for each capture, then the code. */
    uint64 tail[MAX_INSTRUCTIONS + 1 + (MAX_INSTRUCTIONS * MAX_INSTRUCTION_BYTES + 7) / 8];
};

static uint next_block_id;

static uint64 register_bit(reg_id_t reg) {
    if (reg_is_gpr(reg)) return 1ull << (reg_to_pointer_sized(reg) - DR_REG_RAX);
    if (reg == DR_SEG_FS) return 1ull << FS_BASE_BIT;
    if (reg == DR_SEG_GS) return 1ull << GS_BASE_BIT;
    if (reg >= DR_REG_XMM0 && reg <= DR_REG_XMM15) return 1ull << (FIRST_VECTOR_BIT + reg - DR_REG_XMM0);
    if (reg >= DR_REG_YMM0 && reg <= DR_REG_YMM15) return 1ull << (FIRST_VECTOR_BIT + reg - DR_REG_YMM0);
    return 0;
}

static uint64 address_registers(opnd_t operand) {
    if (!opnd_is_memory_reference(operand)) return 0;
    uint64 registers = register_bit(opnd_get_segment(operand));
    if (opnd_is_base_disp(operand))
        registers |= register_bit(opnd_get_base(operand)) | register_bit(opnd_get_index(operand));
    return registers;
}

static uint64 needed_registers(instr_t *instruction) {
    int opcode = instr_get_opcode(instruction);
    if (opcode == OP_lea) return 0;
    uint64 registers = 0;
    for (int i = 0; i < instr_num_srcs(instruction); i++)
        registers |= address_registers(instr_get_src(instruction, i));
    for (int i = 0; i < instr_num_dsts(instruction); i++)
        registers |= address_registers(instr_get_dst(instruction, i));
    /* Padding is common, and only the markers of tacit.h mean their operand. */
    if (opcode == OP_nop_modrm) return registers == (GPR(RDI) | GPR(RSI)) ? registers : 0;
    if (instr_is_rep_string_op(instruction)) registers |= GPR(RCX);
    if (opcode == OP_enter) registers |= GPR(RBP);
    if (opcode == OP_xsave32 || opcode == OP_xsave64 || opcode == OP_xsavec32 || opcode == OP_xsavec64 ||
        opcode == OP_xsaveopt32 || opcode == OP_xsaveopt64 || opcode == OP_xrstor32 || opcode == OP_xrstor64)
        registers |= GPR(RAX);
    if (registers && (opcode == OP_bt || opcode == OP_bts || opcode == OP_btr || opcode == OP_btc))
        for (int i = 0; i < instr_num_srcs(instruction); i++) /* the bit offset moves the address */
            if (opnd_is_reg(instr_get_src(instruction, i)))
                registers |= register_bit(opnd_get_reg(instr_get_src(instruction, i)));
    if (instr_is_return(instruction)) registers |= GPR(RAX);
    return registers;
}

/* Whether the instruction changes rsp by an amount that the reader can tell from its code. */
static bool steps_stack(instr_t *instruction) {
    int opcode = instr_get_opcode(instruction);
    if (opcode == OP_push || opcode == OP_push_imm) return true;
    if (opcode != OP_pop && opcode != OP_add && opcode != OP_sub) return false;
    opnd_t target = instr_get_dst(instruction, 0);
    if (opcode == OP_pop) return !opnd_uses_reg(target, DR_REG_RSP);
    return opnd_same(target, REG(DR_REG_RSP)) && opnd_is_immed_int(instr_get_src(instruction, 0));
}

/* The general registers whose value after the instruction still follows from their capture. */
static uint64 surviving(instr_t *instruction, uint64 captured) {
    uint64 kept = steps_stack(instruction) ? captured & GPR(RSP) : 0;
    for (int bit = 0; bit < GPR_COUNT; bit++)
        if (captured >> bit & 1 && !instr_writes_to_reg(instruction, DR_REG_RAX + bit, DR_QUERY_INCLUDE_ALL))
            kept |= 1ull << bit;
    return kept;
}

static void plan_capture(struct plan *plan, instr_t *before, uint64 registers) {
    if (!registers) return;
    plan->tail[plan->capture_count] = registers << 16 | plan->code_bytes;
    plan->captures[plan->capture_count++] = (struct capture){before, registers};
    for (int bit = 0; bit < FIRST_VECTOR_BIT + VECTOR_COUNT; bit++)
        if (registers >> bit & 1) plan->run_words += bit < FIRST_VECTOR_BIT ? 1 : VECTOR_WORDS;
}

static void plan_block(void *context, instrlist_t *block, app_pc start, struct plan *plan) {
    plan->capture_count = plan->code_bytes = 0;
    plan->run_words = 1;
    /* The reader may want a function's first arguments. */
    uint64 captured = 0, wanted = may_start_function(start) ? GPR(RDI) | GPR(RSI) : 0;
    if (reports_writes) wanted |= GPR(RSP);
    for (instr_t *next = instrlist_first_app(block); next; next = instr_get_next_app(next)) {
        uint64 needed = needed_registers(next);
        plan_capture(plan, next, (wanted | needed) & ~captured);
        captured = surviving(next, captured | wanted | needed);
        /* Only the registers afterwards tell how far a repeated instruction went, and which way. */
        wanted = instr_is_rep_string_op(next) ? needed & (GPR(RCX) | GPR(RSI) | GPR(RDI)) : 0;
        plan->code_bytes += instr_length(context, next);
    }
    plan_capture(plan, NULL, wanted);
}

static reg_id_t register_outside(uint64 registers) {
    return DR_REG_RAX + __builtin_ctzll(~(registers | GPR(RSP)));
}

/* The record was claimed at the block's entry, so `offset` counts back from the cursor. */
static int insert_capture(void *context, instrlist_t *block, const struct capture *capture, int offset) {
    instr_t *where = capture->before;
    reg_id_t cursor = register_outside(capture->registers);
    INSERT(INSTR_CREATE_mov_st(context, SLOT(spill), REG(cursor)));
    INSERT(INSTR_CREATE_mov_ld(context, REG(cursor), SLOT(cursor)));
    for (int bit = 0; bit < FIRST_VECTOR_BIT + VECTOR_COUNT; bit++) {
        if (!(capture->registers >> bit & 1)) continue;
        if (bit < GPR_COUNT) {
            INSERT(INSTR_CREATE_mov_st(context, OPND_CREATE_MEM64(cursor, offset), REG(DR_REG_RAX + bit)));
        } else if (bit < FIRST_VECTOR_BIT) {
            reg_id_t base = register_outside(register_bit(cursor));
            INSERT(INSTR_CREATE_mov_st(context, SLOT(second_spill), REG(base)));
            dr_insert_get_seg_base(context, block, where, bit == FS_BASE_BIT ? DR_SEG_FS : DR_SEG_GS, base);
            INSERT(INSTR_CREATE_mov_st(context, OPND_CREATE_MEM64(cursor, offset), REG(base)));
            INSERT(INSTR_CREATE_mov_ld(context, REG(base), SLOT(second_spill)));
        } else {
            opnd_t slot = opnd_create_base_disp(cursor, DR_REG_NULL, 0, offset, OPSZ_32);
            INSERT(INSTR_CREATE_vmovdqu(context, slot, REG(DR_REG_YMM0 + bit - FIRST_VECTOR_BIT)));
        }
        offset += bit < FIRST_VECTOR_BIT ? 8 : VECTOR_WORDS * 8;
    }
    INSERT(INSTR_CREATE_mov_ld(context, REG(cursor), SLOT(spill)));
    return offset;
}

/* Restarts the block, because a signal that lands in a clean call waits for the next cache exit. */
static void make_room_and_restart(app_pc start, int run_bytes) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_ALL};
    dr_get_mcontext(context, &state);
    announce_stack_once(thread_of(context), state.xsp);
    stream_make_room(context, thread_of(context));
    stepping_enter_block(thread_of(context), run_bytes);
    state.pc = start;
    dr_redirect_execution(&state);
}

/* Also writes the run's id, and the general registers in `first`, which are its first captures. */
static void insert_claim(void *context, instrlist_t *block, app_pc start, uint id, int bytes,
                         uint64 first) {
    instr_t *where = instrlist_first(block);
    instr_t *full = INSTR_CREATE_label(context), *claim = INSTR_CREATE_label(context);
    opnd_t rcx = REG(DR_REG_RCX);
    INSERT(INSTR_CREATE_mov_st(context, SLOT(spill), rcx));
    INSERT(INSTR_CREATE_mov_ld(context, rcx, SLOT(room)));
    INSERT(INSTR_CREATE_lea(context, rcx, OPND_CREATE_MEM_lea(DR_REG_RCX, DR_REG_NULL, 0, -bytes)));
    INSERT(INSTR_CREATE_mov_st(context, SLOT(room), rcx));
    INSERT(INSTR_CREATE_bswap(context, REG(DR_REG_ECX)));
    INSERT(INSTR_CREATE_movzx(context, REG(DR_REG_ECX), REG(DR_REG_CL)));
    INSERT(INSTR_CREATE_jecxz(context, opnd_create_instr(full)));
    INSERT(INSTR_CREATE_jmp(context, opnd_create_instr(claim)));
    INSERT(full);
    INSERT(INSTR_CREATE_mov_ld(context, rcx, SLOT(spill)));
    dr_insert_clean_call(context, block, where, make_room_and_restart, false, 2, OPND_CREATE_INTPTR(start),
                         OPND_CREATE_INT32(bytes));
    INSERT(claim);
    INSERT(INSTR_CREATE_mov_ld(context, rcx, SLOT(cursor)));
    INSERT(INSTR_CREATE_mov_st(context, OPND_CREATE_MEM64(DR_REG_RCX, 0), OPND_CREATE_INT32(id)));
    for (int offset = 8; first; first &= first - 1, offset += 8)
        INSERT(INSTR_CREATE_mov_st(context, OPND_CREATE_MEM64(DR_REG_RCX, offset),
                                   REG(DR_REG_RAX + __builtin_ctzll(first))));
    INSERT(INSTR_CREATE_lea(context, rcx, OPND_CREATE_MEM_lea(DR_REG_RCX, DR_REG_NULL, 0, bytes)));
    INSERT(INSTR_CREATE_mov_st(context, SLOT(cursor), rcx));
    INSERT(INSTR_CREATE_mov_ld(context, rcx, SLOT(spill)));
}

static uint define_block(struct thread *thread, app_pc start, struct plan *plan) {
    uint id = __atomic_fetch_add(&next_block_id, 1, __ATOMIC_RELAXED);
    if (id == 0) announce_module(thread, start); /* the loader, which no system call maps */
    memcpy(plan->tail + plan->capture_count, start, plan->code_bytes);
    EMIT(thread, RECORD_BLOCK, plan->tail, plan->capture_count * 8 + plan->code_bytes, id, (uint64)start,
         plan->capture_count, plan->code_bytes);
    stream_publish(thread);
    return id;
}

dr_emit_flags_t instrument_block(void *context, void *tag, instrlist_t *block, bool for_trace,
                                 bool translating) {
    (void)for_trace;
    if (!instrlist_first_app(block)) return DR_EMIT_DEFAULT;
    app_pc start = dr_fragment_app_pc(tag);
    struct plan *plan = dr_thread_alloc(context, sizeof *plan);
    plan_block(context, block, start, plan);
    if (!translating) note_successors(context, instrlist_last_app(block));
    /* To translate a fault, DynamoRIO builds the block again, and needs only the same layout. */
    uint id = translating ? 0 : define_block(thread_of(context), start, plan);

    /* The claim has the cursor in rcx, so it can make most first captures on the way. */
    bool starts_with_capture = plan->capture_count && plan->captures[0].before == instrlist_first_app(block);
    uint64 first = starts_with_capture ? plan->captures[0].registers : 0;
    if (first & GPR(RCX) || first >> GPR_COUNT) first = 0;
    int offset = 8 - (int)plan->run_words * 8;
    for (uint64 rest = first; rest; rest &= rest - 1) offset += 8;
    for (uint i = first ? 1 : 0; i < plan->capture_count; i++)
        offset = insert_capture(context, block, &plan->captures[i], offset);
    insert_claim(context, block, start, id, plan->run_words * 8, first);
    dr_thread_free(context, plan, sizeof *plan);
    values_instrument(context, block);
    writes_instrument(context, block);

    for (instr_t *next, *instruction = instrlist_first_app(block); instruction; instruction = next) {
        next = instr_get_next_app(instruction);
        repeatable_adjust(context, block, instruction);
        machine_adjust(context, block, instruction);
    }
    return DR_EMIT_DEFAULT;
}
