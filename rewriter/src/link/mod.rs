//! Gives new code its addresses and its tables, and writes the file that holds it.

mod address_map;
mod handlers;
mod homes;
mod output;
mod runtime;
#[cfg(test)]
mod tests;
mod trampolines;
mod unwind;

use std::collections::BTreeMap;

pub use address_map::AddressMap;
pub use homes::HomeTables;
use output::{Additions, Layout};
pub use runtime::ProgramSettings;
use rustc_hash::FxHashSet;
use tacit_elf::{NewAddress, OriginalAddress, Problem, Symbol, names, origins};

use crate::facts::{Facts, Graph};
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
    let layout = Layout::new(image, linkage, settings.program.is_some(), lowered.len as u64)?;
    let map = AddressMap::new(graph, lowered, layout.code);
    let entries = entries(facts, &map);
    let original = |index: usize| OriginalAddress::new(graph.instructions[index].ip());
    let entrances =
        graph.entrances().map(|(address, block)| (OriginalAddress::new(address), map.of_block(block)));
    let additions = Additions {
        name: settings.name.as_bytes(),
        code: &map.code(lowered, layout.jump_table),
        trampolines: image.code_ranges.iter().map(|range| trampolines::fill(range, &entries)).collect(),
        entrances: entrances.collect(),
        safe_points: safe_points(lowered),
        origins: origins::encode(
            settings.source_sha256,
            pieces(graph, lowered).into_iter(),
            lowered.len as u64,
        ),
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

/// One bit for each byte of the new code: set where a signal handler may run.
fn safe_points(lowered: &Lowered) -> Vec<u8> {
    let mut bits = vec![0; lowered.len.div_ceil(8)];
    let offsets = lowered
        .chunks
        .iter()
        .flat_map(|chunk| chunk.asm.safe_points().iter().map(|local| chunk.start + local));
    for offset in offsets.filter(|&offset| offset < lowered.len) {
        bits[offset / 8] |= 1 << (offset % 8);
    }
    bits
}

/// The offset at which each piece of new code starts, in order, with its original's address.
fn pieces(graph: &Graph, lowered: &Lowered) -> Vec<(u64, OriginalAddress)> {
    let mut pieces = Vec::new();
    let mut addresses = graph.instructions.iter().map(|instruction| OriginalAddress::new(instruction.ip()));
    for chunk in &lowered.chunks {
        let own: Vec<_> = addresses.by_ref().take(chunk.extents.len()).collect();
        let hot = chunk.extents.iter().map(|extent| extent.start).zip(&own);
        let cold = chunk.cold_starts.iter().map(|start| chunk.asm.position() + start).zip(&own);
        for (start, &address) in hot.chain(cold) {
            let offset = (chunk.start + start) as u64;
            // An instruction without code gives way to the next.
            pieces.pop_if(|last: &mut (u64, _)| last.0 == offset);
            pieces.push((offset, address));
        }
    }
    pieces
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
