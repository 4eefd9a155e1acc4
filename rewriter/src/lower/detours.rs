//! Takes only some instructions through a `Lower`, for a pass that leaves the rest of a module where it is.

use std::ops::Range;

use super::assembler::Label;
use super::{Lower, Original, Outcome, Stretch};
use crate::facts::procedures::Code;
use crate::plan::Detours;

/// The new code of one detour.
pub struct Diverted {
    /// The address of its first original instruction.
    pub original: u64,
    pub entrance: Label,
    pub extent: Range<usize>,
    /// Whether every one of its instructions works there.
    pub is_whole: bool,
}

/// In order of address.
pub fn divert(code: &Code, detours: &Detours, lower: &mut impl Lower) -> Vec<Diverted> {
    let original = |index: usize| {
        let block = code.graph.block_containing(index);
        let live = code.liveness.through(&code.graph, block);
        let position = index - code.graph.blocks[block].instructions.start;
        Original { block, index, live_before: live[position], live_after: live[position + 1] }
    };
    let mut all = Vec::new();
    for indices in detours.all.values().map(|detour| detour.instructions.clone()) {
        let (start, first) = (lower.assembler().position(), original(indices.start));
        let entrances = lower.enter(Stretch { first, is_fallen_into: false, is_hot_loop: false });
        let mut is_whole = true;
        for index in indices.clone() {
            is_whole &= matches!(lower.instruction(original(index)), Outcome::Done | Outcome::Borrows);
        }
        lower.leave(original(indices.end - 1), false);
        all.push(Diverted {
            original: code.graph.instructions[first.index].ip(),
            entrance: entrances.outer,
            extent: start..lower.assembler().position(),
            is_whole,
        });
    }
    all
}
