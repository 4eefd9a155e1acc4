//! The counters of one page, which together fill one 64-byte block.

use super::layout::BLOCKS_PER_PAGE;

const BLOCK_COUNTER_BITS: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PageCounters {
    pub page: u64,
    pub blocks: [u8; BLOCKS_PER_PAGE as usize],
}

impl Default for PageCounters {
    fn default() -> Self {
        Self { page: 0, blocks: [0; BLOCKS_PER_PAGE as usize] }
    }
}

impl PageCounters {
    /// Counts a write. Returns whether that overflowed, so that every block of the page has a new pad.
    pub fn advance(&mut self, block: u64) -> bool {
        let counter = &mut self.blocks[(block % BLOCKS_PER_PAGE) as usize];
        *counter += 1;
        let overflows = *counter >> BLOCK_COUNTER_BITS != 0;
        if overflows {
            *self = Self { page: self.page + 1, ..Self::default() };
        }
        overflows
    }

    /// As they lie in DRAM: the page's counter, then each eight block counters in seven bytes.
    pub fn to_bytes(self) -> [u8; 64] {
        let mut bytes = [0; 64];
        let (page, blocks) = bytes.split_at_mut(8);
        page.copy_from_slice(&self.page.to_le_bytes());
        for (to, eight) in blocks.chunks_mut(BLOCK_COUNTER_BITS).zip(self.blocks.chunks(8)) {
            let packed = eight.iter().fold(0, |all, &it| all << BLOCK_COUNTER_BITS | u64::from(it));
            to.copy_from_slice(&packed.to_le_bytes()[..BLOCK_COUNTER_BITS]);
        }
        bytes
    }
}
