//! Templates for gathers and masked moves, which access only the elements that a register selects.

use iced_x86::{Instruction, OpKind, Register};

use super::access::{vector_load, vector_xor};
use super::operands::with_memory;
use super::secrecy::vector_and_not;
use super::{Freshness, Masker};
use crate::assembler::{Memory, emit};
use crate::code::Vector;

fn behind_gs(instruction: &Instruction, place: Memory) -> Instruction {
    with_memory(instruction, Memory { segment: Register::GS, ..place })
}

impl Masker<'_> {
    pub(super) fn selective(&mut self, instruction: &Instruction) {
        let place = self.address(instruction);
        let is_store = instruction.op0_kind() == OpKind::Memory;
        let value = instruction.op_register(if is_store { 2 } else { 0 });
        let bytes = value.size();
        // The instruction writes its destination after the masks are in here.
        self.pin(Vector::of(value));
        let (other, xor) = (self.vector().sized(bytes), vector_xor(bytes));

        if !is_store {
            self.load_selected(behind_gs(instruction, place), other);
            if self.keeps_secrecy() {
                let (secrecy, public) = (self.secrecy_of(place), self.vector().sized(bytes));
                self.load_selected(behind_gs(instruction, secrecy), public);
                emit!(self.asm, vector_and_not(bytes), other, public, other);
            }
            self.asm.put(*instruction);
            emit!(self.asm, xor, value, value, other);
        } else if self.site.freshness == Freshness::Public {
            self.asm.put(*instruction);
            emit!(self.asm, xor, other, other, other);
            self.store_selected(behind_gs(instruction, place), other);
        } else {
            let mask = self.mask_for(place, bytes).sized(bytes);
            emit!(self.asm, xor, other, value, mask);
            self.store_selected(behind_gs(instruction, place), mask);
            self.store_selected(*instruction, other);
            if self.keeps_secrecy() {
                let secrecy = self.secrecy_of(place);
                emit!(self.asm, xor, other, other, other);
                self.store_selected(behind_gs(instruction, secrecy), other);
            }
        }
    }

    /// Zeroes the elements that are not selected, and keeps the selector.
    fn load_selected(&mut self, mut load: Instruction, to: Register) {
        load.set_op0_register(to);
        if load.is_vsib() {
            // A gather keeps the elements that it skips, and clears its selector.
            let bytes = to.size();
            emit!(self.asm, vector_xor(bytes), to, to, to);
            let selector = self.briefly(Self::vector).sized(bytes);
            emit!(self.asm, vector_load(bytes), selector, load.op2_register());
            load.set_op2_register(selector);
        }
        self.asm.put(load);
    }

    fn store_selected(&mut self, mut store: Instruction, from: Register) {
        store.set_op2_register(from);
        self.asm.put(store);
    }
}
