//! Finds where an indirect jump may lead within its function.

use std::ops::Bound::{Excluded, Unbounded};

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::procedure::is_marker;
use super::program::Code;
use crate::facts::{Block, Exit, addresses_taken};

/// The cases of the jump that ends a block: those in its own table if that is plain to see, and else all of the function's.
pub fn of(code: &Code, block: &Block) -> Vec<u64> {
    let graph = &code.graph;
    if block.exit != Exit::IndirectJump || graph.last_of(block).is_ip_rel_memory_operand() {
        return Vec::new();
    }
    let open = &graph.functions[block.function].jump_targets;
    let is_case = |address: &u64| {
        let index = graph.index_of(graph.past_padding(*address));
        index.is_some_and(|index| open.contains(&graph.block_containing(index)))
            && !code.starts.contains(address)
    };
    let mut listed: Vec<_> = entries(code, block).into_iter().flatten().take_while(is_case).collect();
    listed.sort_unstable();
    listed.dedup();
    if !listed.is_empty() {
        return listed;
    }
    let firsts =
        open.iter().map(|&id| (&graph.blocks[id], &graph.instructions[graph.blocks[id].instructions.start]));
    let cases = firsts.filter(|(target, first)| {
        target.is_pointed_to || first.mnemonic() != Mnemonic::Nop || is_marker(first)
    });
    cases.map(|(_, first)| first.ip()).filter(|address| !code.starts.contains(address)).collect()
}

/// Whether an instruction indexes an array of words at a fixed address.
pub fn indexes_words(instruction: &Instruction) -> bool {
    instruction.memory_base() == Register::None && instruction.memory_index_scale() == 8
}

/// What the jump's table holds, up to the next thing that the function names.
fn entries<'a>(code: &'a Code, block: &Block) -> Option<impl Iterator<Item = u64> + 'a> {
    let (graph, image) = (&code.graph, &code.image);
    let function = || graph.instructions_of(&graph.functions[block.function]);
    let (jump, before) = graph.instructions[block.instructions.clone()].split_last()?;
    let setter_of = |register: Register| {
        before.iter().rfind(|it| it.op_count() > 1 && it.op0_register().full_register() == register)
    };
    let last = if jump.op0_kind() == OpKind::Memory { jump } else { setter_of(jump.op0_register())? };
    let is_absolute = indexes_words(last);
    let table = match last.mnemonic() {
        _ if is_absolute => last.memory_displacement64(),
        // Each entry is a distance from the table. Its address may have been taken before a loop.
        Mnemonic::Add if last.op1_kind() == OpKind::Register => {
            let takes = |it: &&Instruction| {
                it.mnemonic() == Mnemonic::Lea && it.op0_register() == last.op1_register()
            };
            let mut taken = match setter_of(last.op1_register()) {
                Some(setter) => Vec::from_iter(Some(setter).filter(takes)),
                None => function().filter(takes).collect(),
            }
            .into_iter()
            .map(|it| addresses_taken(it, image));
            taken.next()?.filter(|&first| taken.all(|other| other == Some(first)))?
        }
        _ => return None,
    };
    let named =
        function().flat_map(|it| addresses_taken(it, image).into_iter().chain([it.memory_displacement64()]));
    // Another function's table of addresses may follow at once.
    let next_table = code.word_tables.range((Excluded(table), Unbounded)).next().filter(|_| is_absolute);
    let named = named.chain(next_table.copied());
    let bytes =
        image.bytes(table, named.filter(|&it| it > table).min().map_or(u64::MAX, |next| next - table));
    let entry = move |bytes: &[u8]| match *bytes {
        [a, b, c, d] => table.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()),
        _ => bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)),
    };
    // Compilers send the cases that cannot occur to just past the function.
    let end = function().map(Instruction::next_ip).max();
    Some(bytes.chunks_exact(if is_absolute { 8 } else { 4 }).map(entry).filter(move |&it| Some(it) != end))
}
