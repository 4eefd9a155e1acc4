# What a repair copies in for a call of the C library. These are plain loops, so that the repair of any other loop fits
# them. Only the comparison of memory is constant-time by itself. They refer to nothing outside, and so run anywhere.

.intel_syntax noprefix
.text

.macro function names:vararg
    .irp name, \names
    .globl tacit_\name
    .type tacit_\name, @function
tacit_\name:
    .endr
.endm

# From the end, so that the first difference is the one that stays.
function memcmp, bcmp, __memcmpeq
    xor eax, eax
    test rdx, rdx
    jz 2f
1:  movzx ecx, byte ptr [rdi + rdx - 1]
    movzx r8d, byte ptr [rsi + rdx - 1]
    sub ecx, r8d
    cmovnz eax, ecx
    sub rdx, 1
    jnz 1b
2:  ret

function strcmp
    mov rdx, -1
    jmp 1f
function strncmp
1:  xor ecx, ecx
    xor eax, eax
2:  cmp rcx, rdx
    je 3f
    movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    add rcx, 1
    sub eax, r8d
    jnz 3f
    test r8d, r8d
    jnz 2b
3:  ret

function strlen
    xor eax, eax
1:  cmp byte ptr [rdi + rax], 0
    je 2f
    add rax, 1
    jmp 1b
2:  ret

function strnlen
    xor eax, eax
1:  cmp rax, rsi
    je 2f
    cmp byte ptr [rdi + rax], 0
    je 2f
    add rax, 1
    jmp 1b
2:  ret

function memchr
    add rdx, rdi
1:  xor eax, eax
    cmp rdi, rdx
    je 2f
    mov rax, rdi
    add rdi, 1
    cmp [rax], sil
    jne 1b
2:  ret

# These count up from zero, so that their addresses stay public when the length is not. Ranges that do not overlap are
# taken to do so for no secret, which the NOP tells the analysis. Where they do, the test is made again without it.
function checked_memmove
    cmp rcx, rdx
    jb .Loverflow
function memmove
    mov rax, rdi
    sub rdi, rsi
    xor ecx, ecx
    cmp rdi, rdx
    .byte 0x0f, 0x1f, 0x84, 0x37, 'T', 'A', 'C', 'F'
    jb 3f
1:  cmp rcx, rdx
    je 2f
    mov r8b, [rsi + rcx]
    mov [rax + rcx], r8b
    add rcx, 1
    jmp 1b
2:  ret
3:  cmp rdi, rdx
    jae 1b
4:  mov r8b, [rsi + rdx - 1]
    mov [rax + rdx - 1], r8b
    sub rdx, 1
    jnz 4b
    ret

function checked_bzero
    cmp rdx, rsi
    jb .Loverflow
function bzero
    mov rdx, rsi
    xor esi, esi
    jmp 1f
function checked_memset
    cmp rcx, rdx
    jb .Loverflow
function memset
1:  mov rax, rdi
    xor ecx, ecx
2:  cmp rcx, rdx
    je 3f
    mov [rax + rcx], sil
    add rcx, 1
    jmp 2b
3:  ret

# The C library would abort.
.Loverflow:
    ud2

.section .note.GNU-stack, "", @progbits
