//! Keeps the repairs affordable. Bounded loops multiply when they nest, and could keep a program running for years.

use std::collections::BTreeMap;

use tacit_profile::{Module as Trained, Profile};

use super::sightings::Run;
use crate::lower::constant_time::Origin;
use crate::plan::constant_time::Repair;

/// A repaired program may run so many times the original's instructions, or `LEAST_BUDGET` if that is more.
const MOST_GROWTH: u64 = 256;
const LEAST_BUDGET: u64 = 1 << 27;
const BYTES_PER_INSTRUCTION: u64 = 4;

/// Each block's address, with the bytes of code that ran there.
fn work(module: &Trained) -> impl Iterator<Item = (u64, u64)> {
    module.blocks.iter().map(|(&address, block)| (address, block.runs.saturating_mul(block.bytes.into())))
}

/// Roughly how many instructions training ran.
fn instructions(profile: &Profile) -> u64 {
    profile.modules.iter().flat_map(work).fold(0, |all: u64, it| all.saturating_add(it.1))
        / BYTES_PER_INSTRUCTION
}

pub fn budget(original: &Profile) -> u64 {
    instructions(original).saturating_mul(MOST_GROWTH).max(LEAST_BUDGET)
}

/// The repair in which most instructions ran.
pub fn costliest<'a>(run: &Run<'a>) -> Option<&'a Repair> {
    let mut totals = BTreeMap::new();
    for (trained, source) in run.profile.modules.iter().zip(&run.sources) {
        let Some(rewritten) = source.and_then(|source| run.round.get(&source)) else { continue };
        for (address, bytes) in work(trained) {
            if let Some((_, &Origin::Step { repair, .. })) = rewritten.pieces.range(..=address).next_back() {
                let repair = &rewritten.repairs[repair];
                totals.entry(repair.entry()).or_insert((0, repair)).0 += bytes;
            }
        }
    }
    totals.into_values().max_by_key(|total| total.0).map(|total| total.1)
}

pub fn note(original: &Profile, repaired: &Profile) -> Option<String> {
    let growth = instructions(repaired) / instructions(original).max(1);
    (growth >= 2)
        .then(|| format!("With its repairs, the training run executes about {growth} times as much code."))
}
