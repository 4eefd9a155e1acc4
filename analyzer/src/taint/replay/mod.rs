//! Repeats the effect of an earlier run of a block, without going through its operations.
//!
//! Hot code meets the same taint again and again. A [`Replay`] holds all that one run's effect depended
//! on, and that effect. Checking and applying it takes a step for each register and each 16 bytes
//! of memory, however many instructions the block has. [`Native`] does the same in machine code.

mod footprint;
mod native;
mod recording;

use rustc_hash::{FxHashMap, FxHashSet};

use super::address::captured;
use super::bits::{How, Question};
use super::machine::Machine;
use super::observed::{Leak, SiteCounts};
use super::registers::Word;
use super::summary::Summary;

pub use footprint::Footprint;
pub use native::{Entry, Frame, MAX_REPLAYS, Native, Outcome, ReplayId, Source};

/// Names the accesses whose addresses differ only by their displacements.
type Group = u8;

/// Where each group's displacements count from, in the current run.
pub struct Bases([u64; 1 << Group::BITS]);

/// An address, relative to its group's base.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Relative {
    group: Group,
    displacement: u64,
}

/// The bytes of a word or a piece of memory that `mask` selects. `taint` is zero elsewhere.
#[derive(Clone, Copy, Default)]
struct Selection<T> {
    mask: T,
    taint: T,
}

/// Sixteen bytes of shadow memory, as a run found them and as it left them.
struct Piece {
    at: Relative,
    before: Selection<u128>,
    after: Selection<u128>,
    /// The secret bits of the bytes that have narrow taint, before and after.
    bits: [Selection<u128>; 2],
    /// All ones in the bytes that were given a secret at any time in the run.
    held: u128,
}

/// Two stretches of memory, of which a store to the first may change what the second holds.
#[derive(Clone, Copy)]
struct Hazard {
    groups: [Group; 2],
    /// Added to the distance of the bases, so that the stretches overlap when the sum is below `apart`.
    bias: u64,
    apart: u64,
}

/// A question that the rules asked about an address or a value, and its answer.
enum Guard {
    /// The zone of `ReadOnly` that held it.
    Zone(Relative, usize),
    AllocatorMetadata(Relative, bool),
    /// The index of the refinement that asked comes first.
    Value(u16, Question, u64),
}

pub struct Replay {
    is_in_allocator: bool,
    inputs: Vec<(Word, Selection<u64>)>,
    outputs: Vec<(Word, Selection<u64>)>,
    /// Each with the overlap that it had.
    hazards: Vec<(Hazard, u64)>,
    guards: Vec<Guard>,
    pieces: Vec<Piece>,
    stores_secret: bool,
    /// What the run added to each site's counts. `apply` leaves this and the leaks to its caller.
    pub counts: Vec<SiteCounts>,
    pub leaks: Vec<Leak>,
    /// As in `Observed`.
    pub used: u64,
}

impl Default for Bases {
    fn default() -> Self {
        Self([0; 1 << Group::BITS])
    }
}

impl Bases {
    #[inline(always)]
    pub fn resolve(&mut self, footprint: &Footprint, words: &[u64]) {
        for (base, terms) in self.0.iter_mut().zip(&footprint.groups) {
            *base = captured(words, terms.base)
                .wrapping_add(captured(words, terms.index).wrapping_mul(terms.scale.into()))
                .wrapping_add(captured(words, terms.segment));
        }
    }

    #[inline(always)]
    fn address(&self, at: Relative) -> u64 {
        self.0[usize::from(at.group)].wrapping_add(at.displacement)
    }
}

impl Selection<u128> {
    /// Whether bytes that passed the check `before` already have this taint.
    #[inline(always)]
    fn follows_from(&self, before: Self) -> bool {
        self.mask & !before.mask == 0 && before.taint & self.mask == self.taint
    }
}

impl Piece {
    #[inline(always)]
    fn is_written(&self) -> bool {
        self.held != 0 || !self.after.follows_from(self.before) || !self.bits[1].follows_from(self.bits[0])
    }
}

impl Hazard {
    /// Equal for two runs if the stretches overlap in the same way, or in neither.
    #[inline(always)]
    fn overlap(&self, bases: &Bases) -> u64 {
        let [first, second] = self.groups.map(|group| bases.0[usize::from(group)]);
        first.wrapping_sub(second).wrapping_add(self.bias).min(self.apart)
    }
}

impl Guard {
    #[inline(always)]
    fn holds(&self, machine: &Machine, bases: &Bases) -> bool {
        match *self {
            Self::Zone(at, zone) => machine.read_only.zone(zone).contains(&bases.address(at)),
            Self::AllocatorMetadata(at, was) => machine.is_allocator_metadata(bases.address(at)) == was,
            Self::Value(_, ref question, answer) => question.answer(machine.words) == answer,
        }
    }
}

/// Blunts each `and` of a block that has met many different public values, and returns whether there was one.
///
/// Such a value is data and no mask. It gives each run other secret bits, so that no replay would fit, here or later.
pub fn blunt_varying<'a>(summary: &mut Summary, replays: impl Iterator<Item = &'a Replay>) -> bool {
    const MOST_MASKS: usize = 4;
    let mut answers: FxHashMap<u16, FxHashSet<u64>> = FxHashMap::default();
    for guard in replays.flat_map(|replay| &replay.guards) {
        if let Guard::Value(refinement, _, answer) = *guard {
            answers.entry(refinement).or_default().insert(answer);
        }
    }
    let mut has_changed = false;
    for (index, _) in answers.into_iter().filter(|(_, answers)| answers.len() > MOST_MASKS) {
        if let How::And { is_blunt, .. } = &mut summary.refinements[usize::from(index)].how {
            has_changed |= !std::mem::replace(is_blunt, true);
        }
    }
    has_changed
}

impl Replay {
    /// Has the effect of running the block, if that is the recorded one. Otherwise changes nothing.
    #[inline(always)]
    pub fn apply(&self, machine: &mut Machine, bases: &Bases) -> bool {
        let is_alike = self.inputs.iter().all(|(word, it)| machine.registers[*word] & it.mask == it.taint)
            && self.is_in_allocator == machine.scope.allocator_stack.is_some()
            // A declassified function needs a list of its secret stores.
            && !(self.stores_secret && machine.scope.secret_writes.is_some())
            && self.hazards.iter().all(|(hazard, overlap)| hazard.overlap(bases) == *overlap)
            && self.guards.iter().all(|guard| guard.holds(machine, bases));
        if !is_alike {
            return false;
        }
        let fits = |&Piece { at, before, bits: [bits, _], .. }: &Piece| {
            machine.memory.piece(bases.address(at)) & before.mask == before.taint
                && (bits.mask == 0
                    || u128::from_le_bytes(machine.memory.raw_bits(bases.address(at))) & bits.mask
                        == bits.taint)
        };
        if !self.pieces.iter().all(fits) {
            return false;
        }
        for Piece { at, after, held, bits: [_, bits], .. } in
            self.pieces.iter().filter(|piece| piece.is_written())
        {
            machine.memory.patch_piece(bases.address(*at), after.mask, after.taint, *held);
            if bits.mask != 0 {
                machine.memory.patch_bits(bases.address(*at), bits.mask, bits.taint);
            }
        }
        for &(word, Selection { mask, taint }) in &self.outputs {
            machine.registers[word] = machine.registers[word] & !mask | taint;
        }
        true
    }
}
