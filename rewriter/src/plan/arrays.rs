//! Finds the stores that fill arrays. Keys and big numbers are arrays, and lock-free variables are single words.

use iced_x86::{Instruction, Mnemonic, Register};

use super::Form;
use crate::facts::{Gpr, Graph, Provenance, Registers, loops};

/// A 256-bit key is four words. Fewer copies side by side are more likely the fields of a structure.
const FEWEST_COPIES: usize = 4;
const FEWEST_RESULTS: usize = 3;

/// For each instruction, whether it stores a variable beside others in its block, or advances through memory in a loop.
pub fn find(graph: &Graph, results: &[Provenance]) -> Vec<bool> {
    let is_candidate = |&index: &usize| {
        results[index] != Provenance::Constant
            && matches!(Form::of(&graph.instructions[index]), Form::Store | Form::Update)
    };
    let mut fills_array = vec![false; graph.instructions.len()];
    for block in &graph.blocks {
        let mut stores: Vec<_> = block.instructions.clone().filter(is_candidate).collect();
        stores.sort_by_key(|&index| position(&graph.instructions[index]));
        let follows = |&one: &usize, &next: &usize| {
            let [(shape, at), (next_shape, next_at)] =
                [one, next].map(|index| position(&graph.instructions[index]));
            shape == next_shape && [0, shape.2 as i64].contains(&next_at.wrapping_sub(at))
        };
        for run in stores.chunk_by(follows) {
            let [(shape, first), (_, last)] =
                [run[0], run[run.len() - 1]].map(|index| position(&graph.instructions[index]));
            let elements = last.wrapping_sub(first) as usize / shape.2 + 1;
            let fewest = |index: usize| {
                if results[index] == Provenance::Copied { FEWEST_COPIES } else { FEWEST_RESULTS }
            };
            run.iter().for_each(|&index| fills_array[index] = elements >= fewest(index));
        }
    }
    for blocks in loops(graph, 0..graph.blocks.len()) {
        let indices = || blocks.iter().flat_map(|&block| graph.blocks[block].instructions.clone());
        let mut stepped = Registers::NONE;
        let mut replaced = Registers::NONE;
        for index in indices() {
            let set = if is_step(&graph.instructions[index]) { &mut stepped } else { &mut replaced };
            *set |= graph.effects[index].writes;
        }
        let advances =
            |register: Register| register.is_gpr() && (stepped - replaced).intersects(Gpr::of(register));
        for index in indices().filter(is_candidate) {
            let store = &graph.instructions[index];
            fills_array[index] |= advances(store.memory_base()) || advances(store.memory_index());
        }
    }
    fills_array
}

/// A store's base, index and size, and then its displacement.
fn position(store: &Instruction) -> ((Register, Register, usize), i64) {
    (
        (store.memory_base(), store.memory_index(), store.memory_size().size()),
        store.memory_displacement64() as i64,
    )
}

/// Whether the instruction moves a register on by a constant.
fn is_step(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Inc | Mnemonic::Dec => true,
        Mnemonic::Add | Mnemonic::Sub => instruction.try_immediate(1).is_ok(),
        Mnemonic::Lea => {
            instruction.memory_base().full_register() == instruction.op0_register().full_register()
                && instruction.memory_index() == Register::None
        }
        _ => false,
    }
}
