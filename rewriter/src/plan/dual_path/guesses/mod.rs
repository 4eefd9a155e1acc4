//! Follows data through the code, to find the secret branches that training cannot see.
//!
//! These analyses guess where a binary does not say, as about the extent of a variable. A wrong guess
//! changes which branches are protected, never what the program computes: the emitter relies only on
//! the stack pointer's values.

mod evaluation;
mod memory;
mod pointees;
mod secrecy;
mod taint;
mod uses;
mod values;

pub use pointees::Pointees;
pub use secrecy::Secrecy;
pub use taint::Taint;
pub use values::{Difference, Location, Slot, Value, ValueId, Values};

use crate::facts::Registers;

/// The bits of `Registers`, each of which is followed on its own.
const REGISTERS: usize = Registers::BITS;
const RAX: usize = 0;
const RCX: usize = 1;
const RDX: usize = 2;
const RSP: usize = 4;
const RBP: usize = 5;
const RSI: usize = 6;
const RDI: usize = 7;
const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, RCX, 8, 9];

/// A vector counts as its lower half.
fn members(set: Registers) -> impl Iterator<Item = usize> {
    let bits = std::iter::successors(Some((set - Registers::UPPER_HALVES).0), |bits| {
        Some(bits & bits.wrapping_sub(1))
    });
    bits.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
}

/// What an instruction's results depend on. A conditional move may keep its destination.
fn inputs(node: &super::procedure::Node) -> Registers {
    let is_conditional = node.instruction.condition_code() != iced_x86::ConditionCode::None;
    let kept = if is_conditional && node.instruction.op_count() == 2 {
        node.effects.writes
    } else {
        Registers::NONE
    };
    node.effects.reads | kept
}
