//! Tallies the leaks of one block, by instruction and by call stack, in bounded memory.

use rustc_hash::FxHashMap;
use tacit_profile::Kind;

use crate::calls::{BlockIndex, CallStack, MAX_RECORDED_CALLS};
use crate::taint::{Leak, NARROW, Summary, Taint};

/// Arithmetic helpers store secrets under hundreds of stacks, which no reader wants.
const MAX_STACKS_FOR_COLLISIONS: usize = 8;
/// Further stacks of a timing leak keep only their innermost calls, of which a program has a bounded number.
const MAX_WHOLE_STACKS: usize = 256;
const CALLS_OF_SHORTENED_STACK: usize = 6;

pub struct Tally {
    /// The first leak, with the taint and the properties of all later ones added.
    pub leak: Leak,
    pub count: u64,
    pub is_in_place: bool,
}

pub struct Context {
    is_shortened: bool,
    pub callers: Vec<BlockIndex>,
    /// For each tally that existed when the block last ran here.
    pub counts: Vec<u64>,
}

#[derive(Default)]
pub struct Evidence {
    /// For each site and kind, the index of its tally.
    index: Vec<[Option<u16>; Kind::ALL.len()]>,
    pub tallies: Vec<Tally>,
    pub contexts: Vec<Context>,
    /// Their indices, by fingerprint.
    known: FxHashMap<u64, usize>,
}

impl Evidence {
    /// Adds the leaks of one run, whose captured registers are `words`.
    pub fn record(&mut self, leaks: &[Leak], calls: &CallStack, summary: &Summary, words: &[u64]) {
        self.index.resize(summary.sites.len(), Default::default());
        let context = self.context(leaks.iter().any(|leak| leak.kind != Kind::Collision), calls);
        let mut counts = context.map(|context| &mut self.contexts[context].counts);
        for leak in leaks {
            let index = *self.index[usize::from(leak.site)][leak.kind as usize].get_or_insert_with(|| {
                let is_in_place = leak.kind == Kind::Collision && summary.has_loaded(leak, words);
                self.tallies.push(Tally { leak: *leak, count: 0, is_in_place });
                (self.tallies.len() - 1) as u16
            });
            let index = usize::from(index);
            let tally = &mut self.tallies[index];
            tally.count += 1;
            tally.leak.taint |= leak.taint;
            tally.leak.secret_bytes = tally.leak.secret_bytes.max(leak.secret_bytes);
            if let Some(counts) = &mut counts {
                add_at(counts, index, 1);
            }
        }
    }

    /// Adds further runs whose leaks are those of one that was recorded.
    pub fn repeat(&mut self, leaks: &[Leak], runs: u64, runs_by_context: &[u64]) {
        for leak in leaks {
            let index = self.index[usize::from(leak.site)][leak.kind as usize];
            let index = usize::from(index.expect("the recorded run made the tally"));
            self.tallies[index].count += runs;
            for (context, &runs) in self.contexts.iter_mut().zip(runs_by_context) {
                add_at(&mut context.counts, index, runs);
            }
        }
    }

    /// The index of the context for these calls. Only collisions may find no room.
    #[inline(always)]
    pub fn context(&mut self, has_timing_leak: bool, calls: &CallStack) -> Option<usize> {
        let known = self.known.get(&calls.fingerprint()).copied();
        known.or_else(|| {
            (has_timing_leak || self.contexts.len() < MAX_STACKS_FOR_COLLISIONS)
                .then(|| self.add_context(calls))
        })
    }

    #[cold]
    fn add_context(&mut self, calls: &CallStack) -> usize {
        let (fingerprint, kept) = match self.contexts.len() {
            ..MAX_WHOLE_STACKS => (calls.fingerprint(), MAX_RECORDED_CALLS),
            _ => (calls.inner_fingerprint(CALLS_OF_SHORTENED_STACK), CALLS_OF_SHORTENED_STACK),
        };
        *self.known.entry(fingerprint).or_insert_with(|| {
            let callers = calls.callers().into_iter().take(kept).collect();
            self.contexts.push(Context { is_shortened: calls.depth() > kept, callers, counts: Vec::new() });
            self.contexts.len() - 1
        })
    }

    fn timing_tallies(&self) -> impl Iterator<Item = (usize, &Tally)> {
        self.tallies.iter().enumerate().filter(|(_, tally)| tally.leak.kind != Kind::Collision)
    }

    pub fn timing_leaks(&self) -> u64 {
        self.timing_tallies().map(|(_, tally)| tally.count).sum()
    }

    /// How many stacks with a timing leak lack their outer calls.
    pub fn shortened_stacks(&self) -> u64 {
        let has_leak =
            |context: &&Context| self.timing_tallies().any(|(index, _)| context.counts.get(index) > Some(&0));
        self.contexts.iter().filter(|context| context.is_shortened).filter(has_leak).count() as u64
    }
}

/// Adds to a count in a list that ends where its zeros begin.
#[inline(always)]
pub fn add_at(counts: &mut Vec<u64>, index: usize, more: u64) {
    if counts.len() <= index {
        counts.resize(index + 1, 0);
    }
    counts[index] += more;
}

/// The first place at which some secrets reached one kind of quantity.
pub struct FirstSight {
    pub taint: Taint,
    pub block: BlockIndex,
    pub address: u64,
    pub callers: Vec<BlockIndex>,
}

#[derive(Default)]
pub struct FirstSights {
    seen: Taint,
    pub sights: Vec<FirstSight>,
}

impl FirstSights {
    pub fn is_new(&self, taint: Taint) -> bool {
        taint & NARROW & !self.seen != 0
    }

    pub fn add(&mut self, sight: FirstSight) {
        let taint = sight.taint & NARROW & !self.seen;
        self.seen |= taint;
        self.sights.push(FirstSight { taint, ..sight });
    }
}
