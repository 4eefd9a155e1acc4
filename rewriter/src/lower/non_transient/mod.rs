//! The new code of `non-transient`: a static program's start-up, and the calls that change to the unmarked stack.

use iced_x86::Code::*;
use iced_x86::{Instruction, Register};
use tacit_hints::non_transient::{ADVICE, SecretMemory};

use super::assembler::{Assembler, Label, Memory, Target, emit};
use super::routines::routines;
use crate::facts::{Gpr, Registers, Vector};
use crate::plan::dual_path::RED_ZONE;
use crate::plan::non_transient::QuietCall;

routines!(
    "routines.s" as "non_transient",
    [mark_mapping, mark_thread_stack, mark_heap, mark_first_stack, mark],
    advice = ADVICE,
);

/// The words of data that the routines need.
pub const DATA_BYTES: usize = 16;
pub const SYS_MMAP: i64 = 9;
pub const SYS_BRK: i64 = 12;

/// Marks a static program's memory: at its entry point, and after each system call that gives it more.
pub struct StartUp<'a> {
    pub record: &'a SecretMemory,
    pub routines: Routines,
    /// The address of the added data.
    pub data: u64,
}

impl StartUp<'_> {
    fn run(&self, asm: &mut Assembler, routine: Label) {
        let shift = |bytes| Memory::at(Register::RSP, bytes).data();
        asm.load_address(Register::R11, Target::Original(self.data));
        emit!(asm, Lea_r64_m, Register::RSP, shift(-RED_ZONE));
        asm.branch(Call_rel32_64, Target::Label(routine));
        emit!(asm, Lea_r64_m, Register::RSP, shift(RED_ZONE));
    }

    /// The entry point takes only rsp and rdx.
    pub fn at_entry(&self, asm: &mut Assembler) {
        for pages in &self.record.modules[0].pages {
            asm.load_address(Register::RDI, Target::Original(pages.start));
            emit!(asm, Mov_r64_imm64, Register::RSI, pages.end - pages.start);
            self.run(asm, self.routines.mark);
        }
        if self.record.stacks || self.record.all_other_memory {
            emit!(asm, Mov_r64_rm64, Register::RDI, Register::RSP);
            self.run(asm, self.routines.mark_first_stack);
        }
    }

    /// Makes the system call if it is one that matters, and then goes to `next`. Any such call changes rcx and r11.
    pub fn at_system_call(&self, asm: &mut Assembler, call: &Instruction, next: Target) {
        let hooks = match self.record.all_other_memory {
            true => &[(SYS_MMAP, self.routines.mark_mapping), (SYS_BRK, self.routines.mark_heap)][..],
            false => &[(SYS_MMAP, self.routines.mark_thread_stack)],
        };
        for &(number, routine) in hooks {
            let (is_it, other) = (asm.new_label(), asm.new_label());
            emit!(asm, Lea_r32_m, Register::ECX, Memory::at(Register::RAX, -number).data());
            asm.jump_if_rcx_is_zero(is_it);
            asm.jump(Target::Label(other));
            asm.bind(is_it);
            asm.put(*call);
            self.run(asm, routine);
            asm.jump(next);
            asm.bind(other);
        }
    }
}

/// What a quiet call leads to in place of its callee. It clears what the callee might save and does not need.
pub fn change_stack(asm: &mut Assembler, call: &QuietCall) -> Label {
    let (stub, switch) = (asm.label_here(), Memory::thread(tacit_abi::tls::STACK_SWITCH).data());
    let unneeded = Registers::ALL - Registers::CALLEE_SAVED - call.live;
    for register in (0..16).map(Gpr).filter(|&it| unneeded.intersects(it)) {
        emit!(asm, Xor_r32_rm32, register.dword(), register.dword());
    }
    for register in
        Vector::all(false).filter(|&it| !call.live.intersects(Registers::from(it) - it.upper_half()))
    {
        emit!(asm, Xorps_xmm_xmmm128, register.xmm(), register.xmm());
    }
    emit!(asm, Cmp_rm64_imm8, switch, 0);
    asm.branch(Je_rel32_64, Target::Original(call.target));
    asm.load_address(Register::R11, Target::Original(call.target));
    emit!(asm, Jmp_rm64, switch);
    stub
}
