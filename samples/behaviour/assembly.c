// Assembly without unwind entries or symbols, that follows no convention and keeps data in .text.
// build: gcc -O2 -s $IN -o $OUT
// build: gcc -O2 -no-pie -fno-pie $IN -o $OUT
// harden: train
// harden: --mask-all
#include "common.h"

uint64_t from_table(uint64_t index), with_own_convention(uint64_t *cell), through_pointer(uint64_t *cell);
uint64_t add_maybe_locked(uint64_t *cell, int locked), into_unrolled(uint64_t *cell, uint64_t skipped);
uint64_t beside_return_address(void), backwards(uint8_t *end), close_entries(uint64_t which);
extern const char text_in_code[];

__asm__(".intel_syntax noprefix\n.text\n"
        /* A table whose bytes decode as instructions, between two functions. */
        "from_table: lea rax, [rip + 1f]; mov rax, [rax + rdi * 8]; xor rax, [rip + 1f + 8]; ret\n"
        "1: .quad 0x9090909090c3c031, 0x00000001b8e58948, 0xc35dc35dc35dc35d, 0x0123456789abcdef\n"
        "text_in_code: .ascii \"kept in .text\\n\"\n"

        /* Arguments and results in r10, r11, xmm15 and the carry flag. */
        "2: adc r10, [rdi]; mov [rdi], r10; mov byte ptr [rdi + 1], r11b; stc; ret\n"
        "with_own_convention: mov r10d, 5; mov r11d, 6; mov r8d, 7; movq xmm15, r8; stc; call 2b\n"
        "   movq rax, xmm15; adc rax, r10; add rax, r11; add rax, r8; ret\n"
        "3: add qword ptr [rdi], 3; mov word ptr [rdi + 2], 9; ret\n"
        "through_pointer: lea rax, [rip + 3b]; mov r11d, 11; mov ecx, 12; movq xmm9, rcx; call rax\n"
        "   movq rax, xmm9; add rax, r11; add rax, rcx; ret\n"

        "add_maybe_locked: mov eax, 4; test esi, esi; je 4f + 1\n"
        "4: lock xadd [rdi], rax; ret\n"

        /* A jump to a calculated place in straight-line code. */
        "into_unrolled: lea rax, [rip + 5f]; lea rax, [rax + rsi * 4]; jmp rax\n"
        "5: .rept 8; add qword ptr [rdi], 1; .endr; mov rax, [rdi]; ret\n"

        "beside_return_address: call 6f; .quad 0x1122334455667788\n"
        "6: pop rax; mov rax, [rax]; ret\n"

        "backwards: lea rsi, [rdi - 3]; mov ecx, 20; std; rep movsb; cld; mov rax, rdi; ret\n"

        /* Entry points one and two bytes apart. */
        "7: nop\n8: mov al, 1\n9: ret\n"
        "close_entries: lea rcx, [rip + 7b]; lea rdx, [rip + 8b]; lea rsi, [rip + 9b]\n"
        "   cmp edi, 1; cmove rcx, rdx; cmova rcx, rsi; xor eax, eax; call rcx; ret\n"
        ".att_syntax\n");

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    uint64_t cells[4];
    derive(cells, sizeof cells, 1);
    printf("%lx\n", with_own_convention(cells));
    if (rounds == 1) return 0;
    for (uint64_t i = 0; i < 4; i++) {
        printf("%lx %lx\n", from_table(i), close_entries(i));
        printf("%lx\n", through_pointer(cells + i));
        printf("%lx\n", add_maybe_locked(cells + i, i & 1));
        printf("%lx\n", into_unrolled(cells + i, 2 * i + 1));
    }
    printf("%lx\n", beside_return_address());
    backwards((uint8_t *)cells + 30);
    show("cells", cells, sizeof cells);
    return write(1, text_in_code, 14) != 14;
}
