//! Templates for gathers and masked moves, which access only the elements that a register selects.

use iced_x86::{Instruction, OpKind, Register};

use super::access::{vector_load, vector_xor};
use super::operands::with_memory;
use super::{Freshness, Masker};
use crate::assembler::{Memory, emit};
use crate::code::Vector;

impl Masker<'_> {
    pub(super) fn selective(&mut self, instruction: &Instruction) {
        let place = self.address(instruction);
        let mut on_masks = with_memory(instruction, Memory { segment: Register::GS, ..place });
        let is_store = instruction.op0_kind() == OpKind::Memory;
        let value = instruction.op_register(if is_store { 2 } else { 0 });
        let bytes = value.size();
        // The instruction writes its destination after the masks are in here.
        self.pin(Vector::of(value));
        let other = self.vector().sized(bytes);
        let (asm, xor) = (&mut self.asm, vector_xor(bytes));

        if !is_store {
            on_masks.set_op0_register(other);
            if instruction.is_vsib() {
                // A gather keeps the elements that it skips, and clears its selector.
                emit!(asm, xor, other, other, other);
                let selector = self.vector().sized(bytes);
                emit!(self.asm, vector_load(bytes), selector, instruction.op2_register());
                on_masks.set_op2_register(selector);
            }
            self.asm.put(on_masks);
            self.asm.put(*instruction);
            emit!(self.asm, xor, value, value, other);
        } else if self.site.freshness == Freshness::Public {
            asm.put(*instruction);
            emit!(asm, xor, other, other, other);
            on_masks.set_op2_register(other);
            asm.put(on_masks);
        } else {
            let mask = self.mask_for(place, bytes).sized(bytes);
            emit!(self.asm, xor, other, value, mask);
            let mut on_data = *instruction;
            on_masks.set_op2_register(mask);
            on_data.set_op2_register(other);
            self.asm.put(on_masks);
            self.asm.put(on_data);
        }
    }
}
