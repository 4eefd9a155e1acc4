//! Templates for instructions that push and pop.

use iced_x86::{Code, Mnemonic, OpKind, Register};
use tacit_abi::tls;

use super::access::Value;
use super::{Freshness, Masker, Step};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Memory, emit};

pub fn top(offset: i64) -> Memory {
    Memory::at(Register::RSP, offset)
}

impl Masker<'_> {
    pub(super) fn stack(&mut self, step: Step) {
        let instruction = step.instruction;
        match (instruction.mnemonic(), instruction.op0_kind()) {
            (Mnemonic::Pushfq, _) if self.action.freshness != Freshness::Public => {
                let flags = self.flags_in_gpr();
                self.push(Value::spare(flags));
            }
            (Mnemonic::Pushfq, _) => {
                self.asm.put(*instruction);
                self.clear_mask(top(0), 8);
            }
            (Mnemonic::Popfq, _) => {
                self.unmask_top();
                self.asm.put(*instruction);
            }
            (Mnemonic::Leave, _) => {
                emit!(self.asm, Code::Mov_r64_rm64, Register::RSP, Register::RBP);
                self.pop(Gpr::RBP);
            }
            (Mnemonic::Pop, OpKind::Register) if instruction.op0_register() != Register::RSP => {
                self.pop(Gpr::of(instruction.op0_register()));
            }
            (Mnemonic::Pop, kind) => {
                let value = self.gpr();
                self.pop(value);
                if kind == OpKind::Register {
                    return emit!(self.asm, Code::Mov_r64_rm64, Register::RSP, value.full());
                }
                let to = self.address(instruction);
                self.store_gpr(to, Value::spare(value), 8);
                // The stack pointer has moved since any earlier store.
                self.borrowed.draw = None;
            }
            (_, OpKind::Register) if self.action.slots_to_clear.is_some() => {
                if let Some(count @ 1..) = self.action.slots_to_clear {
                    self.clear_next_slots(count.into());
                }
                self.asm.put(*instruction);
            }
            (_, OpKind::Register) => {
                let register = Gpr::of(instruction.op0_register());
                self.push(Value { register, is_spare: !(step.live_after | Gpr::RSP).intersects(register) });
            }
            (_, OpKind::Memory) => {
                let (value, from) = (self.gpr(), self.address(instruction));
                self.load_gpr(value, from, 8);
                self.push(Value::spare(value));
            }
            _ if self.action.freshness == Freshness::Public => {
                self.asm.put(*instruction);
                self.clear_mask(top(0), 8);
            }
            _ => {
                let value = self.gpr();
                emit!(self.asm, Code::Mov_rm64_imm32, value.full(), instruction.immediate(0) as i32);
                self.push(Value::spare(value));
            }
        }
    }

    /// A register with what `pushfq` would push. The status flags, which may be secret, never reach memory.
    fn flags_in_gpr(&mut self) -> Gpr {
        /// The status flags that `lahf` gives, and the position of the one that it lacks.
        const LOW_FLAGS: i32 = 0xd5;
        const OVERFLOW_BIT: i32 = 11;
        let [all, part] = [(); 2].map(|()| self.gpr_among(Registers::GENERAL - Gpr::RAX));
        let saved = self.save_flags();
        emit!(self.asm, Code::Sub_r32_rm32, all.dword(), all.dword());
        self.read_flags(all);
        let asm = &mut self.asm;
        emit!(asm, Code::And_rm32_imm32, all.dword(), !LOW_FLAGS);
        emit!(asm, Code::VEX_Rorx_r32_rm32_imm8, part.dword(), saved.dword(), 8);
        emit!(asm, Code::And_rm32_imm32, part.dword(), LOW_FLAGS);
        emit!(asm, Code::Or_r32_rm32, all.dword(), part.dword());
        emit!(asm, Code::Movzx_r32_rm8, part.dword(), saved.sized(1));
        emit!(asm, Code::Shl_rm32_imm8, part.dword(), OVERFLOW_BIT);
        emit!(asm, Code::Or_r32_rm32, all.dword(), part.dword());
        self.restore_flags(Some(saved));
        all
    }

    /// Reads all the flags through the runtime's stack, as the program's own may have no room.
    pub(super) fn read_flags(&mut self, to: Gpr) {
        let (asm, to) = (&mut self.asm, to.full());
        emit!(asm, Code::Mov_r64_rm64, to, Memory::thread(tls::RUNTIME_STACK).data());
        emit!(asm, Code::Xchg_rm64_r64, to, Register::RSP);
        emit!(asm, Code::Pushfq);
        emit!(asm, Code::Xchg_rm64_r64, to, Register::RSP);
        emit!(asm, Code::Mov_r64_rm64, to, Memory::at(to, 0).data());
    }

    fn push(&mut self, value: Value<Gpr>) {
        if self.action.freshness == Freshness::Public {
            emit!(self.asm, Code::Push_r64, value.register.full());
            return self.mark_public(top(0), 8);
        }
        // Any other store has two paths, or more to write afterwards.
        let may_push = self.action.freshness == Freshness::Always && !self.keeps_secrecy();
        self.may_push = may_push;
        self.store_gpr(top(-8), value, 8);
        let has_pushed = may_push && !std::mem::take(&mut self.may_push);
        if !has_pushed {
            emit!(self.asm, Code::Lea_r64_m, Register::RSP, top(-8).data());
        }
    }

    fn pop(&mut self, to: Gpr) {
        self.borrowed.draw = None;
        if self.flags_matter || self.keeps_secrecy() {
            self.load_gpr(to, top(0), 8);
            return emit!(self.asm, Code::Lea_r64_m, Register::RSP, top(8).data());
        }
        emit!(self.asm, Code::Pop_r64, to.full());
        emit!(self.asm, Code::Xor_r64_rm64, to.full(), top(-8).mask());
    }

    /// Decodes the word on top of the stack in place, for an instruction that must pop it itself.
    pub(super) fn unmask_top(&mut self) {
        self.isolated(|masker| {
            let value = masker.gpr_among(Registers::GENERAL);
            masker.load_gpr(value, top(0), 8);
            emit!(masker.asm, Code::Mov_rm64_r64, top(0).data(), value.full());
            masker.clear_mask(top(0), 8);
        });
    }
}
