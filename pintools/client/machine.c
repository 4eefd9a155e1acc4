/* Where the traced program's CPU differs from the one that DynamoRIO would give it: CPUID hides
 * what hardened programs hide, and the gs base works. */
#include "client.h"

#define USER_ADDRESS_LIMIT ((1ull << 47) - 4096)

/* AVX-512, AMX, AVX10, APX and transactional memory, all in leaf 7. */
static const struct {
    uint eax, ebx, ecx, edx;
} hidden_in_subleaf[] = {
    {.ebx = 0xDC230810, .ecx = 0x00005842, .edx = 0x03C0010C},
    {.eax = 0x00200020, .edx = 0x00280100},
};

static int gs_base_offset; /* where DynamoRIO keeps the program's gs base */
static uint64 inherited_gs_base;

/* The API has no way to set the gs base, but the code that reads it gives its place away. */
void machine_init(void) {
    instrlist_t *list = instrlist_create(GLOBAL_DCONTEXT);
    dr_insert_get_seg_base(GLOBAL_DCONTEXT, list, NULL, DR_SEG_GS, DR_REG_RAX);
    gs_base_offset = opnd_get_disp(instr_get_src(instrlist_first(list), 0));
    instrlist_clear_and_destroy(GLOBAL_DCONTEXT, list);
}

static uint64 machine_gs_base(void) { return *(uint64 *)segment_address(gs_base_offset); }

bool machine_set_gs_base(uint64 base) {
    if (base >= USER_ADDRESS_LIMIT) return false;
    *(uint64 *)segment_address(gs_base_offset) = base;
    return true;
}

/* Linux lets a new thread inherit the gs base, where DynamoRIO would give it zero. */
void machine_before_clone(void) { inherited_gs_base = machine_gs_base(); }
void machine_start_thread(void) { *(uint64 *)segment_address(gs_base_offset) = inherited_gs_base; }

static void before_cpuid(uint leaf, uint subleaf) {
    struct thread *thread = thread_of(dr_get_current_drcontext());
    thread->cpuid_leaf = leaf;
    thread->cpuid_subleaf = subleaf;
}

static void after_cpuid(void) {
    void *context = dr_get_current_drcontext();
    struct thread *thread = thread_of(context);
    if (thread->cpuid_leaf != 7 || thread->cpuid_subleaf >= COUNT(hidden_in_subleaf)) return;
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_INTEGER};
    dr_get_mcontext(context, &state);
    state.xax &= ~hidden_in_subleaf[thread->cpuid_subleaf].eax;
    state.xbx &= ~hidden_in_subleaf[thread->cpuid_subleaf].ebx;
    state.xcx &= ~hidden_in_subleaf[thread->cpuid_subleaf].ecx;
    state.xdx &= ~hidden_in_subleaf[thread->cpuid_subleaf].edx;
    dr_set_mcontext(context, &state);
}

static void replace(void *context, instrlist_t *block, instr_t *instruction, instr_t *emulation) {
    instrlist_meta_preinsert(block, instruction, emulation);
    instr_t *nop = INSTR_XL8(INSTR_CREATE_nop(context), instr_get_app_pc(instruction));
    instrlist_replace(block, instruction, nop);
    instr_destroy(context, instruction);
}

void machine_adjust(void *context, instrlist_t *block, instr_t *instruction) {
    opnd_t gs_base = segment_operand(gs_base_offset);
    int opcode = instr_get_opcode(instruction);
    if (opcode == OP_cpuid) {
        dr_insert_clean_call(context, block, instruction, before_cpuid, false, 2, opnd_create_reg(DR_REG_RAX),
                             opnd_create_reg(DR_REG_RCX));
        dr_insert_clean_call_ex(context, block, instr_get_next(instruction), after_cpuid,
                                DR_CLEANCALL_READS_APP_CONTEXT | DR_CLEANCALL_WRITES_APP_CONTEXT, 0);
    } else if (opcode == OP_wrgsbase && opnd_is_reg_64bit(instr_get_src(instruction, 0))) {
        /* Run as they are, these two would reach DynamoRIO's own base. */
        replace(context, block, instruction,
                INSTR_CREATE_mov_st(context, gs_base, instr_get_src(instruction, 0)));
    } else if (opcode == OP_rdgsbase && opnd_is_reg_64bit(instr_get_dst(instruction, 0))) {
        replace(context, block, instruction,
                INSTR_CREATE_mov_ld(context, instr_get_dst(instruction, 0), gs_base));
    }
}
