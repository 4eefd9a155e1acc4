//! Takes a module's code through a `Lower`, block by block and in parallel.

use std::ops::Range;

use rayon::prelude::*;

use super::assembler::{Relocatable, Target};
use super::{Lower, Original, Outcome, Stretch};
use crate::facts::{BlockId, Exit, Facts, Graph, loops};

/// Blocks are emitted in runs of whole functions of about this many instructions.
const CHUNK_INSTRUCTIONS: usize = 4096;
const CHUNK_ALIGNMENT: usize = 64;
/// Training runs after which a loop's head is worth aligning.
const HOT: u64 = 32;

/// The new code of some whole functions. Its offsets count from its own start.
pub struct Chunk {
    pub code: Relocatable,
    /// The indices of its instructions.
    pub instructions: Range<usize>,
    /// The outer entrance and the body of each block.
    pub entrances: Vec<[u32; 2]>,
    /// The hot code of each instruction.
    pub extents: Vec<Range<u32>>,
    /// Where each instruction's cold code starts.
    pub cold_starts: Vec<u32>,
    /// One bit for each byte of the code: set where a signal handler may run.
    pub safe_points: Vec<u8>,
    outcomes: Vec<Outcome>,
    /// Its offset in the module's new code.
    pub start: usize,
}

/// A module's new code, not yet at any address.
pub struct Lowered {
    /// In the order of their originals.
    pub chunks: Vec<Chunk>,
    pub len: usize,
}

impl Lowered {
    /// `runs` says how often training ran each instruction. Each chunk gets a `Lower` of its own.
    pub fn emit<L: Lower>(facts: &Facts, runs: &[u64], new_lower: impl Fn() -> L + Sync) -> Self {
        let hot_loops = hot_loop_heads(&facts.graph, runs);
        let described: Vec<_> = facts.frames.frames.iter().map(|frame| frame.range()).collect();
        let mut chunks: Vec<_> = chunk_bounds(&facts.graph, &described, runs)
            .into_par_iter()
            .map(|blocks| Chunk::emit(facts, blocks, &hot_loops, new_lower()))
            .collect();
        // What training ran comes first, and so needs few pages.
        let mut placed: Vec<_> = chunks.iter_mut().collect();
        placed.sort_by_cached_key(|chunk| runs[chunk.instructions.clone()].iter().all(|&count| count == 0));
        // A trap comes before it, for what has no copy.
        let mut len = CHUNK_ALIGNMENT;
        for chunk in placed {
            chunk.start = len;
            len = (len + chunk.code.len()).next_multiple_of(CHUNK_ALIGNMENT);
        }
        Self { chunks, len }
    }

    /// The indices of the instructions that had this outcome.
    pub fn with_outcome(&self, wanted: Outcome) -> impl Iterator<Item = usize> {
        let outcomes = self.chunks.iter().flat_map(|chunk| &chunk.outcomes);
        outcomes.enumerate().filter(move |(_, outcome)| **outcome == wanted).map(|(index, _)| index)
    }
}

/// Parts what training ran from the rest. Cuts only where no unwind entry goes on, as each chunk's cold code follows its
/// hot code.
fn chunk_bounds(graph: &Graph, frames: &[Range<u64>], runs: &[u64]) -> Vec<Range<BlockId>> {
    let can_cut = |&id: &BlockId| {
        let address = graph.address_of(id);
        let in_frame = || {
            frames[..frames.partition_point(|frame| frame.start < address)]
                .last()
                .is_some_and(|frame| address < frame.end)
        };
        graph.blocks[id].function != graph.blocks[id - 1].function && !in_frame()
    };
    let first_of = |id: BlockId| graph.blocks[id].instructions.start;
    let (mut chunks, mut start) = (Vec::<(Range<BlockId>, bool)>::new(), 0);
    for end in (1..graph.blocks.len()).filter(can_cut).chain([graph.blocks.len()]) {
        let has_run = (start..end).any(|id| runs[first_of(id)] > 0);
        match chunks.last_mut() {
            Some((last, alike))
                if *alike == has_run && first_of(start) - first_of(last.start) < CHUNK_INSTRUCTIONS =>
            {
                last.end = end
            }
            _ => chunks.push((start..end, has_run)),
        }
        start = end;
    }
    chunks.into_iter().map(|(blocks, _)| blocks).filter(|blocks| !blocks.is_empty()).collect()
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
        let instructions =
            graph.blocks[blocks.start].instructions.start..graph.blocks[blocks.end - 1].instructions.end;
        let (mut entrances, mut extents, mut cold_starts) = (Vec::new(), Vec::new(), Vec::new());
        let mut outcomes = Vec::with_capacity(instructions.len());
        for block in blocks.clone() {
            let is_fallen_into = block != blocks.start && graph.blocks[block - 1].next == Some(block);
            let indices = graph.blocks[block].instructions.clone();
            for (index, live) in indices.clone().zip(facts.liveness.through(graph, block).windows(2)) {
                let original = Original { block, index, live_before: live[0], live_after: live[1] };
                if index == indices.start {
                    let stretch = Stretch { first: original, is_fallen_into, is_hot_loop: hot_loops[block] };
                    entrances.push(lower.enter(stretch));
                }
                let start = lower.assembler().position();
                cold_starts.push(lower.assembler().len() - start);
                outcomes.push(lower.instruction(original));
                if index + 1 == indices.end {
                    lower.leave(
                        original,
                        block + 1 < blocks.end && graph.blocks[block].next == Some(block + 1),
                    );
                }
                extents.push(start..lower.assembler().position());
            }
        }
        let local = |target| match target {
            Target::Entrance(block) if blocks.contains(&block) => Some(entrances[block - blocks.start].outer),
            Target::Body(block) if blocks.contains(&block) => Some(entrances[block - blocks.start].body),
            _ => None,
        };
        let asm = lower.assembler();
        let moves = asm.shorten_jumps(local);
        let mut safe_points = vec![0; asm.len().div_ceil(8)];
        for &offset in asm.safe_points().iter().filter(|&&offset| offset < asm.position()) {
            safe_points[offset / 8] |= 1 << (offset % 8);
        }
        Self {
            code: asm.finish(local),
            instructions,
            entrances: entrances
                .iter()
                .map(|it| [it.outer, it.body].map(|label| asm.offset_of(label) as u32))
                .collect(),
            extents: extents.iter().map(|it| moves.of(it.start) as u32..moves.of(it.end) as u32).collect(),
            cold_starts: cold_starts.iter().map(|start| (asm.position() + start) as u32).collect(),
            safe_points,
            outcomes,
            start: 0,
        }
    }
}
