// The start-up code of a static program, which can load no library. Each routine keeps all registers and flags, but for
// r11, in which it takes the address of two words: where the heap starts, and whether the user has been warned.

.macro keeping_registers
    pushfq
    .irp saved, rax, rcx, rdx, rsi, rdi, r8, r9, r10
    push \saved
    .endr
    mov r9, r11
.endm

// After mmap: marks the mapping, unless it is shared or code, which the module would refuse.
entry mark_mapping
    keeping_registers
    cmp rax, -4096
    jae .Lmarked
    test edx, 4 // PROT_EXEC
    jnz .Lmarked
    test r10d, 1 // MAP_SHARED
    jnz .Lmarked
    mov rdi, rax
    jmp .Lmark

// The same, for a thread's stack alone.
entry mark_thread_stack
    keeping_registers
    cmp rax, -4096
    jae .Lmarked
    test r10d, 0x20000 // MAP_STACK
    jz .Lmarked
    mov rdi, rax
    jmp .Lmark

// After brk. The first call only asks where the heap starts.
entry mark_heap
    keeping_registers
    cmp qword ptr [r9], 0
    jne 1f
    mov [r9], rax
1:  mov rdi, [r9]
    mov rsi, rax
    sub rsi, rdi
    jbe .Lmarked
    jmp .Lmark

// At the entry point, with the initial stack pointer in rdi. The program's path is the last thing on the stack.
entry mark_first_stack
    keeping_registers
    mov rax, [rdi]
    lea rax, [rdi + 8 * rax + 16]
1:  add rax, 8
    cmp qword ptr [rax - 8], 0
    jne 1b
2:  add rax, 16
    cmp qword ptr [rax - 16], 31 // AT_EXECFN
    jne 2b
    mov r8, [rax - 8]
3:  inc r8
    cmp byte ptr [r8], 0
    jne 3b
    push 0
    push 0
    mov eax, 97 // getrlimit
    mov edi, 3 // RLIMIT_STACK
    mov rsi, rsp
    syscall
    pop rsi
    pop rax
    mov eax, 1 << 30
    cmp rsi, rax
    cmova rsi, rax
    lea rdi, [r8 + 1]
    sub rdi, rsi
    jmp .Lmark

// Marks rsi bytes at rdi.
entry mark
    keeping_registers
.Lmark:
    lea rsi, [rdi + rsi + 4095]
    and rdi, -4096
    and rsi, -4096
    sub rsi, rdi
    push rsi
    push rdi
    mov eax, 28 // madvise
    mov edx, {advice}
    syscall
    cmp rax, 1
    je 2f
    mov eax, 257 // openat
    mov edi, -100 // AT_FDCWD
    lea rsi, [rip + .Ldevice]
    mov edx, 0x80002 // O_RDWR | O_CLOEXEC
    syscall
    mov r8, rax
    test rax, rax
    js 1f
    mov eax, 28
    mov rdi, [rsp]
    mov rsi, [rsp + 8]
    mov edx, 1 // MADV_RANDOM, which cuts the mapping there
    syscall
    mov eax, 16 // ioctl
    mov rdi, r8
    mov esi, 0x401054e0 // TACIT_NOSPEC_MARK
    mov rdx, rsp
    syscall
    mov r8, rax
    mov eax, 3 // close
    syscall
    test r8, r8
    jz 2f
1:  mov eax, 1
    xchg [r9 + 8], eax
    test eax, eax
    jnz 2f
    mov eax, 1 // write
    mov edi, 2
    lea rsi, [rip + .Lwarning]
    lea rdx, [rip + .Ldevice]
    sub rdx, rsi
    syscall
2:  add rsp, 16
.Lmarked:
    .irp saved, r10, r9, r8, rdi, rsi, rdx, rcx, rax
    pop \saved
    .endr
    popfq
    ret

.Lwarning:
    .ascii "tacit: cannot open /dev/tacit_nospec or mark pages with it, so secrets are not kept from transient "
    .ascii "execution; load the kernel module, and allow this user its device\n"
.Ldevice:
    .asciz "/dev/tacit_nospec"

.purgem keeping_registers
