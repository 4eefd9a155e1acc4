/* Tells blocks that may start a function from those that lie inside one, going by what leads to them.
 *
 * The answer for an address never changes, because a block that is built again must keep its layout. */
#include "client.h"

#define SLOT_BITS 17
/* A conditional jump that goes further may be a tail call. */
#define MAX_INNER_DISTANCE 2048
#define FUNCTION_ALIGNMENT 16

/* An address times two, plus one if it is inside a function. One that finds its slot taken is not. */
static uint64 answers[1 << SLOT_BITS];

static bool is_inner(app_pc address, bool if_new) {
    uint64 *slot = &answers[(uint64)address * 0x9e3779b97f4a7c15 >> (64 - SLOT_BITS)];
    __atomic_compare_exchange_n(slot, &(uint64){0}, (uint64)address * 2 + if_new, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    return *slot == (uint64)address * 2 + 1;
}

bool may_start_function(app_pc address) { return !is_inner(address, false); }

void note_successors(void *context, instr_t *last) {
    app_pc next = instr_get_app_pc(last) + instr_length(context, last);
    /* Another function can follow a call that never returns. */
    if (instr_is_call(last) && (uint64)next % FUNCTION_ALIGNMENT != 0) is_inner(next, true);
    if (!instr_is_cbr(last)) return;
    app_pc target = instr_get_branch_target_pc(last);
    is_inner(next, true);
    if (target - next < MAX_INNER_DISTANCE && next - target < MAX_INNER_DISTANCE) is_inner(target, true);
}
