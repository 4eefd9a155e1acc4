//! Templates for calls, returns, indirect jumps and system calls.
//!
//! Code pointers keep their original values. An indirect call lands on a trampoline there, and an
//! indirect jump within the module is translated by a table. Return addresses are the copy's.

use iced_x86::{Code, Instruction, OpKind, Register};
use tacit_abi::{jump_table, request, tls};

use super::stack::top;
use super::{Masker, Step};
use crate::facts::{Gpr, Import};
use crate::lower::assembler::{Assembler, Memory, Target, emit};

impl<'a> Masker<'a> {
    pub fn call(&mut self, step: Step<'a>, callee: Target) {
        self.begin(step);
        // Code such as `setjmp` loads the return address.
        self.clear_next_slots(1);
        self.asm.branch(Code::Call_rel32_64, callee);
    }

    /// Does the PLT stub's work in line. If that leads back into this module, skips the trampoline too.
    pub fn call_import(&mut self, step: Step<'a>, stub: Target, import: Import) {
        self.begin(step);
        let Some(target) = self.briefly(Self::free_gpr).filter(|_| !self.flags_matter) else {
            return self.call(step, stub);
        };
        self.clear_next_slots(1);
        let (slot, register) = (Memory::at(Register::RIP, import.slot as i64), target.full());
        let Some((own, address)) = import.own else {
            self.load_gpr(target, slot, 8);
            self.settle();
            return emit!(self.asm, Code::Call_rm64, register);
        };
        let interposed = self.asm.new_label();
        self.asm.load_address(register, Target::Original(address));
        // A masked slot does not match, and takes the long way.
        emit!(self.asm, Code::Cmp_r64_rm64, register, slot.data());
        self.asm.branch(Code::Jne_rel32_64, Target::Label(interposed));
        self.asm.branch(Code::Call_rel32_64, Target::Entrance(own));
        let back = self.asm.label_here();
        // Only the hot code has unwind entries, so the callee must return there.
        self.out_of_line(interposed, |masker| {
            masker.asm.load_address(register, Target::Label(back));
            emit!(masker.asm, Code::Push_r64, register);
            masker.asm.jump(stub);
        });
    }

    /// A call that pushes the original's return address.
    pub fn call_from_original(&mut self, step: Step<'a>, callee: Target) {
        self.begin(step);
        self.isolated(|masker| {
            let address = masker.gpr().full();
            masker.asm.load_address(address, Target::Original(step.instruction.next_ip()));
            emit!(masker.asm, Code::Push_r64, address);
            masker.clear_mask(top(0), 8);
        });
        self.asm.jump(callee);
    }

    /// The slot is masked only where the program wrote it, as `vfork` and `setcontext` do.
    pub(super) fn function_return(&mut self, instruction: &Instruction) {
        self.settle();
        let decode_and_return = |masker: &mut Self| {
            masker.unmask_top();
            masker.asm.put(*instruction);
        };
        if self.flags_matter {
            return decode_and_return(self);
        }
        let masked = self.asm.new_label();
        emit!(self.asm, Code::Cmp_rm64_imm8, top(0).mask(), 0);
        self.asm.branch(Code::Jne_rel32_64, Target::Label(masked));
        self.asm.put(*instruction);
        self.out_of_line(masked, decode_and_return);
    }

    pub(super) fn indirect(&mut self, instruction: &Instruction) {
        let mut target = Gpr::of(instruction.op0_register());
        if instruction.op0_kind() == OpKind::Memory {
            target = self.gpr();
            let from = self.address(instruction);
            self.load_gpr(target, from, 8);
        }
        if instruction.code() == Code::Call_rm64 {
            self.clear_next_slots(1);
        } else if !instruction.is_ip_rel_memory_operand() {
            let (original, copy) = (target, self.gpr());
            self.with_flags_saved(|masker| masker.translate(original, copy));
            target = copy;
        }
        if self.is_parked(target) {
            let slot = Memory::thread(tls::OPERAND).data();
            if !self.action.expects_no_mask {
                // A table may have chosen the target by a secret.
                self.salt_operand();
            }
            emit!(self.asm, Code::Mov_rm64_r64, slot, target.full());
            self.settle();
            emit!(self.asm, instruction.code(), slot);
        } else {
            self.settle();
            emit!(self.asm, instruction.code(), target.full());
        }
    }

    /// Looks `original` up if it lies in this module. Elsewhere a trampoline awaits it.
    fn translate(&mut self, original: Gpr, copy: Gpr) {
        let (text, spare) = (self.text.clone(), self.gpr());
        let (original, position, copy, low) = (original.full(), original.dword(), copy.full(), copy.dword());
        let [elsewhere, unknown, done] = [(); 3].map(|()| self.asm.new_label());
        let (asm, in_table) =
            (&mut self.asm, |scale| Memory::at(spare.full(), 0).indexed(copy, scale).data());
        let distance_from = |asm: &mut Assembler, start: u64| {
            asm.load_address(spare.full(), Target::Original(start));
            emit!(asm, Code::Mov_r64_rm64, copy, original);
            emit!(asm, Code::Sub_r64_rm64, copy, spare.full());
        };
        distance_from(asm, text.start);
        emit!(asm, Code::Cmp_rm64_imm32, copy, (text.end - text.start) as i32);
        asm.branch(Code::Jae_rel32_64, Target::Label(elsewhere));
        emit!(asm, Code::Shr_rm32_imm8, low, jump_table::STRIDE.ilog2());
        asm.load_address(spare.full(), Target::JumpTable);
        emit!(asm, Code::Mov_r64_rm64, spare.full(), in_table(8));
        // The shift takes its count modulo the stride, of which the text's address is a multiple.
        emit!(asm, Code::VEX_Shrx_r32_rm32_r32, low, spare.dword(), position);
        emit!(asm, Code::Test_rm32_imm32, low, 1);
        asm.branch(Code::Je_rel32_64, Target::Label(unknown));
        emit!(asm, Code::Popcnt_r32_rm32, low, low);
        emit!(asm, Code::Shr_rm64_imm8, spare.full(), 32);
        emit!(asm, Code::Add_r32_rm32, low, spare.dword());
        asm.load_address(spare.full(), Target::JumpTable);
        emit!(asm, Code::Movsxd_r64_rm32, copy, in_table(4));
        emit!(asm, Code::Add_r64_rm64, copy, spare.full());
        asm.bind(done);
        self.out_of_line(elsewhere, |masker| {
            emit!(masker.asm, Code::Mov_r64_rm64, copy, original);
            masker.asm.jump(Target::Label(done));
        });
        self.out_of_line(unknown, |masker| {
            distance_from(&mut masker.asm, 0);
            emit!(masker.asm, Code::Mov_rm64_r64, Memory::thread(tls::ARGUMENT).data(), copy);
            masker.request(request::UNDISCOVERED);
        });
    }

    /// The runtime either makes the call, and leaves zero in rcx, or lets the instruction run.
    pub(super) fn syscall(&mut self) {
        const JRCXZ_OVER_SYSCALL: [u8; 2] = [0xe3, 2];
        self.settle();
        self.has_borrowed = false;
        // A forked child would draw the same masks from it.
        self.assume_generator(None);
        self.asm.mark_safe_point();
        self.request(request::SYSCALL);
        self.asm.bytes(&JRCXZ_OVER_SYSCALL);
        self.asm.mark_safe_point();
        emit!(self.asm, Code::Syscall);
    }
}
