//! Decides when a block is hot enough to record a replay or to compile its replays, and counts their uses.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tacit_profile::Kind;

use crate::blocks::AnalysedBlock;
use crate::calls::{BlockIndex, CallStack};
use crate::evidence::{Evidence, add_at};
use crate::taint::{
    Bases, Entry, Footprint, MAX_REPLAYS, Machine, Native, Replay, ReplayId, Source, Summary, blunt_varying,
};

/// Recording costs many plain runs, so only one in this many is recorded, and fewer once replays are dropped.
const RUNS_PER_RECORDING: u64 = 48;
const MAX_REPLAYS_PER_BLOCK: usize = 16;
/// A block is compiled after this many replays without code, and again whenever their number has trebled.
const REPLAYS_UNTIL_COMPILING: u64 = 96;

/// What one block has of replays.
#[derive(Default)]
pub struct Repeats {
    /// Worked out for the first recording.
    footprint: Option<Footprint>,
    /// The one that `Replays::apply` found last comes first.
    replays: Vec<ReplayId>,
    pub entry: Entry,
    /// Those that the code at `entry` tries.
    compiled: Vec<ReplayId>,
    /// Since the last recording.
    plain_runs: u64,
    dropped_replays: u32,
    /// Replays without code: in all, and until the block was last compiled.
    slow_replays: u64,
    compiled_at: u64,
}

struct Counted {
    block: BlockIndex,
    /// As in `Observed`.
    used: u64,
    /// `None` without leaks.
    has_timing_leak: Option<bool>,
    /// Apart from those that the code has counted.
    uses: u64,
    uses_by_context: Vec<u64>,
    replay: Box<Replay>,
}

/// The replays of all blocks.
pub struct Replays {
    all: Vec<Counted>,
    bases: Bases,
    pub native: Option<Native>,
    /// For each meter in use, its replay, and its context in the evidence if there was room for one.
    meters: FxHashMap<usize, (ReplayId, Option<usize>)>,
}

impl Replays {
    pub fn new() -> Self {
        Self { all: Vec::new(), bases: Bases::default(), native: Native::new(), meters: FxHashMap::default() }
    }

    /// Applies the replay that fits, if one does, without machine code.
    pub fn apply(&mut self, repeats: &mut Repeats, machine: &mut Machine) -> Option<ReplayId> {
        self.bases.resolve(repeats.footprint.as_ref()?, machine.words);
        // A block with more patterns than replays nearly always comes here because its code has found none to fit.
        let tried = if repeats.dropped_replays > 0 { &repeats.compiled[..] } else { &[] };
        let fits = |id: &ReplayId| !tried.contains(id) && self.all[*id].replay.apply(machine, &self.bases);
        let position = repeats.replays.iter().position(fits)?;
        repeats.replays.swap(0, position);
        repeats.slow_replays += 1;
        Some(repeats.replays[0])
    }

    /// Counts a use of a replay, and returns what its run used, as in `Observed`.
    #[inline(always)]
    pub fn count(&mut self, id: ReplayId, evidence: &mut Evidence, calls: &CallStack) -> u64 {
        self.all[id].uses += 1;
        if let Some(has_timing_leak) = self.all[id].has_timing_leak {
            let context = evidence.context(has_timing_leak, calls);
            self.add_in_context((id, context), 1);
            if let Some((meter, runs)) =
                self.native.as_mut().map(|it| it.assign_meter(id, calls.fingerprint()))
                && let Some(former_owner) = self.meters.insert(meter, (id, context))
            {
                self.add_in_context(former_owner, runs);
            }
        }
        self.all[id].used
    }

    #[inline(always)]
    fn add_in_context(&mut self, (id, context): (ReplayId, Option<usize>), uses: u64) {
        if let Some(context) = context {
            add_at(&mut self.all[id].uses_by_context, context, uses);
        }
    }

    fn uses(&self, id: ReplayId) -> u64 {
        self.all[id].uses + self.native.as_ref().map_or(0, |native| native.runs(id))
    }

    /// How often each block has run so far, with its replays.
    pub fn runs_of(&self, blocks: &[AnalysedBlock]) -> Vec<u64> {
        let mut runs = Vec::from_iter(blocks.iter().map(|block| block.runs));
        self.all.iter().enumerate().for_each(|(id, counted)| runs[counted.block] += self.uses(id));
        runs
    }

    /// How many timing leaks the replayed runs have had.
    pub fn timing_leaks(&self) -> u64 {
        let in_one_run =
            |replay: &Replay| replay.leaks.iter().filter(|leak| leak.kind != Kind::Collision).count() as u64;
        self.all.iter().enumerate().map(|(id, counted)| self.uses(id) * in_one_run(&counted.replay)).sum()
    }

    /// Whether to record the plain run that is about to start.
    pub fn wants_recording(&self, repeats: &mut Repeats, summary: &Summary) -> bool {
        repeats.plain_runs += 1;
        let is_due = repeats.plain_runs == RUNS_PER_RECORDING << repeats.dropped_replays;
        if is_due && repeats.footprint.is_none() {
            repeats.footprint = Footprint::of(summary);
        }
        is_due && repeats.footprint.is_some() && self.all.len() < MAX_REPLAYS
    }

    /// Runs a block that `wants_recording`, and keeps the run as a replay.
    pub fn record(
        &mut self,
        block: BlockIndex,
        repeats: &mut Repeats,
        summary: &mut Summary,
        machine: &mut Machine,
    ) {
        let footprint = repeats.footprint.as_ref().expect("the block wants recording");
        self.bases.resolve(footprint, machine.words);
        let replay = Box::new(Replay::record(machine, summary, footprint, &self.bases));
        if repeats.replays.len() == MAX_REPLAYS_PER_BLOCK {
            if blunt_varying(summary, repeats.replays.iter().map(|&id| &*self.all[id].replay)) {
                return *repeats = Repeats { footprint: repeats.footprint.take(), ..Repeats::default() };
            }
            self.rank(repeats);
            repeats.replays.pop();
            repeats.dropped_replays += 1;
        }
        repeats.plain_runs = 0;
        repeats.replays.insert(0, self.all.len());
        let has_timing_leak = replay.leaks.iter().map(|leak| leak.kind != Kind::Collision).max();
        let (used, uses_by_context) = (replay.used, Vec::new());
        self.all.push(Counted { block, used, has_timing_leak, uses: 0, uses_by_context, replay });
    }

    /// `words` is the length of the block's runs.
    pub fn compile_if_due(&mut self, index: BlockIndex, block: &mut AnalysedBlock, words: usize) {
        let AnalysedBlock { repeats, summary, .. } = block;
        if repeats.slow_replays < REPLAYS_UNTIL_COMPILING.max(3 * repeats.compiled_at) {
            return;
        }
        repeats.compiled_at = repeats.slow_replays;
        self.rank(repeats);
        // One that has never served has not earned its code.
        let replays = repeats.replays.iter().filter(|&&id| self.all[id].uses > 0);
        let replays = Vec::from_iter(replays.map(|&id| (id, &*self.all[id].replay)));
        if let (Some(native), Some(footprint)) = (&mut self.native, &repeats.footprint) {
            let source = Source { index: index as u32, summary, footprint, words };
            if let Some(entry) = native.compile(source, &replays) {
                (repeats.entry, repeats.compiled) = (entry, replays.iter().map(|it| it.0).collect());
            }
        }
    }

    /// Puts a block's most used replays first.
    fn rank(&self, repeats: &mut Repeats) {
        repeats.replays.sort_by_key(|&id| Reverse(self.uses(id)));
    }

    /// Adds what the replayed runs did to their blocks' counts and evidence.
    pub fn settle(mut self, blocks: &mut [AnalysedBlock]) {
        for (meter, owner) in std::mem::take(&mut self.meters) {
            self.add_in_context(owner, self.native.as_ref().map_or(0, |native| native.read_meter(meter)));
        }
        for (id, Counted { block, replay, uses_by_context, .. }) in self.all.iter().enumerate() {
            let (block, uses) = (&mut blocks[*block], self.uses(id));
            block.runs += uses;
            block.counts.iter_mut().zip(&replay.counts).for_each(|(total, one_run)| total.add(one_run, uses));
            block.evidence.repeat(&replay.leaks, uses, uses_by_context);
        }
    }
}
