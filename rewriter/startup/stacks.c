/* The unmarked stack. It is as large as the thread's own, and a call that moves there keeps its depth. So no state
 * says which is in use, and signals, longjmp and exceptions need no care. */
#include "startup.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)

/* In the thread's header. */
struct split {
    void (*change)(void);
    uintptr_t start, bytes, distance;
};
#define OWN_SPLIT ((volatile __seg_fs struct split *)STACK_SWITCH_AT)

/* Calls r11. The registers that callees save may hold the caller's secrets, so they stay on the marked stack. */
void change_stack(void) __attribute__((visibility("hidden")));
__asm__(".text; .type change_stack, @function; change_stack: .cfi_startproc\n"
        "  push %rbp; .cfi_def_cfa_offset 16; .cfi_offset %rbp, -16\n"
        "  mov %rsp, %rbp\n"
        "  sub %fs:" TEXT(STACK_SWITCH_AT) " + 8, %rbp\n"
        "  cmp %fs:" TEXT(STACK_SWITCH_AT) " + 16, %rbp\n"
        "  jb 1f\n"
        "  .cfi_remember_state; pop %rbp; .cfi_def_cfa_offset 8; .cfi_restore %rbp\n"
        "  jmp *%r11\n"
        "1: .cfi_restore_state; mov %rsp, %rbp; .cfi_def_cfa_register %rbp\n"
        "  .set .Lslot, -24; .irp saved, rbx, r12, r13, r14, r15\n"
        "  push %\\saved; .cfi_offset %\\saved, .Lslot; xor %\\saved, %\\saved; .set .Lslot, .Lslot - 8\n"
        "  .endr\n"
        "  mov %rbp, %rsp\n"
        "  add %fs:" TEXT(STACK_SWITCH_AT) " + 24, %rsp\n"
        "  sub $64, %rsp\n"
        "  call *%r11\n"
        "  lea -40(%rbp), %rsp\n"
        "  .irp saved, r15, r14, r13, r12, rbx, rbp; pop %\\saved; .endr; .cfi_def_cfa %rsp, 8\n"
        "  ret\n"
        "  .cfi_endproc; .size change_stack, . - change_stack");

static pthread_key_t at_exit;

static void unmap_stack(void *mapping) {
    uintptr_t bytes = OWN_SPLIT->bytes;
    OWN_SPLIT->change = NULL;
    own_syscall(SYS_munmap, mapping, bytes + PAGE);
}

void prepare_splitting(void) {
    if (pthread_key_create(&at_exit, unmap_stack) != 0) settings.flags &= ~SPLITS_STACKS;
}

/* The checked longjmp jumps only to higher addresses, so the new stack must lie lower. Without one, calls stay. */
void split_stack(uintptr_t start, size_t bytes) {
    if (!(settings.flags & SPLITS_STACKS)) return;
    bytes = (start % PAGE + bytes + PAGE - 1) & -PAGE, start &= -PAGE;
    long mapping = own_syscall(SYS_mmap, 0L, bytes + PAGE, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1L, 0L);
    if (mapping == -1) return;
    OWN_SPLIT->start = start, OWN_SPLIT->bytes = bytes, OWN_SPLIT->distance = mapping + PAGE - start;
    if ((uintptr_t)mapping > start || own_syscall(SYS_mprotect, mapping, PAGE, PROT_NONE) != 0 ||
        pthread_setspecific(at_exit, (void *)mapping) != 0)
        unmap_stack((void *)mapping);
    else OWN_SPLIT->change = change_stack;
}
