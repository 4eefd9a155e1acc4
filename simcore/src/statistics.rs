//! What a run counted. The field names are the keys of `tacit sim --stats`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::machine::{CodeId, Machine};
use crate::uops::BranchKind;

pub const STATISTICS_VERSION: u32 = 1;
const HOTTEST_FUNCTIONS: usize = 20;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Statistics {
    pub version: u32,
    pub core: String,
    pub gigahertz: f64,
    /// Instructions that ran without timing, or to warm up.
    pub uncounted_instructions: u64,
    #[serde(flatten)]
    pub counts: CoreCounts,
    pub caches: BTreeMap<String, CacheCounts>,
    pub tlb: TlbCounts,
    pub dram: DramCounts,
    /// The figures of each defence that took part.
    pub defenses: BTreeMap<String, BTreeMap<String, u64>>,
    pub functions: Vec<FunctionCounts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CoreCounts {
    pub instructions: u64,
    pub cycles: u64,
    pub micro_operations: u64,
    pub branches: u64,
    /// Of committed branches. The next three are its parts, with any that a defence misdirected.
    pub mispredictions: u64,
    pub conditional_mispredictions: u64,
    pub indirect_mispredictions: u64,
    pub return_mispredictions: u64,
    pub predictor_lookups: u64,
    pub predictor_updates: u64,
    pub target_misses: u64,
    pub fetched: u64,
    pub squashed: u64,
    pub loads: u64,
    pub stores: u64,
    pub forwarded_loads: u64,
    pub order_violations: u64,
    pub system_calls: u64,
    pub cycles_by_cause: CyclesByCause,
    pub full_cycles: FullCycles,
}

impl CoreCounts {
    #[inline]
    pub(crate) fn count_branch(&mut self, kind: BranchKind, was_mispredicted: bool) {
        let of_its_kind = match kind {
            BranchKind::Repeat => return,
            BranchKind::Return => &mut self.return_mispredictions,
            BranchKind::IndirectJump | BranchKind::IndirectCall => &mut self.indirect_mispredictions,
            _ => &mut self.conditional_mispredictions,
        };
        *of_its_kind += u64::from(was_mispredicted);
        self.mispredictions += u64::from(was_mispredicted);
        self.branches += 1;
    }
}

/// Why nothing committed in a cycle.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stall {
    None,
    Execution,
    Memory,
    StoreQueue,
    Misprediction,
    MemoryOrder,
    InstructionCache,
    Fetch,
    Serializing,
    Defense,
}

/// Adds up to the cycles.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CyclesByCause {
    pub committing: u64,
    pub execution: u64,
    pub memory: u64,
    pub store_queue: u64,
    pub misprediction: u64,
    pub memory_order: u64,
    pub instruction_cache: u64,
    pub fetch: u64,
    pub serializing: u64,
    pub defense: u64,
}

impl CyclesByCause {
    #[inline]
    pub(crate) fn count(&mut self, stall: Stall) {
        *match stall {
            Stall::None => &mut self.committing,
            Stall::Execution => &mut self.execution,
            Stall::Memory => &mut self.memory,
            Stall::StoreQueue => &mut self.store_queue,
            Stall::Misprediction => &mut self.misprediction,
            Stall::MemoryOrder => &mut self.memory_order,
            Stall::InstructionCache => &mut self.instruction_cache,
            Stall::Fetch => &mut self.fetch,
            Stall::Serializing => &mut self.serializing,
            Stall::Defense => &mut self.defense,
        } += 1;
    }
}

/// Cycles in which rename stopped because a structure was full.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct FullCycles {
    pub reorder_buffer: u64,
    pub issue_queue: u64,
    pub load_queue: u64,
    pub store_queue: u64,
    pub registers: u64,
}

impl FullCycles {
    /// `resource` is an index into [`crate::uops::Resources`].
    pub(crate) fn count(&mut self, resource: usize) {
        *match resource {
            0 => &mut self.reorder_buffer,
            1 | 2 => &mut self.issue_queue,
            3 => &mut self.load_queue,
            4 => &mut self.store_queue,
            _ => &mut self.registers,
        } += 1;
    }
}

/// Accesses and misses include wrong paths. A miss that joins an earlier one is only an access.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CacheCounts {
    pub accesses: u64,
    pub misses: u64,
    pub prefetches: u64,
    pub write_backs: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct TlbCounts {
    pub instruction_misses: u64,
    pub data_misses: u64,
    pub walks: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct DramCounts {
    pub reads: u64,
    pub writes: u64,
    pub row_hits: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FunctionCounts {
    pub module: String,
    /// Where it has no symbol, `offset` is the nearest address before it that was called.
    pub function: Option<String>,
    pub offset: u64,
    pub cycles: u64,
    pub instructions: u64,
}

#[derive(Clone, Copy, Default)]
struct Spent {
    cycles: u64,
    instructions: u64,
    is_entry: bool,
}

/// Cycles and commits for each decoded instruction.
#[derive(Default)]
pub(crate) struct Heat {
    spent: Vec<Spent>,
    last: CodeId,
    follows_call: bool,
}

impl Heat {
    #[inline]
    fn at(&mut self, code: CodeId) -> &mut Spent {
        if self.spent.len() <= code.0 as usize {
            self.spent.resize(code.0 as usize + 1, Spent::default());
        }
        &mut self.spent[code.0 as usize]
    }

    #[inline]
    pub fn retire(&mut self, code: CodeId, is_whole: bool, is_call: bool) {
        let is_entry = std::mem::replace(&mut self.follows_call, is_call);
        let spent = self.at(code);
        spent.instructions += u64::from(is_whole);
        spent.is_entry |= is_entry;
        self.last = code;
    }

    /// Charges the instruction that commit waits for, or else the last that it took.
    #[inline]
    pub fn spend_cycle(&mut self, awaited: Option<CodeId>) {
        self.at(awaited.unwrap_or(self.last)).cycles += 1;
    }

    pub fn hottest_functions(&self, machine: &Machine) -> Vec<FunctionCounts> {
        let used = (0..).map(CodeId).zip(&self.spent).filter(|(_, it)| it.instructions > 0 || it.cycles > 0);
        let sites: Vec<_> =
            used.map(|(code, spent)| (machine.process.code.origin(code).site(), spent)).collect();
        let entries: BTreeSet<_> =
            sites.iter().filter(|it| it.1.is_entry).map(|(it, _)| (&it.module, it.offset)).collect();
        let mut totals = BTreeMap::new();
        for (site, spent) in &sites {
            let entry = entries.range((&site.module, 0)..=(&site.module, site.offset)).next_back();
            let nameless_entry = entry.filter(|_| site.function.is_none()).map(|it| it.1);
            let total = totals.entry((&site.module, &site.function, nameless_entry)).or_insert_with(|| {
                FunctionCounts {
                    module: site.module.clone(),
                    function: site.function.clone(),
                    offset: site.offset,
                    cycles: 0,
                    instructions: 0,
                }
            });
            total.offset = total.offset.min(site.offset);
            total.cycles += spent.cycles;
            total.instructions += spent.instructions;
        }
        let mut functions: Vec<_> = totals.into_values().collect();
        functions.sort_by_key(|it| std::cmp::Reverse(it.cycles));
        functions.truncate(HOTTEST_FUNCTIONS);
        functions
    }
}
