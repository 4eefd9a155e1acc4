//! Templates for instructions that must reach memory themselves: atomic ones, and those that save state.
//!
//! An atomic instruction runs as it is on a word without a mask. On any other it becomes a
//! compare-and-swap loop under that mask, which never changes, so other threads never see half an update.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use tacit_abi::{request, tls};

use super::operands::{is_high_byte, with_memory, with_register};
use super::{BySize, Masker, words};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Memory, Target, emit};

/// Where `save_flags` leaves the carry flag.
const SAVED_CARRY: i32 = 8;

fn unlocked(instruction: &Instruction) -> Instruction {
    let mut plain = *instruction;
    plain.set_has_lock_prefix(false);
    plain.set_has_xacquire_prefix(false);
    plain.set_has_xrelease_prefix(false);
    plain
}

impl Masker<'_> {
    pub(super) fn in_place(&mut self, instruction: &Instruction) {
        let (place, bytes) = (self.address(instruction), instruction.memory_size().size());
        if !(1..=16).contains(&bytes) {
            return self.state_transfer(instruction, place, bytes);
        }
        let flags = self.flags_matter.then(|| self.save_flags());
        self.flags_matter = false;
        let (masked, done) = (self.asm.new_label(), self.asm.new_label());
        for (offset, size) in words(bytes) {
            emit!(self.asm, BySize::COMPARE_CONSTANT.of(size), place.plus(offset).mask(), 0);
            self.asm.branch(Code::Jne_rel32_64, Target::Label(masked));
        }
        self.restore_flags(flags);
        self.asm.put(*instruction);
        self.asm.bind(done);
        self.out_of_line(masked, |masker| {
            masker.isolated(|masker| match instruction.mnemonic() {
                Mnemonic::Cmpxchg8b | Mnemonic::Cmpxchg16b => masker.swap_pair(instruction, place, flags),
                _ => masker.swap_until_done(instruction, place, flags),
            });
            masker.asm.jump(Target::Label(done));
        });
    }

    fn gpr_besides_rax(&mut self) -> Gpr {
        self.gpr_among(Registers::GENERAL - Gpr::RAX)
    }

    /// Puts the address in a register of its own. Any fault on reading comes now, before the mask is known.
    fn reach(&mut self, place: Memory, bytes: usize) -> Memory {
        let address = self.gpr_besides_rax();
        emit!(self.asm, BySize::LOAD.of(bytes), address.sized(bytes.max(4)), place.data());
        emit!(self.asm, Code::Lea_r64_m, address.full(), place.data());
        Memory::at(address.full(), 0)
    }

    /// Changes memory by a loop on copies of the registers. Then the instruction's register form runs on
    /// the value that was replaced, which gives the registers and flags that the original would have left.
    fn swap_until_done(&mut self, instruction: &Instruction, place: Memory, flags: Option<Gpr>) {
        const SWAP: BySize = BySize([
            Code::Cmpxchg_rm8_r8,
            Code::Cmpxchg_rm16_r16,
            Code::Cmpxchg_rm32_r32,
            Code::Cmpxchg_rm64_r64,
        ]);
        let bytes = instruction.memory_size().size();
        let source = (instruction.op1_kind() == OpKind::Register && instruction.op_count() == 2)
            .then(|| instruction.op1_register());
        self.pin(Gpr::RAX);
        let value = self.gpr();
        let word = self.reach(place, bytes);
        let mask = self.applied_mask(word, bytes).full();
        let (rax, old_rax) = (Gpr::RAX.full(), self.gpr());
        let operand = source.map(|source| {
            let copy = self.gpr();
            match is_high_byte(source) {
                true => {
                    emit!(self.asm, Code::VEX_Rorx_r32_rm32_imm8, copy.dword(), Gpr::of(source).dword(), 8)
                }
                false => emit!(self.asm, Code::Mov_r64_rm64, copy.full(), Gpr::of(source).full()),
            }
            copy
        });
        let decode = |masker: &mut Self| {
            emit!(masker.asm, Code::Mov_r64_rm64, value.full(), rax);
            emit!(masker.asm, Code::Xor_r64_rm64, value.full(), mask);
        };

        emit!(self.asm, Code::Mov_r64_rm64, old_rax.full(), rax);
        emit!(self.asm, BySize::LOAD.of(bytes), Gpr::RAX.sized(bytes.max(4)), word.data());
        let again = self.asm.label_here();
        decode(self);
        if let (Mnemonic::Adc | Mnemonic::Sbb, Some(flags)) = (instruction.mnemonic(), flags) {
            let saved = if flags == Gpr::RAX { old_rax } else { flags };
            emit!(self.asm, Code::Bt_rm32_imm8, saved.dword(), SAVED_CARRY);
        }
        self.compute(instruction, value, operand, old_rax);
        emit!(self.asm, Code::Xor_r64_rm64, value.full(), mask);
        let swap = Instruction::with2(SWAP.of(bytes), word.data(), value.sized(bytes));
        self.asm.try_put(swap.map(|mut swap| {
            swap.set_has_lock_prefix(true);
            swap
        }));
        self.asm.branch(Code::Jne_rel32_64, Target::Label(again));

        decode(self);
        emit!(self.asm, Code::Mov_r64_rm64, rax, old_rax.full());
        self.restore_flags(flags);
        let mut form = with_register(&unlocked(instruction), value.sized(bytes));
        let Some((high, copy)) = source.filter(|&source| is_high_byte(source)).zip(operand) else {
            return self.asm.put(form);
        };
        // Few registers can be encoded beside `ah` and its kin, so the copy stands in, and is then moved back.
        let low = Gpr::of(high).sized(1);
        form.set_op1_register(copy.sized(1));
        self.asm.put(form);
        emit!(self.asm, Code::Xchg_rm8_r8, high, low);
        emit!(self.asm, Code::Mov_r8_rm8, low, copy.sized(1));
        emit!(self.asm, Code::Xchg_rm8_r8, high, low);
    }

    /// Turns `value` into what the instruction would store over it, and changes no other register.
    fn compute(&mut self, instruction: &Instruction, value: Gpr, operand: Option<Gpr>, expected: Gpr) {
        let bytes = instruction.memory_size().size();
        let mut form = with_register(&unlocked(instruction), value.sized(bytes));
        match (instruction.mnemonic(), operand) {
            (Mnemonic::Xchg, Some(new)) => emit!(self.asm, Code::Mov_r64_rm64, value.full(), new.full()),
            (Mnemonic::Xadd, Some(more)) => emit!(self.asm, Code::Add_r64_rm64, value.full(), more.full()),
            (Mnemonic::Cmpxchg, Some(new)) => {
                emit!(self.asm, BySize::COMPARE.of(bytes), value.sized(bytes), expected.sized(bytes));
                emit!(self.asm, Code::Cmove_r64_rm64, value.full(), new.full());
            }
            (_, Some(operand)) => {
                form.set_op1_register(operand.sized(bytes));
                self.asm.put(form);
            }
            (_, None) => self.asm.put(form),
        }
    }

    /// `cmpxchg8b` and `cmpxchg16b` run as they are, with the masks applied to their four registers.
    fn swap_pair(&mut self, instruction: &Instruction, place: Memory, flags: Option<Gpr>) {
        const HALVES: [[Register; 2]; 2] = [[Register::RAX, Register::RBX], [Register::RDX, Register::RCX]];
        let half = instruction.memory_size().size() / 2;
        let pair = self.reach(place, half);
        let masks = [0, half].map(|offset| self.applied_mask(pair.plus(offset), half).full());
        let toggle = |masker: &mut Self| {
            for (registers, mask) in HALVES.into_iter().zip(masks) {
                registers
                    .into_iter()
                    .for_each(|register| emit!(masker.asm, Code::Xor_r64_rm64, register, mask));
            }
        };
        toggle(self);
        self.restore_flags(flags);
        self.asm.put(with_memory(instruction, pair));
        let outcome = self.save_flags();
        toggle(self);
        self.restore_flags(Some(outcome));
    }

    /// Has the runtime remove the masks from a state-saving area, then runs the instruction as it is.
    fn state_transfer(&mut self, instruction: &Instruction, place: Memory, bytes: usize) {
        // No register can be parked, as the instruction may use every vector.
        let (rax, argument) = (Gpr::RAX.full(), Memory::thread(tls::ARGUMENT).data());
        emit!(self.asm, Code::Mov_rm64_r64, argument, rax);
        emit!(self.asm, Code::Lea_r64_m, rax, place.data());
        emit!(self.asm, Code::Xchg_rm64_r64, argument, rax);
        self.request(if bytes == 0 { request::UNMASK_XSAVE } else { request::UNMASK | (bytes as u32) << 8 });
        // Saving or restoring state involves every vector register.
        self.settle();
        self.asm.put(*instruction);
    }
}
