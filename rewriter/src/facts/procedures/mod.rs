//! Facts that cross functions and modules: where each call leads, and each function as a graph of instructions with
//! the values that flow through it.

mod call_graph;
mod cases;
mod evaluation;
mod hindsight;
mod joins;
mod procedure;
mod program;
mod tails;
mod values;

pub use call_graph::CallGraph;
pub use procedure::{Node, NodeId, Procedure, Step, is_marker, marks_public_flags};
pub use program::{Bulk, Callee, Code, Program, Site};
pub use values::{Access, Difference, Slot, Value, ValueId};

use crate::facts::Registers;

/// The bits of `Registers`, each of which is followed on its own.
pub const REGISTERS: usize = Registers::BITS;
pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RDX: usize = 2;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;
pub const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, RCX, 8, 9];

/// A vector counts as its lower half.
pub fn members(set: Registers) -> impl Iterator<Item = usize> {
    let bits = std::iter::successors(Some((set - Registers::UPPER_HALVES).0), |bits| {
        Some(bits & bits.wrapping_sub(1))
    });
    bits.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
}

/// What an instruction's results depend on. A conditional move may keep its destination.
pub fn inputs(node: &Node) -> Registers {
    let is_conditional = node.instruction.condition_code() != iced_x86::ConditionCode::None;
    let kept = if is_conditional && node.instruction.op_count() == 2 {
        node.effects.writes
    } else {
        Registers::NONE
    };
    node.effects.reads | kept
}
