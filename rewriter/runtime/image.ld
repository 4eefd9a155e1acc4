/* Data first, so that the code can share a segment with the program's rewritten code. */
ENTRY(tacit_start)
PHDRS { data PT_LOAD FLAGS(6); code PT_LOAD FLAGS(5); dynamic PT_DYNAMIC; }
SECTIONS {
    . = 0;
    .data : {
        HIDDEN(tacit_image = .);
        KEEP(*(.data.header)) KEEP(*(.data.loader_path))
        *(.data .data.* .got .got.* .bss .bss.*)
    } :data
    .dynamic : { *(.dynamic) } :data :dynamic
    . = ALIGN(4096);
    .text : { HIDDEN(tacit_code = .); KEEP(*(.text.debugger)) *(.text .text.*) HIDDEN(tacit_code_end = .); } :code
    .rodata : { *(.rodata .rodata.*) } :code
    .rela.dyn : {
        HIDDEN(tacit_relocations = .); *(.rela.*) HIDDEN(tacit_relocations_end = .);
    } :code
    .dynsym : { *(.dynsym) } :code
    .dynstr : { *(.dynstr) } :code
    .gnu.hash : { *(.gnu.hash) } :code
    /DISCARD/ : { *(.eh_frame* .gcc_except_table* .note.* .comment .interp) }
}
