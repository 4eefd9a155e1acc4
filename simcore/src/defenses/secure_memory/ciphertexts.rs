//! A host that reads the ciphertext in DRAM after every store, and notes when it has seen it before.
//!
//! Each store goes through the engine's counters and pads, as if its line were written back at once. That takes no time.

use std::collections::VecDeque;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustc_hash::FxHashMap;

use super::counters::PageCounters;
use super::layout::BLOCKS_PER_PAGE;
use super::pads::{Bytes, Pads};
use crate::defenses::MemoryPolicy;
use crate::error::{Error, Result};
use crate::machine::Access;
use crate::memory::{LINE, lines_of};
use crate::observe::Event;
use crate::pipeline::{Core, Defense, Figure, InstructionId};
use crate::simulation::Options;

/// The bytes of one block of the cipher.
const PART: u64 = 16;
/// As in a write trace. An age must fit below a part's address.
const REMEMBERED: usize = 16;
const ADDRESS_BITS: u32 = 47;

/// What the host has seen of one part.
#[derive(Default)]
struct History {
    writes: u64,
    /// The newest is first.
    ciphertexts: VecDeque<u128>,
}

impl History {
    /// Returns how many other ciphertexts have come since this one, if it is remembered.
    fn see(&mut self, ciphertext: u128) -> Option<usize> {
        let age = self.ciphertexts.iter().position(|&it| it == ciphertext);
        self.ciphertexts.remove(age.unwrap_or(REMEMBERED - 1));
        self.ciphertexts.push_front(ciphertext);
        age
    }
}

pub struct CiphertextWatch {
    pads: Pads,
    /// Without them, a place always encrypts a content alike, as in today's confidential VMs.
    has_counters: bool,
    counters: FxHashMap<u64, PageCounters>,
    histories: FxHashMap<u64, History>,
    has_announced: bool,
    writes: u64,
    repeats: u64,
}

impl CiphertextWatch {
    pub fn new(options: &Options) -> Self {
        Self {
            pads: Pads::new(StdRng::seed_from_u64(options.seed).random()),
            has_counters: options.memory != MemoryPolicy::Plain,
            counters: FxHashMap::default(),
            histories: FxHashMap::default(),
            has_announced: false,
            writes: 0,
            repeats: 0,
        }
    }

    /// The ciphertexts of a block, before a write and after it.
    fn write(&mut self, block: u64, [old, new]: [Bytes; 2]) -> [[u128; 4]; 2] {
        let counters = self.counters.entry(block / BLOCKS_PER_PAGE).or_default();
        let old = self.pads.add(block, counters, old);
        if self.has_counters {
            counters.advance(block);
        }
        [old, self.pads.add(block, counters, new)].map(bytemuck::cast)
    }
}

/// A line before the oldest instruction and after it.
fn plaintexts(core: &mut Core, id: InstructionId, line: u64) -> Result<[Bytes; 2]> {
    let mut before = |id| {
        let bytes = core.memory_before(id, Access { address: line * LINE, size: LINE as u32 });
        let unreadable =
            |_| Error::Defense(format!("cannot watch {:#x}, which is not readable", line * LINE));
        bytes.map(|it| bytemuck::pod_read_unaligned(&it)).map_err(unreadable)
    };
    Ok([before(id)?, before(id + 1)?])
}

impl Defense for CiphertextWatch {
    fn name(&self) -> &'static str {
        "ciphertexts"
    }

    fn committed(&mut self, core: &mut Core, id: InstructionId) -> Result<()> {
        let (store, code) = (core.instructions[id].store, core.instructions[id].code);
        if core.observer.is_on && !std::mem::replace(&mut self.has_announced, true) {
            core.observer.record(Event::CiphertextsWatched, code, 0);
        }
        for line in lines_of(store).filter(|_| store.size != 0) {
            let start = line * LINE;
            let placed = core.machine.placement().map_or(start, |placement| placement.of(start));
            let [old, new] = self.write(placed / LINE, plaintexts(core, id, line)?);
            for (index, offset) in (0..LINE).step_by(PART as usize).enumerate() {
                if start + offset >= store.end() || start + offset + PART <= store.address {
                    continue;
                }
                let history = self.histories.entry(placed + offset).or_default();
                // The kernel may have written there since.
                history.see(old[index]);
                (history.writes, self.writes) = (history.writes + 1, self.writes + 1);
                if let Some(age) = history.see(new[index]) {
                    self.repeats += 1;
                    let detail = history.writes << ADDRESS_BITS | (start + offset) | age as u64;
                    core.observer.record(Event::CiphertextRepeat, code, detail);
                }
            }
        }
        Ok(())
    }

    fn counters(&self) -> Vec<Figure> {
        vec![("writes".into(), self.writes), ("repeats".into(), self.repeats)]
    }
}
