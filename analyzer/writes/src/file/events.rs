//! A thread's events, and their encoding as LEB128 numbers.

use gimli::leb128::{read, write};
use gimli::{EndianSlice, LittleEndian, Reader};
use rustc_hash::FxHashMap;

use super::SiteId;

pub const MAX_EVENT_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Step(Step),
    Write(BlockWrite),
}

/// Control enters a run of instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub from: SiteId,
    pub to: SiteId,
    pub stack_pointer: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Changed,
    Stayed,
    Returned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockWrite {
    pub site: SiteId,
    /// The block's address, divided by 16.
    pub block: u64,
    pub outcome: Outcome,
    /// In a hardened program, by how many bytes the write missed another outcome: 1 to 8, or more.
    /// That says how easily random masks could have given it one. Otherwise always 8.
    pub miss: u8,
    /// The block holds masks.
    pub is_mask: bool,
    /// This is a non-zero mask, or the data that goes under one.
    pub is_masked: bool,
    /// Fewer than 4 bytes of a wider store fell in this block, which the store had just given 32 fresh bits.
    pub is_sliver: bool,
}

impl BlockWrite {
    pub const FAR_MISS: u8 = 8;

    pub fn repeats(&self) -> bool {
        self.outcome != Outcome::Changed
    }

    fn flags(&self) -> u8 {
        let bits =
            u8::from(self.is_mask) << 5 | u8::from(self.is_masked) << 6 | u8::from(self.is_sliver) << 7;
        self.outcome as u8 | (self.miss - 1) << 2 | bits
    }
}

/// Addresses are stored as differences from these, which are mostly zero.
#[derive(Default)]
pub struct Codec {
    stack_pointer: u64,
    last_blocks: FxHashMap<SiteId, u64>,
}

impl Codec {
    pub fn encode(&mut self, event: Event, bytes: &mut Vec<u8>) -> std::io::Result<()> {
        let (detail, address, last) = match event {
            Event::Step(step) => {
                write::unsigned(bytes, u64::from(step.to) << 1)?;
                (step.from, step.stack_pointer, &mut self.stack_pointer)
            }
            Event::Write(it) => {
                write::unsigned(bytes, u64::from(it.site) << 1 | 1)?;
                (it.flags().into(), it.block, self.last_blocks.entry(it.site).or_default())
            }
        };
        write::unsigned(bytes, detail.into())?;
        write::signed(bytes, address.wrapping_sub(std::mem::replace(last, address)) as i64).map(drop)
    }

    /// Returns the event at the start of `bytes` and its length, if it is valid.
    pub fn decode(&mut self, bytes: &[u8], site_count: usize) -> Option<(Event, usize)> {
        let mut input = EndianSlice::new(bytes, LittleEndian);
        let (head, detail) = (read::unsigned(&mut input).ok()?, read::unsigned(&mut input).ok()?);
        let distance = read::signed(&mut input).ok()?;
        let known = |site: u64| SiteId::try_from(site).ok().filter(|&site| (site as usize) < site_count);
        let site = known(head >> 1)?;
        let event = if head & 1 == 0 {
            self.stack_pointer = self.stack_pointer.wrapping_add_signed(distance);
            Event::Step(Step { from: known(detail)?, to: site, stack_pointer: self.stack_pointer })
        } else {
            let flags = u8::try_from(detail).ok()?;
            let block = self.last_blocks.entry(site).or_default();
            *block = block.wrapping_add_signed(distance);
            Event::Write(BlockWrite {
                site,
                block: *block,
                outcome: *[Outcome::Changed, Outcome::Stayed, Outcome::Returned]
                    .get(usize::from(flags & 3))?,
                miss: (flags >> 2 & 7) + 1,
                is_mask: flags & 1 << 5 != 0,
                is_masked: flags & 1 << 6 != 0,
                is_sliver: flags & 1 << 7 != 0,
            })
        };
        Some((event, bytes.len() - Reader::len(&input)))
    }
}
