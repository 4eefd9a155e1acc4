//! What is counted for each site.

use super::chance::{odds_of_repeat, probability};
use crate::file::{BlockWrite, Outcome};

/// What level `enhanced` promises, and so the measure for repeats under a mask.
const PROMISED_MASK_BYTES: u8 = 4;
const MISSES: usize = BlockWrite::FAR_MISS as usize;

/// The writes of one site.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    pub total: u64,
    /// Blocks outside the masks that stayed or returned.
    pub data_repeats: u64,
    /// Writes of a fresh mask or its data, less the slivers that were prepared, and how many of them repeated.
    pub masked: u64,
    pub masked_repeats: u64,
    /// Writes of zero masks.
    pub cleared: u64,
    /// Writes that changed a block of masks. Only through those can chance touch the site.
    pub changed_masks: u64,
}

impl Writes {
    pub fn add(&mut self, write: BlockWrite) {
        let is_masked = write.is_masked && !write.is_sliver;
        self.total += 1;
        self.data_repeats += u64::from(write.repeats() && !write.is_mask);
        self.masked += u64::from(is_masked);
        self.masked_repeats += u64::from(is_masked && write.repeats());
        self.changed_masks +=
            u64::from(write.is_mask && (write.is_masked || write.outcome != Outcome::Stayed));
        self.cleared += u64::from(write.is_mask && !write.is_masked);
    }

    pub fn expected_masked_repeats(&self) -> f64 {
        self.masked as f64 * odds_of_repeat(PROMISED_MASK_BYTES)
    }

    pub fn chance_of_masked_repeats(&self) -> f64 {
        probability(self.masked_repeats, self.expected_masked_repeats())
    }
}

/// How one site's writes compare between two runs, by how narrowly they missed another outcome.
#[derive(Clone, Copy, Default)]
pub struct Pairs {
    pub total: u64,
    near_misses: [u64; MISSES],
    differences: [u64; MISSES],
}

impl Pairs {
    pub fn add(&mut self, pair: [BlockWrite; 2]) {
        self.total += 1;
        for write in pair {
            self.near_misses[usize::from(write.miss) - 1] += 1;
        }
        if pair[0].outcome != pair[1].outcome {
            // The write that changed its block, or else the one that did not stay.
            let missed = pair.iter().find(|write| !write.repeats()).map(|write| write.miss);
            self.differences[usize::from(missed.unwrap_or(pair[0].miss.min(pair[1].miss))) - 1] += 1;
        }
    }

    /// A write to a block that the other run did not write here. Whether a template writes at all
    /// can hang on one byte of mask.
    pub fn add_unmatched(&mut self) {
        self.total += 1;
        self.differences[0] += 1;
    }

    pub fn differences(&self) -> u64 {
        self.differences.iter().sum()
    }

    /// How many tests `chance_of_differences` makes.
    pub fn tests(&self) -> usize {
        (0..MISSES).filter(|&miss| self.near_misses[miss] + self.differences[miss] > 0).count()
    }

    /// The least probability, among the sizes of miss, that random masks made the differences.
    /// At most `with_masks` of the writes had to do with a mask.
    pub fn chance_of_differences(&self, with_masks: u64) -> f64 {
        let chance = |miss: usize| {
            let trials = self.near_misses[miss].max(self.differences[miss]).min(with_masks);
            probability(self.differences[miss], trials as f64 * odds_of_repeat(miss as u8 + 1))
        };
        (0..MISSES).map(chance).fold(1.0, f64::min)
    }
}
