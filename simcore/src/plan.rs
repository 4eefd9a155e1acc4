//! What may be asked of a simulation beyond its `Options`, and what then comes back.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::Serialize;

use crate::pipeline::Core;
use crate::sampling::Estimate;
use crate::simulation::Outcome;

/// The default asks for nothing more.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Plan {
    /// Times only one short window in so many instructions. It excludes the others here, a region, a warm-up, a limit,
    /// faults and traces.
    pub sample_period: Option<u64>,
    /// Also counts each stretch of so many instructions by itself.
    pub interval: Option<u64>,
    /// For a server: a shell command that runs beside it, without timing, once it waits. Its end stops the server.
    pub drive: Option<OsString>,
    /// Also observes the ciphertext in DRAM after every store, for [`compare_ciphertexts`](crate::compare_ciphertexts).
    pub watches_ciphertexts: bool,
}

/// What a simulation with a [`Plan`] gave.
#[non_exhaustive]
pub struct Findings {
    /// With sampling, its statistics are those of the windows.
    pub outcome: Outcome,
    /// For a sampled run.
    pub estimate: Option<Estimate>,
    /// In order. The last may be short.
    pub intervals: Vec<Interval>,
}

/// The counts of one stretch of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Interval {
    /// Committed instructions.
    pub instructions: u64,
    /// The cycles that they took.
    pub cycles: u64,
    /// Of committed branches.
    pub mispredictions: u64,
    /// By the name of each cache.
    pub misses: BTreeMap<String, u64>,
}

pub(crate) struct Intervals {
    length: u64,
    /// The count of instructions at which the present one ends.
    pub ends_at: u64,
    /// The counts of all before it.
    so_far: Interval,
    pub ended: Vec<Interval>,
}

impl Intervals {
    pub fn new(length: Option<u64>) -> Self {
        let length = length.map_or(u64::MAX, |it| it.max(1));
        Self { length, ends_at: length, so_far: Interval::default(), ended: Vec::new() }
    }

    /// Ends the present one, if any were asked for and it is not empty.
    pub fn end(&mut self, core: &mut Core) {
        let (counts, misses) = (&core.counts, core.memory.misses());
        if self.length == u64::MAX || counts.cycles == self.so_far.cycles {
            return;
        }
        let (instructions, cycles, mispredictions) =
            (counts.instructions, counts.cycles, counts.mispredictions);
        let before =
            std::mem::replace(&mut self.so_far, Interval { instructions, cycles, mispredictions, misses });
        let since = |(level, misses): (&String, &u64)| {
            (level.clone(), misses - before.misses.get(level).unwrap_or(&0))
        };
        self.ended.push(Interval {
            instructions: instructions - before.instructions,
            cycles: cycles - before.cycles,
            mispredictions: mispredictions - before.mispredictions,
            misses: self.so_far.misses.iter().map(since).collect(),
        });
        self.ends_at = (instructions / self.length + 1).saturating_mul(self.length);
    }
}
