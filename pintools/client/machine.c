/* Where the traced program's CPU differs from the one that DynamoRIO would give it: CPUID shows
 * only the features of one level, and the fs and gs bases can be set. */
#include "client.h"
#include "generated.h"

#define USER_ADDRESS_LIMIT ((1ull << 47) - 4096)

/* The first row that matches applies. A leaf without one reads as zero. */
static const struct allowance {
    uint first_leaf, last_leaf;
    int64 subleaf; /* negative for any */
    uint bits[4];
} levels[][ROWS_PER_LEVEL] = {ALLOWED_CPUID}, *allowed;

static int fs_base_offset, gs_base_offset; /* where DynamoRIO keeps the program's bases */
static uint64 inherited_gs_base;

/* The API has no way to set a segment's base, but the code that reads it gives its place away. */
static int find_base_offset(reg_id_t segment) {
    instrlist_t *list = instrlist_create(GLOBAL_DCONTEXT);
    dr_insert_get_seg_base(GLOBAL_DCONTEXT, list, NULL, segment, DR_REG_RAX);
    int offset = opnd_get_disp(instr_get_src(instrlist_first(list), 0));
    instrlist_clear_and_destroy(GLOBAL_DCONTEXT, list);
    return offset;
}

void machine_init(uint level) {
    allowed = levels[level % COUNT(levels)];
    fs_base_offset = find_base_offset(DR_SEG_FS);
    gs_base_offset = find_base_offset(DR_SEG_GS);
}

uint64 machine_segment_base(reg_id_t segment) {
    return *(uint64 *)segment_address(segment == DR_SEG_FS ? fs_base_offset : gs_base_offset);
}

bool machine_set_gs_base(uint64 base) {
    if (base >= USER_ADDRESS_LIMIT) return false;
    *(uint64 *)segment_address(gs_base_offset) = base;
    return true;
}

/* Linux lets a new thread inherit the gs base, where DynamoRIO would give it zero. */
void machine_before_clone(void) { inherited_gs_base = machine_segment_base(DR_SEG_GS); }
void machine_start_thread(void) { *(uint64 *)segment_address(gs_base_offset) = inherited_gs_base; }

static void before_cpuid(uint leaf, uint subleaf) {
    struct thread *thread = thread_of(dr_get_current_drcontext());
    thread->cpuid_leaf = leaf;
    thread->cpuid_subleaf = subleaf;
}

static const uint *allowed_bits(uint leaf, uint subleaf) {
    static const uint none[4];
    for (const struct allowance *row = allowed; row < allowed + ROWS_PER_LEVEL; row++)
        if (row->first_leaf <= leaf && leaf <= row->last_leaf && (row->subleaf < 0 || row->subleaf == subleaf))
            return row->bits;
    return none;
}

static void after_cpuid(void) {
    void *context = dr_get_current_drcontext();
    const uint *bits = allowed_bits(thread_of(context)->cpuid_leaf, thread_of(context)->cpuid_subleaf);
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_INTEGER};
    dr_get_mcontext(context, &state);
    state.xax &= bits[0];
    state.xbx &= bits[1];
    state.xcx &= bits[2];
    state.xdx &= bits[3];
    dr_set_mcontext(context, &state);
}

static void replace(void *context, instrlist_t *block, instr_t *instruction, instr_t *emulation) {
    instrlist_meta_preinsert(block, instruction, emulation);
    instr_t *nop = INSTR_XL8(INSTR_CREATE_nop(context), instr_get_app_pc(instruction));
    instrlist_replace(block, instruction, nop);
    instr_destroy(context, instruction);
}

/* DynamoRIO would add its own gs base to `gs:[rip + offset]`, where the masks of globals are. The
 * program's is added now, which suits a program that sets it once. */
static bool add_gs_base(opnd_t *operand) {
    if (!opnd_is_far_rel_addr(*operand) || opnd_get_segment(*operand) != DR_SEG_GS) return false;
    uint64 address = (uint64)opnd_get_addr(*operand) + machine_segment_base(DR_SEG_GS);
    *operand = opnd_create_rel_addr((void *)address, opnd_get_size(*operand));
    return true;
}

static void resolve_relative_gs(instr_t *instruction) {
    for (int i = 0; i < instr_num_srcs(instruction); i++) {
        opnd_t source = instr_get_src(instruction, i);
        if (add_gs_base(&source)) instr_set_src(instruction, i, source);
    }
    for (int i = 0; i < instr_num_dsts(instruction); i++) {
        opnd_t destination = instr_get_dst(instruction, i);
        if (add_gs_base(&destination)) instr_set_dst(instruction, i, destination);
    }
}

void machine_adjust(void *context, instrlist_t *block, instr_t *instruction) {
    resolve_relative_gs(instruction);
    int opcode = instr_get_opcode(instruction);
    bool sets_base = opcode == OP_wrfsbase || opcode == OP_wrgsbase;
    bool gets_base = opcode == OP_rdfsbase || opcode == OP_rdgsbase;
    bool is_fs = opcode == OP_wrfsbase || opcode == OP_rdfsbase;
    opnd_t base = segment_operand(is_fs ? fs_base_offset : gs_base_offset);
    if (opcode == OP_cpuid) {
        dr_insert_clean_call(context, block, instruction, before_cpuid, false, 2, opnd_create_reg(DR_REG_RAX),
                             opnd_create_reg(DR_REG_RCX));
        dr_insert_clean_call_ex(context, block, instr_get_next(instruction), after_cpuid,
                                DR_CLEANCALL_READS_APP_CONTEXT | DR_CLEANCALL_WRITES_APP_CONTEXT, 0);
    } else if (sets_base && opnd_is_reg_64bit(instr_get_src(instruction, 0))) {
        /* Run as they are, these would reach DynamoRIO's own bases. */
        replace(context, block, instruction,
                INSTR_CREATE_mov_st(context, base, instr_get_src(instruction, 0)));
    } else if (gets_base && opnd_is_reg_64bit(instr_get_dst(instruction, 0))) {
        replace(context, block, instruction,
                INSTR_CREATE_mov_ld(context, instr_get_dst(instruction, 0), base));
    }
}
