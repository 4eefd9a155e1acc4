//! Tallies the leaks of one block, by instruction and by call stack, in bounded memory.

use tacit_profile::Kind;

use crate::calls::{BlockIndex, CallStack};
use crate::taint::{Leak, NARROW, Summary, Taint};

/// Arithmetic helpers store secrets under hundreds of stacks, which no reader wants.
const MAX_STACKS_FOR_COLLISIONS: usize = 8;
const MAX_STACKS: usize = 64;

pub struct Tally {
    /// The first leak, with the taint and the properties of all later ones added.
    pub leak: Leak,
    pub count: u64,
    pub is_in_place: bool,
}

pub struct Context {
    fingerprint: u64,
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

    /// The index of the context for these calls, unless there is no room for another.
    #[inline(always)]
    pub fn context(&mut self, has_timing_leak: bool, calls: &CallStack) -> Option<usize> {
        let fingerprint = calls.fingerprint();
        let known = self.contexts.iter().position(|context| context.fingerprint == fingerprint);
        let limit = if has_timing_leak { MAX_STACKS } else { MAX_STACKS_FOR_COLLISIONS };
        known.or_else(|| (self.contexts.len() < limit).then(|| self.add_context(calls)))
    }

    #[cold]
    fn add_context(&mut self, calls: &CallStack) -> usize {
        self.contexts.push(Context {
            fingerprint: calls.fingerprint(),
            callers: calls.callers(),
            counts: Vec::new(),
        });
        self.contexts.len() - 1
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
