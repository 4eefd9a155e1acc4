//! Sums up which cache lines each instruction loads from. Only digests are kept, as the addresses of a table's entries
//! would spell out the key that picked them.

use std::hash::BuildHasher;

use iced_x86::{Instruction, InstructionInfoFactory, OpAccess, Register, UsedMemory};
use rustc_hash::{FxBuildHasher, FxHashMap};
use tacit_pintools::{Block, Captured};

use super::sites::Layout;
use crate::file::{Loads, Site, SiteId};

const LINE_BYTES: u64 = 64;

/// A load in a block, whose address a register decides.
#[derive(Clone)]
pub struct Load {
    site: SiteId,
    memory: UsedMemory,
    /// Where a run holds its base and its index.
    words: [Option<u16>; 2],
    /// More than one for a gather.
    elements: usize,
}

impl Load {
    /// The loads of one instruction. Those that only the stack pointer places are left out, and so are those through
    /// a segment, which in a masked program depend on the masks.
    pub fn all_of(
        instruction: &Instruction,
        block: &Block,
        factory: &mut InstructionInfoFactory,
        mut site: impl FnMut() -> SiteId,
    ) -> Vec<Self> {
        let offset = instruction.ip().wrapping_sub(block.address) as usize;
        let word_of = |register: Register| match register.full_register().number() as u8 {
            number if register.is_gpr() => block.word_of(Captured::General(number), offset),
            number => {
                block.word_of(Captured::Vector(number), offset).filter(|_| register.is_vector_register())
            }
        };
        let counts = |memory: &&UsedMemory| {
            matches!(memory.access(), OpAccess::Read | OpAccess::CondRead)
                && !matches!(memory.segment(), Register::FS | Register::GS)
                && (memory.index() != Register::None
                    || !matches!(memory.base(), Register::None | Register::RSP))
        };
        let loads = factory.info(instruction).used_memory().iter().filter(counts).map(|&memory| {
            let elements = match memory.vsib_size() as usize {
                0 => 1,
                bytes => (memory.index().size().min(32) / bytes)
                    .min(instruction.op0_register().size() / memory.memory_size().size()),
            };
            Self { site: site(), memory, words: [memory.base(), memory.index()].map(word_of), elements }
        });
        loads.collect()
    }

    fn address(&self, element: usize, words: &[u64]) -> Option<u64> {
        self.memory.virtual_address(element, |register, element, bytes| {
            let first = match register {
                _ if register.is_segment_register() => return Some(0),
                _ if register == self.memory.base() => self.words[0]?,
                _ => self.words[1]?,
            };
            Some(words.get(usize::from(first) + element * bytes / 8)? >> (element * bytes % 8 * 8))
        })
    }
}

/// What one thread has loaded so far: by site, the summary and the last line.
#[derive(Default)]
pub struct Digests(FxHashMap<SiteId, (Loads, u64)>);

impl Digests {
    pub fn add_run(&mut self, loads: &[Load], words: &[u64], layout: &Layout) {
        for load in loads {
            let (summary, last_line) = self.0.entry(load.site).or_default();
            summary.count += 1;
            for address in (0..load.elements).filter_map(|element| load.address(element, words)) {
                // A masking template may read its operand once or twice, as the masks fall.
                if std::mem::replace(last_line, address / LINE_BYTES) != *last_line {
                    let (digest, place) = match layout.offset_in_module(address) {
                        Some(offset) => (&mut summary.in_modules, offset),
                        None => (&mut summary.elsewhere, address),
                    };
                    *digest = FxBuildHasher.hash_one((*digest, place / LINE_BYTES)) as u32;
                }
            }
        }
    }

    /// Threads are added up, so the order in which they end does not matter.
    pub fn add_to(self, sites: &mut [Site]) {
        for (site, (own, _)) in self.0 {
            sites[site as usize].loads.get_or_insert_default().add(own);
        }
    }
}
