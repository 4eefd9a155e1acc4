// What the repairs of a module share. Each routine takes its arguments in the caller's frame, which rbp then leads to,
// and changes only the flags. No branch or address here depends on the secret, which is in `address` or the dividend.

.macro keeping_registers
    push rbp
    mov rbp, rsp
    .irp saved, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    push \saved
    .endr
.endm

// Narrows start..end to what can be read, or with a mode of 1 written. Sets `found` if the access lies within that.
entry probe
    keeping_registers
    call .Lnarrow
    jmp .Lreturn

// As probe, and reads all of the range. If the access lies within, its bytes go to the buffer.
entry scan
    keeping_registers
    call .Lnarrow
    lea rsp, [rsp - 7 * 32]
    .irp saved, 0, 1, 2, 3, 4, 5, 6
    vmovdqu [rsp + 32 * \saved], ymm\saved
    .endr
    mov rdi, [rbp + {start}]
    mov rsi, [rbp + {end}]
    cmp rdi, rsi
    jae 2f
    and rdi, -32
    mov rdx, [rbp + {address}]
    sub rdx, rdi
    vmovd xmm6, edx
    vpbroadcastd ymm6, xmm6
    vpsrld ymm2, ymm6, 5        // the rows until the wanted one
    vpxor xmm0, xmm0, xmm0      // that row
    vpxor xmm1, xmm1, xmm1      // the next
    vpxor xmm3, xmm3, xmm3      // whether the last row was the wanted one
    vpcmpeqd ymm4, ymm4, ymm4
1:  vpand ymm5, ymm3, [rdi]
    vpor ymm1, ymm1, ymm5
    vpaddd ymm2, ymm2, ymm4
    vpcmpeqd ymm3, ymm2, ymm4
    vpand ymm5, ymm3, [rdi]
    vpor ymm0, ymm0, ymm5
    add rdi, 32
    cmp rdi, rsi
    jb 1b
    // Each four bytes of the result come from two neighbouring words of those rows.
    vpslld ymm2, ymm6, 27
    vpsrld ymm2, ymm2, 29
    movabs rcx, 0x0706050403020100
    vmovq xmm3, rcx
    vpmovzxbd ymm3, xmm3
    vpaddd ymm2, ymm2, ymm3
    vpermd ymm3, ymm2, ymm0
    vpermd ymm5, ymm2, ymm1
    vpsubd ymm4, ymm2, ymm4
    vpslld ymm2, ymm2, 28
    vblendvps ymm3, ymm3, ymm5, ymm2
    vpermd ymm0, ymm4, ymm0
    vpermd ymm1, ymm4, ymm1
    vpslld ymm4, ymm4, 28
    vblendvps ymm0, ymm0, ymm1, ymm4
    vpslld ymm6, ymm6, 30
    vpsrld ymm6, ymm6, 27
    vpsrlvd ymm3, ymm3, ymm6
    mov ecx, 32
    vmovd xmm2, ecx
    vpbroadcastd ymm2, xmm2
    vpsubd ymm2, ymm2, ymm6
    vpsllvd ymm0, ymm0, ymm2
    vpor ymm0, ymm0, ymm3
    vmovd xmm2, eax
    vpbroadcastd ymm2, xmm2
    mov rdi, [rbp + {buffer_address}]
    vmovdqu ymm1, [rdi]
    vblendvps ymm0, ymm1, ymm0, ymm2
    vmovdqu [rdi], ymm0
2:  .irp saved, 0, 1, 2, 3, 4, 5, 6
    vmovdqu ymm\saved, [rsp + 32 * \saved]
    .endr
    lea rsp, [rsp + 7 * 32]
    jmp .Lreturn

// Rewrites the unit of memory at rdi. The bytes of r9 that r10 selects belong at r8; all others keep their values.
// An exchange that compares loses no store that a signal handler or another thread makes meanwhile.
.macro rewrite bytes, accumulator, new, is_shared
    mov rcx, r8
    sub rcx, rdi
    lea rax, [rcx + 7]
    shl rcx, 3
    mov r11, r10
    shl r11, cl
    mov rdx, r10
    rol rdx, cl
    xor rdx, r11
    test rcx, rcx
    cmovs r11, rdx
    cmp rax, 15
    sbb rax, rax
    and r11, rax
    mov rdx, r9
    rol rdx, cl
    mov \accumulator, [rdi]
8:  mov rcx, rdx
    xor rcx, rax
    and rcx, r11
    xor rcx, rax
    .if \is_shared
    lock cmpxchg [rdi], \new
    .quad {public_flags}
    jne 8b
    .else
    mov [rdi], \new
    .endif
    add rdi, \bytes
    jmp 2b
.endm

// Rewrites all of start..end. If `stores` says so, the buffer's bytes go to the address. It takes eight at a time.
.macro storing is_shared
    keeping_registers
    push rbx
    xor ebx, ebx
1:  mov rax, [rbp + {buffer_address}]
    mov r9, [rax + rbx]
    mov r8, [rbp + {address}]
    add r8, rbx
    mov rdi, [rbp + {start}]
    add rdi, rbx
    mov rsi, [rbp + {end}]
    mov r10, [rbp + {stores}]
    add rbx, 8
    mov rcx, rbx
    sub rcx, [rbp + {size}]
    jae 3f
    add rsi, rcx
    xor ecx, ecx
3:  shl ecx, 3
    mov rax, -1
    shr rax, cl
    and r10, rax
2:  mov rax, rsi
    sub rax, rdi
    jle 7f
    test dil, 7
    jnz 4f
    lea rax, [rdi + 8]
    cmp rax, rsi
    ja 4f
    rewrite 8, rax, rcx, \is_shared
4:  test dil, 3
    jnz 5f
    lea rax, [rdi + 4]
    cmp rax, rsi
    ja 5f
    rewrite 4, eax, ecx, \is_shared
5:  test dil, 1
    jnz 6f
    lea rax, [rdi + 2]
    cmp rax, rsi
    ja 6f
    rewrite 2, ax, cx, \is_shared
6:  rewrite 1, al, cl, \is_shared
7:  cmp rbx, [rbp + {size}]
    jb 1b
    pop rbx
    jmp .Lreturn
.endm

// For a program that is masked and has one thread. Masking gives no fresh mask to an exchange.
entry store_alone
    storing 0

entry store
    storing 1

// Divides start:address by the carried word, one bit in each of `size` turns. A mode of -1 makes it signed. The
// quotient goes to `address` and the remainder to `start`, and `found` says whether the processor would have given them.
entry divide
    keeping_registers
    mov rax, [rbp + {address}]
    mov r8, [rbp + {start}]
    mov r9, [rbp + {carried}]
    mov r10, r8
    sar r10, 63
    and r10, [rbp + {mode}]
    xor rax, r10
    xor r8, r10
    sub rax, r10
    sbb r8, r10
    mov r11, r9
    sar r11, 63
    and r11, [rbp + {mode}]
    xor r9, r11
    sub r9, r11
    xor r11, r10                // the quotient's sign
    mov ecx, [rbp + {size}]
    cmp ecx, 64
    je 1f
    mov r8, rax
    shr r8, cl
    neg ecx
    shl rax, cl
    neg ecx
1:  cmp r8, r9
    sbb rdx, rdx
    mov [rbp + {found}], rdx
2:  add rax, rax
    adc r8, r8
    sbb rsi, rsi
    mov rdx, r8
    sub rdx, r9
    sbb rdi, rdi
    not rdi
    or rsi, rdi
    cmovnz r8, rdx
    sub rax, rsi
    dec ecx
    jnz 2b
    mov ecx, [rbp + {size}]
    dec ecx
    mov edx, 1
    shl rdx, cl
    dec rdx
    sub rdx, r11
    cmp rdx, rax
    sbb rdx, rdx
    and rdx, [rbp + {mode}]
    not rdx
    and [rbp + {found}], rdx
    xor rax, r11
    sub rax, r11
    mov [rbp + {address}], rax
    xor r8, r10
    sub r8, r10
    mov [rbp + {start}], r8
.Lreturn:
    .irp saved, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax, rbp
    pop \saved
    .endr
    ret

// Does the work of probe. It leaves all ones in rax if the access lies within.
.Lnarrow:
    mov r8, [rbp + {start}]
    mov r9, [rbp + {end}]
    mov rax, r9
    shr rax, 56
    jnz 3f
    mov r10, r8
    and r10, -4096
1:  cmp r8, r9
    jae 3f
    call .Lis_usable
    jnz 2f
    mov r8, r10
    jmp 1b
2:  cmp r10, r9
    jae 4f
    call .Lis_usable
    jnz 2b
    lea r9, [r10 - 4096]
    jmp 4f
3:  xor r8d, r8d
    xor r9d, r9d
4:  mov [rbp + {start}], r8
    mov [rbp + {end}], r9
    sub r9, r8
    sub r9, [rbp + {size}]
    sbb rcx, rcx
    mov rdx, [rbp + {address}]
    sub rdx, r8
    cmp r9, rdx
    sbb rax, rax
    or rax, rcx
    not rax
    or [rbp + {found}], rax
    ret

// Clears the zero flag if the page at r10 can be accessed, and moves r10 on to the next. Only the kernel can say that
// of memory which is neither the module's nor this part of the stack.
.Lis_usable:
    mov rdi, r10
    add r10, 4096
    mov rsi, [rbp + {mode}]
    lea rax, [rbp + 16]
    cmp r10, rax
    jbe 1f
    add rax, [rbp + {stack_bytes}]
    cmp rdi, rax
    jb 5f
1:  call tacit_constant_time_end
    jnz 6f
    mov rcx, [rbp + {page_count}]
    mov eax, {most_pages}
    cmp rcx, rax
    cmova rcx, rax
2:  sub rcx, 1
    jb 3f
    mov rax, [rbp + 8 * rcx + {pages}]
    sub rax, rdi
    cmp rax, 1
    ja 2b
    cmp rax, rsi
    jb 2b
    jmp 5f
3:  lea edx, [rsi + 22]         // MADV_POPULATE_READ, or _WRITE
    call .Ladvise
    jnz 4f
    mov rcx, [rbp + {page_count}]
    inc qword ptr [rbp + {page_count}]
    and ecx, {most_pages} - 1
    add rdi, [rbp + {mode}]
    mov [rbp + 8 * rcx + {pages}], rdi
5:  or eax, 1
6:  ret
    // A kernel that refuses even the stack would make every page look absent, and the repair leak.
4:  mov rdi, rbp
    and rdi, -4096
    call .Ladvise
    jnz tacit_constant_time_cannot_probe
    ret

.Ladvise:
    mov eax, 28                 // madvise
    mov esi, 4096
    syscall
    test rax, rax
    ret

stop_with cannot_probe, "constant-time code cannot ask which pages exist; it needs Linux 5.14, and madvise with MADV_POPULATE_READ and MADV_POPULATE_WRITE"
stopping

// The module's own code follows this file, at its `end`. It clears the zero flag if it has the page at rdi, writable if rsi is 1.

.irp name, keeping_registers, rewrite, storing
    .purgem \name
.endr
