//! Lets `memcpy` and its kin serve both secret and public callers in a threaded program.
//!
//! A structure that such a routine fills may hold atomics, which must not be masked. So each call
//! first looks at its source, and draws fresh masks only if the source has any.

use rustc_hash::FxHashSet;
use tacit_elf::{Image, Symbol};

use crate::facts::{BlockId, Graph, addresses_taken};

/// All take the source and the length as their second and third arguments.
const NAMES: [&str; 6] = ["memcpy", "memmove", "mempcpy", "__memcpy_chk", "__memmove_chk", "__mempcpy_chk"];

pub struct CopyRoutines {
    pub entries: FxHashSet<BlockId>,
    /// The blocks that can be reached only through `entries`.
    pub blocks: FxHashSet<BlockId>,
}

impl CopyRoutines {
    /// Finds the variants among which the C library's resolvers choose.
    pub fn find<'a>(image: &Image, graph: &Graph, symbols: impl Iterator<Item = Symbol<'a>>) -> Self {
        let block_at = |address: u64| graph.index_of(address).map(|index| graph.block_containing(index));
        let resolvers = symbols
            .filter(|symbol| symbol.is_resolver && NAMES.iter().any(|name| name.as_bytes() == symbol.name));
        let instructions = reachable(graph, resolvers.filter_map(|symbol| block_at(symbol.address)))
            .into_iter()
            .flat_map(|block| &graph.instructions[graph.blocks[block].instructions.clone()]);
        let entries: FxHashSet<_> =
            instructions.filter_map(|instruction| block_at(addresses_taken(instruction, image)?)).collect();

        let mut blocks = reachable(graph, entries.iter().copied());
        let mut side_doors: Vec<_> =
            blocks.iter().copied().filter(|&block| graph.blocks[block].is_open).collect();
        let outside = graph.blocks.iter().enumerate().filter(|(id, _)| !blocks.contains(id));
        side_doors.extend(outside.flat_map(|(_, block)| block.successors()));
        while let Some(block) = side_doors.pop() {
            if !entries.contains(&block) && blocks.remove(&block) {
                side_doors.extend(graph.blocks[block].successors());
            }
        }
        Self { entries, blocks }
    }
}

fn reachable(graph: &Graph, roots: impl Iterator<Item = BlockId>) -> FxHashSet<BlockId> {
    let (mut pending, mut seen): (Vec<_>, _) = (roots.collect(), FxHashSet::default());
    while let Some(block) = pending.pop() {
        if seen.insert(block) {
            pending.extend(graph.blocks[block].local_successors());
        }
    }
    seen
}
