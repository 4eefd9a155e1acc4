//! Templates for instructions that push and pop.

use iced_x86::{Code, Mnemonic, OpKind, Register};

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

    fn push(&mut self, value: Value<Gpr>) {
        if self.action.freshness == Freshness::Public {
            emit!(self.asm, Code::Push_r64, value.register.full());
            return self.mark_public(top(0), 8);
        }
        self.store_gpr(top(-8), value, 8);
        emit!(self.asm, Code::Lea_r64_m, Register::RSP, top(-8).data());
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
