//! PoisonIvy's tracking of all that an unverified line has affected.
//!
//! Poison is the stamp of a tag. The core already carries tags through registers, TLBs, caches and
//! prefetchers, and the engine confines what is poisoned. This adds the ways in between. The paper's
//! IW and CF bits have the same effect, so the stamp of the core's fetch tag is the later of the two.

use iced_x86::{Mnemonic, Register};

use super::SharedEngine;
use crate::config::Config;
use crate::error::Result;
use crate::memory::{LINE, Level, PREFETCHER_ENTRIES};
use crate::pipeline::{Core, Defense, Figure, InstructionId, State, StoreId, UopId};
use crate::tag::Tag;
use crate::uops::{Kind, Resource};

const EPOCHS: u64 = 2;
/// Instruction words, control flow and time.
const GLOBAL_MARKS: u32 = 3;

pub struct Poison {
    engine: SharedEngine,
    is_strict: bool,
    storage_bits: u64,
    /// The branches in flight whose inputs were poisoned, each with that stamp.
    poisoned_branches: Vec<(InstructionId, u32)>,
    /// The control poison that no squash takes back.
    lasting: u32,
    /// How often one did take some back.
    clearing_squashes: u64,
}

fn poison(tag: &mut Tag, stamp: u32) {
    tag.stamp = tag.stamp.max(stamp);
}

fn reads_clock(core: &Core, id: InstructionId) -> bool {
    matches!(core.decoded(core.instructions[id].code).mnemonic(), Mnemonic::Rdtsc | Mnemonic::Rdtscp)
}

/// A bit for each epoch on every entry that carries poison.
fn storage_bits(config: &Config) -> u64 {
    let (back_end, tlb) = (&config.back_end, &config.tlb);
    let caches = [&config.l1d, &config.l2, &config.l3].into_iter().filter(|it| it.kilobytes != 0);
    let entries = [
        back_end.integer_registers + back_end.vector_registers,
        back_end.issue_queue + back_end.vector_issue_queue,
        // A store's address and data are marked apart.
        back_end.load_queue + 2 * back_end.store_queue,
        tlb.data_entries + tlb.shared_entries,
        caches.map(|it| it.kilobytes * (1024 / LINE as u32) + it.mshrs).sum(),
        config.secure_memory.verification_queue,
        PREFETCHER_ENTRIES,
        GLOBAL_MARKS,
    ];
    EPOCHS * u64::from(entries.iter().sum::<u32>())
}

impl Poison {
    pub fn new(engine: SharedEngine, config: &Config) -> Self {
        Self {
            engine,
            is_strict: config.secure_memory.strict,
            storage_bits: storage_bits(config),
            poisoned_branches: Vec::new(),
            lasting: 0,
            clearing_squashes: 0,
        }
    }

    /// The poison of the code, and of the branches that are older than an instruction.
    fn control_before(&self, core: &Core, id: InstructionId) -> u32 {
        let older = self.poisoned_branches.iter().filter(|branch| branch.0 < id);
        older.map(|branch| branch.1).fold(self.lasting.max(core.stamp_of_code()), u32::max)
    }

    /// Poisons all that is fetched, issued or committed from now on.
    #[inline]
    fn poison_control(&self, core: &mut Core, stamp: u32) {
        if stamp <= core.fetch_tag().stamp {
            return;
        }
        core.fetch_tag().stamp = stamp;
        // Whether a parked access is retried or squashed now depends on the poison.
        if self.engine.borrow().epochs.is_poisoned(*core.fetch_tag()) {
            for id in core.uops.ids() {
                if core.uops[id].state == State::Parked {
                    poison(&mut core.uops[id].tag, stamp);
                }
            }
        }
    }
}

impl Defense for Poison {
    fn name(&self) -> &'static str {
        "poison"
    }

    fn may_issue(&mut self, core: &mut Core, id: UopId) -> bool {
        // What only computes takes nothing from a younger branch, or no squash could ever be by a clean one.
        let control = match core.uops[id].op.kind {
            Kind::Compute | Kind::Branch if !self.is_strict => {
                self.control_before(core, core.uops[id].instruction)
            }
            _ => core.fetch_tag().stamp,
        };
        let uop = &mut core.uops[id];
        if uop.op.kind == Kind::Branch && self.engine.borrow().epochs.is_poisoned(uop.tag) {
            self.poisoned_branches.push((uop.instruction, uop.tag.stamp));
        }
        poison(&mut uop.tag, control);
        let (kind, stamp) = (uop.op.kind, uop.tag.stamp);
        // Whether a poisoned address hits decides when later accesses run, and what they evict.
        if kind == Kind::Branch || self.is_strict && matches!(kind, Kind::Load | Kind::StoreAddress) {
            self.poison_control(core, stamp);
        }
        true
    }

    fn may_finish(&mut self, core: &mut Core, id: UopId) -> bool {
        let uop = &mut core.uops[id];
        let instruction = &core.instructions[uop.instruction];
        let store = &mut core.store_queue[instruction.store_id];
        match uop.op.kind {
            Kind::Load => {
                let loaded = &instruction.loaded;
                let found =
                    loaded.line_tag.merge(loaded.page.tag).merge(loaded.forwarded.unwrap_or_default());
                poison(&mut uop.tag, found.stamp);
            }
            // A load that takes a store's data also depends on its address. Either may be known first.
            Kind::StoreAddress => {
                poison(&mut uop.tag, store.page.tag.stamp);
                poison(&mut store.data_tag, uop.tag.stamp);
            }
            Kind::StoreData => poison(&mut uop.tag, store.data_tag.stamp),
            Kind::Compute | Kind::Branch => {}
        }
        true
    }

    fn may_commit(&mut self, core: &mut Core, id: InstructionId) -> bool {
        let control = core.fetch_tag().stamp;
        let instruction = &core.instructions[id];
        // A store that ran ahead of a poisoned branch takes effect only because of that branch.
        if instruction.shape.needs[Resource::StoreQueue as usize] != 0 {
            poison(&mut core.store_queue[instruction.store_id].address_tag, control);
        }
        // System calls, faults and the like are beyond the reach of poison.
        instruction.trap.is_none() || reads_clock(core, id) || self.engine.borrow().epochs.are_all_clear()
    }

    /// A poisoned branch that is thrown away has steered nothing that remains. It may still have changed the caches
    /// and the timing, which is the contention that `strict` closes.
    fn squashed(&mut self, core: &mut Core, first: InstructionId) {
        self.poisoned_branches.retain(|&(branch, _)| branch < first);
        let kept = self.control_before(core, first);
        if !self.is_strict && kept < core.fetch_tag().stamp {
            self.clearing_squashes += u64::from(self.engine.borrow().epochs.is_poisoned(*core.fetch_tag()));
            core.fetch_tag().stamp = kept;
        }
    }

    fn committed(&mut self, core: &mut Core, id: InstructionId) -> Result<()> {
        for (_, stamp) in self.poisoned_branches.extract_if(.., |branch| branch.0 == id) {
            self.lasting = self.lasting.max(stamp);
        }
        if core.instructions[id].trap.is_some() && reads_clock(core, id) {
            let stamp = self.engine.borrow().epochs.newest();
            for register in [Register::RAX, Register::RDX] {
                poison(&mut core.register_tags[register.number()], stamp);
            }
        }
        Ok(())
    }

    fn may_write(&mut self, core: &mut Core, store: StoreId) -> bool {
        !core.store_queue[store].page.uncacheable || self.engine.borrow().epochs.are_all_clear()
    }

    fn wrote(&mut self, core: &mut Core, store: StoreId, line: u64) {
        let store = &core.store_queue[store];
        if let Some(tag) = core.memory.caches.tag_mut(Level::L1D, line) {
            poison(tag, store.address_tag.merge(store.data_tag).stamp);
        }
    }

    fn counters(&self) -> Vec<Figure> {
        vec![
            ("epochs".into(), self.engine.borrow().epochs.newest().into()),
            ("clearing_squashes".into(), self.clearing_squashes),
        ]
    }

    fn facts(&self) -> Vec<Figure> {
        vec![("storage_bits".into(), self.storage_bits)]
    }
}
