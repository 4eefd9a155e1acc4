//! Finds the stores that fill arrays. Keys and big numbers are arrays, and lock-free variables are single words.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::{Action, Form, Freshness};
use crate::facts::{BlockId, Gpr, Graph, Provenance, Registers};

/// A 256-bit key is four words. Fewer copies side by side are more likely the fields of a structure.
const FEWEST_COPIES: usize = 4;
const FEWEST_RESULTS: usize = 3;

/// For each instruction, whether it stores a variable beside others in its block, or advances through memory in a loop.
pub fn find(graph: &Graph, loops: &[Vec<BlockId>], results: &[Provenance]) -> Vec<bool> {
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
        // An inlined `memcpy` of a variable length writes a word at each end.
        if stores.iter().any(|&index| writes_tail(&graph.instructions[index])) {
            stores.iter().for_each(|&index| fills_array[index] |= results[index] == Provenance::Copied);
        }
    }
    for blocks in loops {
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

/// Whether the store ends at a pointer plus a length in bytes.
fn writes_tail(store: &Instruction) -> bool {
    let bytes = store.memory_size().size() as i64;
    bytes > 1
        && store.memory_index() != Register::None
        && store.memory_index_scale() == 1
        && store.memory_displacement64() as i64 == -bytes
}

/// Fills in `Action::owned_words`, from the fresh stores that lie side by side in each block.
pub fn note_owned_words(actions: &mut [Action], graph: &Graph) {
    for block in &graph.blocks {
        // Each store, with how many instructions have changed the registers of its address so far.
        let mut changes = [0u32; 16];
        let mut stores = Vec::new();
        for index in block.instructions.clone() {
            let store = &graph.instructions[index];
            if actions[index].freshness == Freshness::Always && Form::of(store) == Form::Store {
                let ((base, offset, bytes), start) = position(store);
                let age = |it: Register| if it.is_gpr() { changes[usize::from(Gpr::of(it).0)] } else { 0 };
                let origin = (
                    store.segment_prefix(),
                    base,
                    offset,
                    store.memory_index_scale(),
                    age(base),
                    age(offset),
                );
                stores.push((origin, start, start.saturating_add(bytes as i64), index));
            }
            for (number, count) in (0..).zip(&mut changes) {
                *count += u32::from(graph.effects[index].writes.intersects(Gpr(number)));
            }
        }
        stores.sort_unstable();
        for run in stores.chunk_by(|one, next| one.0 == next.0 && next.1 <= one.2) {
            let (first, last) = (run[0].1, run[run.len() - 1].2);
            for &(_, start, end, index) in run.iter().filter(|it| it.2 - it.1 < 4) {
                let fits = |&lead: &i64| {
                    let covered = (lead + end - start + 3) & !3;
                    start - first >= lead && last - start >= covered - lead
                };
                actions[index].owned_words = (0..4).filter(fits).fold(0, |bits, lead| bits | 1 << lead);
            }
        }
    }
}

/// A store's base, index and size, and then its displacement.
fn position(store: &Instruction) -> ((Register, Register, usize), i64) {
    (
        (store.memory_base(), store.memory_index(), store.memory_size().size()),
        store.memory_displacement64() as i64,
    )
}

/// Whether the instruction moves a register on by a stride.
fn is_step(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Inc | Mnemonic::Dec => true,
        Mnemonic::Add | Mnemonic::Sub => instruction.op1_kind() != OpKind::Memory,
        Mnemonic::Lea => {
            instruction.memory_base().full_register() == instruction.op0_register().full_register()
                && instruction.memory_index() == Register::None
        }
        _ => false,
    }
}
