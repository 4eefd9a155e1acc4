//! Keeps the repairs affordable. Bounded loops multiply when they nest, and could keep a program running for years.

use std::collections::BTreeMap;

use tacit_profile::{Module as Trained, Profile};

use super::sightings::Run;
use crate::lower::constant_time::{Call, Origin};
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

/// The bytes of code that ran for each repair. A shared routine's are split by how often each called it.
fn charges(trained: &Trained, pieces: &BTreeMap<u64, Origin>, calls: &[Call<u64>]) -> BTreeMap<usize, f64> {
    let (mut charges, mut routines) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for call in calls {
        let runs = trained.blocks.get(&call.returns_to).map_or(0, |block| block.runs);
        // The run may have been stopped within a first call.
        routines.entry(call.routine).or_default().push((call.repair, runs as f64 + 1.0));
    }
    for (address, bytes) in work(trained) {
        let payers = match pieces.range(..=address).next_back() {
            Some((_, &Origin::Step { repair, .. })) => &[(repair, 1.0)][..],
            Some((&start, Origin::Shared)) => {
                routines.range(start..=address).next_back().map_or(&[][..], |it| it.1)
            }
            _ => &[],
        };
        let all: f64 = payers.iter().map(|payer| payer.1).sum();
        payers
            .iter()
            .for_each(|&(repair, share)| *charges.entry(repair).or_default() += bytes as f64 * share / all);
    }
    charges
}

/// The repair for which most instructions ran.
pub fn costliest<'a>(run: &Run<'a>) -> Option<&'a Repair> {
    let modules = run.profile.modules.iter().zip(&run.sources);
    let charged = modules
        .filter_map(|(trained, source)| Some((trained, run.round.get(&(*source)?)?)))
        .flat_map(|(trained, it)| {
            charges(trained, &it.pieces, &it.calls)
                .into_iter()
                .map(|(repair, bytes)| (&it.repairs[repair], bytes))
        });
    charged.max_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0)
}

pub fn note(original: &Profile, repaired: &Profile) -> Option<String> {
    let growth = instructions(repaired) / instructions(original).max(1);
    (growth >= 2)
        .then(|| format!("With its repairs, the training run executes about {growth} times as much code."))
}

#[cfg(test)]
mod tests {
    use tacit_profile::Block;

    use super::*;
    use crate::lower::constant_time::Role;

    #[test]
    fn a_routine_is_charged_to_its_callers() {
        let step = |repair| Origin::Step { repair, step: 0, role: Role::Step };
        let pieces = [(0, Origin::Shared), (100, step(0)), (200, step(1))].into();
        let blocks = [(10, 5000), (100, 100), (200, 9)].map(|(at, runs)| (at, Block { bytes: 10, runs }));
        let trained = Trained { blocks: blocks.into(), ..Trained::default() };
        let calls = [Call { repair: 1, routine: 10, returns_to: 200 }];
        assert_eq!(charges(&trained, &pieces, &calls), [(0, 1000.0), (1, 50_090.0)].into());
    }
}
