// Ends a program with a message, for the files of routines.

.macro stop_with name, text
    entry \name
    lea rsi, [rip + 1f]
    lea rdx, [rip + 2f]
    jmp 99f
1:  .ascii "tacit: \text\n"
2:
.endm

// Follows the last `stop_with`. It prints the text from rsi to rdx, and aborts whatever handler the program has set.
.macro stopping
99: sub rdx, rsi
    mov eax, 1 // write
    mov edi, 2
    syscall
    mov eax, 13 // rt_sigaction
    mov edi, 6 // SIGABRT
    lea rsi, [rip + 98f]
    xor edx, edx
    mov r10d, 8
    syscall
    mov eax, 39 // getpid
    syscall
    mov edi, eax
    mov eax, 62 // kill
    mov esi, 6
    syscall
    mov eax, 231 // exit_group
    mov edi, 134
    syscall
98: .zero 32
.endm
