//! Where the original code went.

use std::ops::Range;

use tacit_elf::{NewAddress, OriginalAddress};

use crate::facts::{BlockId, Graph};
use crate::lower::assembler::Target;
use crate::lower::{Chunk, Lowered};

pub struct AddressMap<'a> {
    graph: &'a Graph,
    chunks: &'a [Chunk],
    start: NewAddress,
    /// The outer entrance and the body of each block, from `start`.
    blocks: Vec<[u32; 2]>,
}

impl<'a> AddressMap<'a> {
    /// For new code that starts at `start`.
    pub fn new(graph: &'a Graph, lowered: &'a Lowered, start: NewAddress) -> Self {
        let placed =
            |chunk: &'a Chunk| chunk.entrances.iter().map(|both| both.map(|it| chunk.start as u32 + it));
        Self {
            graph,
            chunks: &lowered.chunks,
            start,
            blocks: lowered.chunks.iter().flat_map(placed).collect(),
        }
    }

    fn at(&self, offset: u32) -> NewAddress {
        self.start + u64::from(offset)
    }

    fn first_from(&self, address: OriginalAddress) -> usize {
        self.graph.instructions.partition_point(|instruction| instruction.ip() < address.get())
    }

    /// The copy of the instructions in `original`, unless it is empty. It ends with the chunk of the first one, as
    /// every unwind entry does.
    pub fn range(&self, original: Range<OriginalAddress>) -> Option<Range<NewAddress>> {
        let (first, end) = (self.first_from(original.start), self.first_from(original.end));
        let chunk = self.chunks.get(self.chunks.partition_point(|chunk| chunk.instructions.end <= first))?;
        let extents = &chunk.extents[first - chunk.instructions.start..];
        let extents = &extents[..end.saturating_sub(first).min(extents.len())];
        let at = |offset: u32| self.at(chunk.start as u32 + offset);
        Some(at(extents.first()?.start)..at(extents.last()?.end)).filter(|copy| !copy.is_empty())
    }

    /// Where other code enters a block.
    pub fn of_block(&self, block: BlockId) -> NewAddress {
        self.at(self.blocks[block][0])
    }

    /// Where other code enters the block at `address`; a trap if there is none.
    pub fn entrance(&self, address: OriginalAddress) -> NewAddress {
        let block = self.graph.index_of(address.get()).map(|index| self.graph.block_containing(index));
        block.map_or(self.start, |block| self.of_block(block))
    }

    /// The offset at which each piece of new code starts, in order, with its original's address.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, OriginalAddress)> {
        let mut chunks: Vec<_> = self.chunks.iter().collect();
        chunks.sort_by_key(|chunk| chunk.start);
        chunks.into_iter().flat_map(|chunk| {
            let own = self.graph.instructions[chunk.instructions.clone()].iter().cycle();
            let starts =
                chunk.extents.iter().map(|extent| extent.start).chain(chunk.cold_starts.iter().copied());
            let mut pieces = Vec::new();
            for (start, instruction) in
                starts.zip(own).filter(|&(start, _)| (start as usize) < chunk.code.len())
            {
                let offset = chunk.start as u64 + u64::from(start);
                // An instruction without code gives way to the next.
                pieces.pop_if(|last: &mut (u64, _)| last.0 == offset);
                pieces.push((offset, OriginalAddress::new(instruction.ip())));
            }
            pieces
        })
    }

    /// Writes all the new code, with every target filled in.
    pub fn write_code(&self, out: &mut [u8], jump_table: NewAddress) {
        const INT3: u8 = 0xcc;
        let resolve = |target| match target {
            Target::Original(address) => address,
            Target::Entrance(block) => self.of_block(block).get(),
            Target::Body(block) => self.at(self.blocks[block][1]).get(),
            Target::JumpTable => jump_table.get(),
            Target::CodeStart | Target::Label(_) => self.start.get(),
        };
        out.fill(INT3);
        for chunk in self.chunks {
            chunk.code.link(&mut out[chunk.start..], self.start.get() + chunk.start as u64, resolve);
        }
    }

    /// Sets one bit for each byte of the new code at which a signal handler may run.
    pub fn write_safe_points(&self, out: &mut [u8]) {
        for chunk in self.chunks {
            out[chunk.start / 8..][..chunk.safe_points.len()].copy_from_slice(&chunk.safe_points);
        }
    }
}
