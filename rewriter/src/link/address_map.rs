//! Where the original code went.

use std::ops::Range;

use tacit_elf::{NewAddress, OriginalAddress};

use crate::facts::{BlockId, Graph};
use crate::lower::Lowered;
use crate::lower::assembler::Target;

/// Offsets count from the start of the new code, and are small to save memory.
pub struct AddressMap<'a> {
    graph: &'a Graph,
    start: NewAddress,
    /// The hot code of each instruction.
    extents: Vec<Range<u32>>,
    /// The outer entrance and the body of each block.
    blocks: Vec<(u32, u32)>,
}

impl<'a> AddressMap<'a> {
    /// For new code that starts at `start`.
    pub fn new(graph: &'a Graph, lowered: &Lowered, start: NewAddress) -> Self {
        let mut map = Self { graph, start, extents: Vec::new(), blocks: Vec::new() };
        for chunk in &lowered.chunks {
            let offset = |local: usize| (chunk.start + local) as u32;
            let of_label = |label| offset(chunk.asm.offset_of(label));
            map.extents.extend(chunk.extents.iter().map(|extent| offset(extent.start)..offset(extent.end)));
            map.blocks
                .extend(chunk.entrances.iter().map(|block| (of_label(block.outer), of_label(block.body))));
        }
        map
    }

    fn at(&self, offset: u32) -> NewAddress {
        self.start + u64::from(offset)
    }

    fn first_from(&self, address: OriginalAddress) -> usize {
        self.graph.instructions.partition_point(|instruction| instruction.ip() < address.get())
    }

    /// The copy of the first instruction at or after `address`, if there is one.
    pub fn at_or_after(&self, address: OriginalAddress) -> Option<NewAddress> {
        self.extents.get(self.first_from(address)).map(|extent| self.at(extent.start))
    }

    /// The copy of the instructions in `original`, unless it is empty.
    pub fn range(&self, original: Range<OriginalAddress>) -> Option<Range<NewAddress>> {
        let extents = self.extents.get(self.first_from(original.start)..self.first_from(original.end))?;
        Some(self.at(extents.first()?.start)..self.at(extents.last()?.end)).filter(|copy| !copy.is_empty())
    }

    /// Where other code enters a block.
    pub fn of_block(&self, block: BlockId) -> NewAddress {
        self.at(self.blocks[block].0)
    }

    /// Where other code enters the block at `address`; a trap if there is none.
    pub fn entrance(&self, address: OriginalAddress) -> NewAddress {
        let block = self.graph.index_of(address.get()).map(|index| self.graph.block_containing(index));
        block.map_or(self.start, |block| self.of_block(block))
    }

    /// The new code, with every target filled in.
    pub fn code(&self, lowered: &Lowered, jump_table: NewAddress) -> Vec<u8> {
        const INT3: u8 = 0xcc;
        let resolve = |target| match target {
            Target::Original(address) => address,
            Target::Entrance(block) => self.of_block(block).get(),
            Target::Body(block) => self.at(self.blocks[block].1).get(),
            Target::JumpTable => jump_table.get(),
            Target::CodeStart | Target::Label(_) => self.start.get(),
        };
        let mut code = vec![INT3; lowered.len];
        for chunk in &lowered.chunks {
            chunk.asm.link(&mut code[chunk.start..], self.start.get() + chunk.start as u64, resolve);
        }
        code
    }
}
