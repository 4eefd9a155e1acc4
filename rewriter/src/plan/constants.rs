//! Finds the accesses whose operands never have a mask.

use iced_x86::{Instruction, Register};
use rayon::prelude::*;
use tacit_abi::tls;
use tacit_elf::Image;

use super::{Action, Form, has_bit_offset};
use crate::facts::{Doors, Facts, bounded_operands};

pub fn mark_plain(actions: &mut [Action], facts: &Facts, doors: &Doors) {
    let Facts { graph, image, .. } = facts;
    for (action, instruction) in actions.iter_mut().zip(&graph.instructions) {
        action.is_plain = names_plain_place(instruction, image);
    }
    let is_fixed = !image.is_position_independent();
    let reads_table = |(index, starts): (usize, std::ops::Range<u64>)| {
        let load = &graph.instructions[index];
        let is_simple = Form::of(load) == Form::Load && !load.has_segment_prefix() && !has_bit_offset(load);
        let len = starts.end - 1 - starts.start + load.memory_size().size() as u64;
        let is_in_one_segment = image.bytes(starts.start, len).len() as u64 == len;
        (is_simple && is_in_one_segment && image.is_constant(starts.start..starts.start + len))
            .then_some(index)
    };
    let operands =
        graph.functions.par_iter().flat_map_iter(|it| bounded_operands(graph, doors, it, is_fixed));
    for index in operands.filter_map(reads_table).collect::<Vec<_>>() {
        actions[index].is_plain = true;
    }
}

/// Whether the operand is one of the module's constants, or a word of the thread's header that stays public.
fn names_plain_place(instruction: &Instruction, image: &Image) -> bool {
    let start = instruction.memory_displacement64();
    let bytes = instruction.memory_size().size() as u64;
    match (instruction.segment_prefix(), instruction.memory_base(), instruction.memory_index()) {
        _ if has_bit_offset(instruction) => false,
        (Register::FS, Register::None, Register::None) => {
            bytes <= 8 && tls::PUBLIC_WORDS.iter().any(|&word| u64::from(word) == start)
        }
        (Register::None, Register::RIP, _) => image.is_constant(start..start.saturating_add(bytes)),
        _ => false,
    }
}
