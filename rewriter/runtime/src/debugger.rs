//! Tells a debugger when to read the loader's list of libraries.
//!
//! The kernel started no interpreter, so gdb cannot find the loader's own hook, and looks for one in
//! the program. The linker script puts this one first, where the rewriter names it.

core::arch::global_asm!(
    ".section .text.debugger, \"ax\"; .globl tacit_debugger_hook; .hidden tacit_debugger_hook",
    "tacit_debugger_hook: ret",
    ".text",
);

unsafe extern "C" {
    #[link_name = "tacit_debugger_hook"]
    pub safe fn note_libraries_changed();
}
