//! Gives new code its addresses and its tables, and writes the file that holds it.

mod address_map;
pub mod detours;
pub mod dual_path;
mod handlers;
mod homes;
mod jump_table;
mod output;
mod runtime;
#[cfg(test)]
mod tests;
mod trampolines;
mod unwind;

use std::collections::BTreeMap;

pub use address_map::AddressMap;
pub use homes::HomeTables;
use jump_table::JumpTable;
use output::{Additions, Layout};
pub use runtime::ProgramSettings;
use rustc_hash::FxHashSet;
use tacit_elf::{NewAddress, OriginalAddress, Problem, Symbol, names, origins};

use crate::facts::Facts;
use crate::lower::{Lowered, Outcome};

/// What the file needs to say beyond its code.
pub struct Settings<'a> {
    pub name: &'a str,
    /// The hash of the file that training saw, by which tools know the result.
    pub source_sha256: &'a str,
    /// Only the program has these, and the runtime.
    pub program: Option<&'a ProgramSettings>,
    /// Lazy binding saves registers unmasked, so it is turned off where the file has room to say so.
    pub bind_now: bool,
}

pub struct Linked {
    pub bytes: Vec<u8>,
    /// Whether the file binds all its symbols as it is loaded.
    pub binds_now: bool,
}

pub fn link(
    facts: &Facts,
    lowered: &Lowered,
    homes: &HomeTables,
    settings: &Settings,
) -> Result<Linked, Problem> {
    let Facts { image, linkage, graph, .. } = facts;
    let jump_table = JumpTable::new(graph, image.text_pages());
    let layout =
        Layout::new(image, linkage, settings.program.is_some(), lowered.len as u64, jump_table.len())?;
    let map = AddressMap::new(graph, lowered, layout.code);
    let entries = entries(facts, &map);
    let original = |index: usize| OriginalAddress::new(graph.instructions[index].ip());
    let additions = Additions {
        name: settings.name.as_bytes(),
        map: &map,
        trampolines: image.code_ranges.iter().map(|range| trampolines::fill(range, &entries)).collect(),
        jump_table: jump_table.encode(&map, layout.jump_table),
        origins: origins::encode(settings.source_sha256, map.pieces(), lowered.len as u64),
        borrowing: lowered.with_outcome(Outcome::Borrows).map(original).collect(),
        homes,
        unwind: unwind::translate(&facts.frames, &map, layout.unwind)?,
        symbols: moved_symbols(facts, &map),
        program: settings.program,
        bind_now: settings.bind_now,
    };
    Ok(output::write(image, linkage, &layout, &additions))
}

/// The original addresses that get a trampoline, in order, each with its copy.
fn entries(facts: &Facts, map: &AddressMap) -> Vec<(OriginalAddress, NewAddress)> {
    let graph = &facts.graph;
    // The unwinder goes to an original landing pad when it starts from the address that a signal handler is shown.
    let pads: FxHashSet<_> = facts.frames.frames.iter().flat_map(|frame| frame.landing_pads()).collect();
    (0..graph.blocks.len())
        .filter(|&block| graph.blocks[block].is_entry || pads.contains(&graph.address_of(block)))
        .map(|block| (OriginalAddress::new(graph.address_of(block)), map.of_block(block)))
        .collect()
}

/// A symbol for the copy of each function that has any. Of aliases, the best-known wins.
fn moved_symbols<'a>(facts: &Facts<'a>, map: &AddressMap) -> Vec<Symbol<'a>> {
    let is_named_function =
        |symbol: &Symbol| symbol.is_function && symbol.is_defined && !symbol.name.is_empty();
    let mut symbols: Vec<_> = facts.symbols().filter(is_named_function).collect();
    symbols.sort_by_cached_key(|symbol| std::cmp::Reverse(names::rank(symbol.name)));
    let functions: BTreeMap<_, _> = symbols.into_iter().map(|symbol| (symbol.address, symbol)).collect();
    let moved = |symbol: &Symbol<'a>| {
        // Assembly often gives its symbols no size.
        let next = || functions.range(symbol.address..).nth(1).map_or(u64::MAX, |(&address, _)| address);
        let end = if symbol.len == 0 { next() } else { symbol.address.saturating_add(symbol.len) };
        let copy = map.range(OriginalAddress::new(symbol.address)..OriginalAddress::new(end))?;
        Some(Symbol::function(symbol.name, copy.start.get(), copy.end - copy.start))
    };
    functions.values().filter_map(moved).collect()
}
