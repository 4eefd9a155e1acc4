//! The table that leads an indirect jump from an original address to its copy. `tacit_abi::jump_table` has its format.

use std::collections::BTreeMap;
use std::ops::Range;

use tacit_abi::jump_table::STRIDE;
use tacit_elf::NewAddress;

use super::AddressMap;
use crate::facts::{BlockId, Graph};

pub struct JumpTable {
    /// How many groups the text has.
    groups: usize,
    /// By their offsets in the text.
    entrances: BTreeMap<u64, BlockId>,
}

impl JumpTable {
    pub fn new(graph: &Graph, text: Range<u64>) -> Self {
        let entrances = graph.entrances().map(|(address, block)| (address - text.start, block)).collect();
        Self { groups: ((text.end - text.start) / STRIDE) as usize, entrances }
    }

    pub fn len(&self) -> u64 {
        4 * (2 * self.groups + self.entrances.len()) as u64
    }

    /// For a table that lies at `address`.
    pub fn encode(&self, map: &AddressMap, address: NewAddress) -> Vec<u8> {
        let mut words = vec![0u32; 2 * self.groups];
        for (offset, &block) in self.entrances.iter().rev() {
            let group = 2 * (offset / STRIDE) as usize;
            if words[group] == 0 {
                words[group + 1] = words.len() as u32 - 1;
            }
            words[group] |= 1 << (offset % STRIDE);
            words.push(map.of_block(block).get().wrapping_sub(address.get()) as u32);
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }
}
