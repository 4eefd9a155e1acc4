//! What compiled Rust expects from a C library.

core::arch::global_asm!(
    ".globl memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality",
    ".hidden memcpy, memmove, memset, memcmp, bcmp, strlen, rust_eh_personality",
    "memmove:",
    "    mov rax, rdi; sub rax, rsi; cmp rax, rdx; jae memcpy",
    // A backward `rep` moves one byte a cycle, so whole vectors go first.
    "    mov rax, rdi",
    "2:  cmp rdx, 16; jb 3f; sub rdx, 16; movups xmm0, [rsi + rdx]; movups [rdi + rdx], xmm0; jmp 2b",
    "3:  mov rcx, rdx; lea rsi, [rsi + rdx - 1]; lea rdi, [rdi + rdx - 1]",
    "    std; rep movsb; cld; ret",
    "memcpy:",
    "    mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset:",
    "    mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "memcmp:",
    "bcmp:",
    "    xor eax, eax; mov rcx, rdx; repe cmpsb; seta al; sbb eax, 0; ret",
    "strlen:",
    "    xor eax, eax; or rcx, -1; repne scasb; not rcx; lea rax, [rcx - 1]; ret",
    "rust_eh_personality:",
    "    ud2",
);

#[cfg(not(test))]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    crate::stop::stop!("internal error in the runtime: {info}")
}
