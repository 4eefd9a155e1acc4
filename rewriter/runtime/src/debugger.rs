//! Tells a debugger when to read the loader's list of libraries.
//!
//! The kernel started no interpreter, so gdb cannot find the loader's own hook, and looks for one in
//! the program. The linker script puts this one first, where the rewriter names it.

use core::arch::{asm, global_asm};

use crate::layout;
use crate::raw::peek;
use crate::sys::symbol;

global_asm!(
    ".section .text.debugger, \"ax\"; .globl tacit_debugger_hook; .hidden tacit_debugger_hook",
    "tacit_debugger_hook: ret",
    ".text",
);

pub fn note_libraries_changed() {
    const BREAKPOINT: u8 = 0xcc;
    // SAFETY: this is the runtime's own code, which is never borrowed.
    if unsafe { peek::<u8>(symbol!("tacit_debugger_hook")) } != BREAKPOINT {
        return;
    }
    // At a breakpoint gdb writes back every register, and the kernel refuses a negative `gs` base.
    // SAFETY: no rewritten code runs before the base is restored, and the hook only returns.
    unsafe {
        asm!("wrgsbase {none}", "call tacit_debugger_hook", "wrgsbase {masks}",
             none = in(reg) 0u64, masks = in(reg) layout::segment_base());
    }
}
