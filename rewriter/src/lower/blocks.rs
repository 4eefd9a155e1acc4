//! Takes a module's code through a `Lower`, block by block and in parallel.

use std::ops::Range;

use rayon::prelude::*;

use super::assembler::{Assembler, Target};
use super::{Entrances, Lower, Original, Outcome};
use crate::facts::{BlockId, Exit, Facts, Graph, loops};

/// Blocks are emitted in runs of whole functions of about this many instructions.
const CHUNK_INSTRUCTIONS: usize = 4096;
const CHUNK_ALIGNMENT: usize = 64;
/// Training runs after which a loop's head is worth aligning.
const HOT: u64 = 32;

/// The new code of some whole functions.
pub struct Chunk {
    pub asm: Assembler,
    /// One for each block.
    pub entrances: Vec<Entrances>,
    /// The hot code of each instruction.
    pub extents: Vec<Range<usize>>,
    /// Where each instruction's cold code starts, counted from the end of the hot code.
    pub cold_starts: Vec<usize>,
    outcomes: Vec<Outcome>,
    /// Its offset in the module's new code.
    pub start: usize,
}

/// A module's new code, not yet at any address.
pub struct Lowered {
    pub chunks: Vec<Chunk>,
    pub len: usize,
}

impl Lowered {
    /// `runs` says how often training ran each instruction. Each chunk gets a `Lower` of its own.
    pub fn emit<L: Lower>(facts: &Facts, runs: &[u64], new_lower: impl Fn() -> L + Sync) -> Self {
        let hot_loops = hot_loop_heads(&facts.graph, runs);
        let described: Vec<_> = facts.frames.frames.iter().map(|frame| frame.range()).collect();
        let mut chunks: Vec<_> = chunk_bounds(&facts.graph, &described)
            .into_par_iter()
            .map(|blocks| Chunk::emit(facts, blocks, &hot_loops, new_lower()))
            .collect();
        // Offset zero stands for "no entrance" in the jump table.
        let mut len = CHUNK_ALIGNMENT;
        for chunk in &mut chunks {
            chunk.start = len;
            len = (len + chunk.asm.len()).next_multiple_of(CHUNK_ALIGNMENT);
        }
        Self { chunks, len }
    }

    /// The indices of the instructions that had this outcome.
    pub fn with_outcome(&self, wanted: Outcome) -> impl Iterator<Item = usize> {
        let outcomes = self.chunks.iter().flat_map(|chunk| &chunk.outcomes);
        outcomes.enumerate().filter(move |(_, outcome)| **outcome == wanted).map(|(index, _)| index)
    }
}

/// Cuts only where no unwind entry goes on, as each chunk's cold code follows its hot code.
fn chunk_bounds(graph: &Graph, frames: &[Range<u64>]) -> Vec<Range<BlockId>> {
    let (mut chunks, mut start) = (Vec::new(), 0);
    for id in 1..graph.blocks.len() {
        let address = graph.address_of(id);
        let is_full = graph.blocks[id].instructions.start - graph.blocks[start].instructions.start
            >= CHUNK_INSTRUCTIONS;
        let in_frame = || {
            frames[..frames.partition_point(|frame| frame.start < address)]
                .last()
                .is_some_and(|frame| address < frame.end)
        };
        if is_full && graph.blocks[id].function != graph.blocks[id - 1].function && !in_frame() {
            chunks.push(start..id);
            start = id;
        }
    }
    chunks.push(start..graph.blocks.len());
    chunks
}

/// For each block, whether training often jumped back to it.
fn hot_loop_heads(graph: &Graph, runs: &[u64]) -> Vec<bool> {
    let is_hot = |id: BlockId| runs[graph.blocks[id].instructions.start] >= HOT;
    let mut is_head = vec![false; graph.blocks.len()];
    for id in loops(graph, (0..graph.blocks.len()).filter(|&id| is_hot(id))).into_iter().flatten() {
        if let Exit::Jump(Some(target)) = graph.blocks[id].exit {
            is_head[target] |= target <= id && is_hot(id);
        }
    }
    is_head
}

impl Chunk {
    fn emit(facts: &Facts, blocks: Range<BlockId>, hot_loops: &[bool], mut lower: impl Lower) -> Self {
        let graph = &facts.graph;
        let mut entrances = Vec::new();
        let mut extents = Vec::new();
        let mut cold_starts = Vec::new();
        let mut outcomes = Vec::new();
        for block in blocks.clone() {
            let is_fallen_into = block != blocks.start && graph.blocks[block - 1].next == Some(block);
            entrances.push(lower.enter(block, is_fallen_into, hot_loops[block]));
            let indices = graph.blocks[block].instructions.clone();
            for (index, live) in indices.clone().zip(facts.liveness.through(graph, block).windows(2)) {
                let start = lower.assembler().position();
                cold_starts.push(lower.assembler().len() - start);
                outcomes.push(lower.instruction(Original {
                    block,
                    index,
                    live_before: live[0],
                    live_after: live[1],
                }));
                if index + 1 == indices.end {
                    lower.leave(block, block + 1 < blocks.end && graph.blocks[block].next == Some(block + 1));
                }
                extents.push(start..lower.assembler().position());
            }
        }
        let mut asm = std::mem::take(lower.assembler());
        let moves = asm.shorten_jumps(|target| match target {
            Target::Entrance(block) if blocks.contains(&block) => Some(entrances[block - blocks.start].outer),
            Target::Body(block) if blocks.contains(&block) => Some(entrances[block - blocks.start].body),
            _ => None,
        });
        for extent in &mut extents {
            *extent = moves.of(extent.start)..moves.of(extent.end);
        }
        Self { asm, entrances, extents, cold_starts, outcomes, start: 0 }
    }
}
