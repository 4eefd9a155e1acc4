// What the rewritten regions of a module share. It is copied into the module, and runs anywhere.
//
// Undoing a path rewrites dead parts of the stack, so the routines on the log use no stack: they go
// back to the address in r8, and change only rax, rcx, rdx, rsi, rdi, r9 and the flags.

// For the entry at rsi: loads memory into rax, runs `choose`, and stores rcx in its place.
.macro visit choose
    mov rdx, [rsi + {address}]
    cmp dword ptr [rsi + {size}], 4
    ja 8f
    je 4f
    cmp dword ptr [rsi + {size}], 1
    je 5f
    movzx eax, word ptr [rdx]
    \choose
    mov [rdx], cx
    jmp 9f
5:  movzx eax, byte ptr [rdx]
    \choose
    mov [rdx], cl
    jmp 9f
4:  mov eax, [rdx]
    \choose
    mov [rdx], ecx
    jmp 9f
8:  mov rax, [rdx]
    \choose
    mov [rdx], rcx
9:
.endm

.macro take_back
    mov [rsi + {new}], rax
    mov [rsi + {is_valid}], r9d
    mov rcx, [rsi + {old}]
.endm

.macro new_if_valid
    cmp dword ptr [rsi + {is_valid}], 0
    mov rcx, [rsi + {new}]
    cmove rcx, rax
.endm

// Ends a path: restores what it overwrote, and notes in the log what it wrote and whether that counts.
// A nested region with the same join has done so for its own entries.
entry roll_back_taken
    mov rdi, fs:[{frame}]
    mov r9d, [rdi + {is_true} + 4]
    jmp 1f
entry roll_back_not_taken
    mov rdi, fs:[{frame}]
    mov r9d, [rdi + {is_true}]
1:  mov rsi, [rdi + {path_end}]
    test rsi, rsi
    cmovz rsi, fs:[{cursor}]
    jmp 2f
1:  sub rsi, {entry_bytes}
    visit take_back
2:  cmp rsi, [rdi + {path_start}]
    jne 1b
    mov rsi, fs:[{cursor}]
    mov [rdi + {path_start}], rsi
    mov qword ptr [rdi + {path_end}], 0
    jmp r8

// At the join: redoes the true path's stores. The same bytes are read and written whichever that is.
// The entries stay, for an enclosing region to undo.
entry commit
    mov rdi, fs:[{frame}]
    mov rsi, [rdi + {first}]
    mov r9, fs:[{cursor}]
    jmp 2f
1:  visit new_if_valid
    add rsi, {entry_bytes}
2:  cmp rsi, r9
    jne 1b
entry close
    mov rdi, fs:[{frame}]
    mov rax, [rdi + {outer_floor}]
    mov fs:[{floor}], rax
    sub rdi, {frame_bytes}
    mov fs:[{frame}], rdi
    jmp r8

// Logs rcx bytes at rdi, unless they lie in the dead part of the stack. These two keep r9.
entry log_live_range
    lea rax, [rdi + rcx + {red_zone}]
    cmp rax, rsp
    jbe tacit_dual_path_log_range
    cmp rax, fs:[{floor}]
    ja tacit_dual_path_log_range
    jmp r8

entry log_range
    mov rsi, fs:[{cursor}]
    mov rax, fs:[{limit}]
    sub rax, rsi
    jb tacit_dual_path_overflow
    shr rax, 2
    cmp rcx, rax
    ja tacit_dual_path_overflow
    jmp 2f
1:  mov edx, 8
    mov rax, [rdi]
    jmp 3f
.Lbyte:
    mov edx, 1
    mov al, [rdi]
3:  mov [rsi + {address}], rdi
    mov [rsi + {size}], edx
    mov [rsi + {old}], rax
    add rsi, {entry_bytes}
    add rdi, rdx
    sub rcx, rdx
2:  cmp rcx, 8
    jae 1b
    test rcx, rcx
    jnz .Lbyte
    mov fs:[{cursor}], rsi
    jmp r8

// memmove(r9, r10, r11)
entry copy
    mov rax, r9
    mov rdi, r9
    mov rsi, r10
    mov rcx, r11
    sub r9, r10
    cmp r9, r11
    jb 1f
    rep movsb
    jmp r8
1:  mov dl, [rsi + rcx - 1]
    mov [rdi + rcx - 1], dl
    dec rcx
    jnz 1b
    jmp r8

// memset(r9, r10, r11)
entry fill
    mov rdi, r9
    mov eax, r10d
    mov rcx, r11
    rep stosb
    mov rax, r9
    jmp r8

// Called at a gate, with the module's data at rcx, and keeps all else. The first call learns what
// kind of processor this is. On one that runs both paths, a later call gives the thread its log.
entry prepare
    pushfq
    .irp saved, rax, rdx, rsi, rdi, r8, r9, r10, r11
    push \saved
    .endr
    mov r8, rcx
    cmp dword ptr [r8 + {two_paths}], 0
    jne .Lmake_log
    push 0
    xor eax, eax
entry probe
    .byte 0x2e
    jz 1f
    inc dword ptr [rsp]
1:
entry probe_join
    .byte 0x2e, 0x90
    pop rax
    test eax, eax
    jnz 2f
    mov dword ptr [r8 + {one_path}], 1
    jmp .Lprepared
    // Without a C library, or before it starts, the module's data serves as the thread's header.
2:  push 0
    mov eax, 158 // arch_prctl
    mov edi, 0x1003 // ARCH_GET_FS
    mov rsi, rsp
    syscall
    pop rax
    test rax, rax
    jnz 3f
    mov eax, 158
    mov edi, 0x1002 // ARCH_SET_FS
    mov rsi, r8
    syscall
3:  mov dword ptr [r8 + {two_paths}], 1
    jmp .Lprepared
.Lmake_log:
    cmp qword ptr fs:[{log}], 0
    jne tacit_dual_path_busy
    mov eax, 9 // mmap
    xor edi, edi
    mov esi, {log_bytes} + 2 * {margin}
    mov edx, 3 // PROT_READ | PROT_WRITE
    mov r10d, 0x4022 // MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE
    mov r8, -1
    xor r9d, r9d
    syscall
    test rax, rax
    js tacit_dual_path_no_memory
    mov fs:[{frame}], rax
    add rax, {margin}
    mov fs:[{log}], rax
    add rax, {log_bytes}
    mov fs:[{limit}], rax
    mov qword ptr fs:[{is_idle}], 1
.Lprepared:
    .irp saved, r11, r10, r9, r8, rdi, rsi, rdx, rax
    pop \saved
    .endr
    popfq
    ret

stop_with overflow, "a secret region wrote more than its log can hold; protect a smaller one"
stop_with escape, "a path of a secret region left it before its join, as a failed check does"
stop_with busy, "a signal handler reached a secret branch while a region was open"
stop_with no_memory, "there is no memory for the log of a secret region"
stop_with stranger, "a secret region called a library that is not the hardened folder's copy"
stopping

.irp name, visit, take_back, new_if_valid
    .purgem \name
.endr
