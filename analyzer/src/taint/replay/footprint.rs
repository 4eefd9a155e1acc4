//! What every run of a block reads and writes, in registers and relative to its addresses.

use std::collections::BTreeSet;

use super::{Group, Hazard, Relative};
use crate::taint::optimise::{architectural, inputs_and_outputs};
use crate::taint::registers::{BITS, Word};
use crate::taint::summary::{Op, Summary};

/// Accesses that lie closer than this count as one stretch, which keeps the hazards few.
const MAX_GAP: i128 = 64;
/// With more, checking them would cost as much as the operations do.
const MAX_HAZARDS: usize = 1024;

/// The part of an address that a run decides.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Terms {
    pub base: u16,
    pub index: u16,
    pub scale: u8,
    pub segment: u16,
}

pub struct Footprint {
    pub(super) groups: Vec<Terms>,
    /// For each access of the summary.
    pub(super) places: Vec<Relative>,
    pub(super) hazards: Vec<Hazard>,
    pub(super) inputs: Vec<(Word, u64)>,
    pub(super) outputs: Vec<(Word, u64)>,
}

/// Nearby accesses of one group, and the positions among the operations of two of them.
struct Stretch {
    group: Group,
    start: i128,
    end: i128,
    first_store: Option<usize>,
    last_access: usize,
}

impl Footprint {
    /// `None` for a block whose effect depends on more than taint and plain addresses.
    pub fn of(summary: &Summary) -> Option<Self> {
        if summary.ops.iter().any(|op| matches!(op, Op::Special(_))) {
            return None;
        }
        let (mut groups, mut places) = (Vec::new(), Vec::new());
        for address in summary.accesses.iter().map(|access| access.address) {
            if address.is_32_bit || address.field.is_some() {
                return None;
            }
            let terms = Terms {
                base: address.base,
                index: address.index,
                scale: address.scale,
                segment: address.segment,
            };
            let group = groups.iter().position(|&known| known == terms).unwrap_or_else(|| {
                groups.push(terms);
                groups.len() - 1
            });
            places.push(Relative { group: group.try_into().ok()?, displacement: address.displacement });
        }
        let hazards = hazards(&stretches(summary, &places));

        let (read, written) = inputs_and_outputs(summary);
        let [inputs, outputs] =
            [read, written].map(|set| [0, BITS].map(|plane| architectural(&set, plane)).concat());
        (hazards.len() <= MAX_HAZARDS).then_some(Self { groups, places, hazards, inputs, outputs })
    }
}

fn stretches(summary: &Summary, places: &[Relative]) -> Vec<Stretch> {
    let mut stretches = Vec::new();
    for (position, op) in summary.ops.iter().enumerate() {
        let Some(access) = op.access().map(usize::from) else { continue };
        let start = i128::from(places[access].displacement as i64);
        stretches.push(Stretch {
            group: places[access].group,
            start,
            end: start + i128::from(summary.accesses[access].bytes.max(1)),
            first_store: op.is_store().then_some(position),
            last_access: position,
        });
    }
    stretches.sort_by_key(|stretch| (stretch.group, stretch.start));
    stretches.dedup_by(|next, kept| {
        let is_near = next.group == kept.group && next.start <= kept.end + MAX_GAP;
        if is_near {
            kept.end = kept.end.max(next.end);
            kept.first_store = kept.first_store.into_iter().chain(next.first_store).min();
            kept.last_access = kept.last_access.max(next.last_access);
        }
        is_near
    });
    stretches
}

/// A replay makes all its checks before its first write, so only what follows a store can be affected.
fn hazards(stretches: &[Stretch]) -> Vec<Hazard> {
    let mut pairs = BTreeSet::new();
    for (one, stored) in stretches.iter().enumerate() {
        let Some(store) = stored.first_store else { continue };
        let later =
            stretches.iter().enumerate().filter(|(_, it)| it.group != stored.group && it.last_access > store);
        pairs.extend(later.map(|(other, _)| (one.min(other), one.max(other))));
    }
    let hazard = |(first, second): (usize, usize)| {
        let (first, second) = (&stretches[first], &stretches[second]);
        Hazard {
            groups: [first.group, second.group],
            bias: (first.end - 1 - second.start) as u64,
            apart: (first.end - first.start + second.end - second.start - 1) as u64,
        }
    };
    pairs.into_iter().map(hazard).collect()
}
