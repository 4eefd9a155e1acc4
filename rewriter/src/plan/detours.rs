//! Finds room in the original code for a jump to new code, where the rest of a module stays as it is.
//!
//! A jump takes five bytes, and a branch often has two, so its neighbours move with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{Code as Opcode, FlowControl, Instruction, Mnemonic};

use crate::facts::procedures::Code;
use crate::facts::{Exit, falls_through};

pub const NEAR_JUMP: u64 = 5;
pub const SHORT_JUMP: u64 = 2;

/// Instructions that move, of which only the first is ever jumped to.
pub struct Detour {
    pub instructions: Range<usize>,
    /// Where its jump is, if it has room only for a short jump to there.
    pub island: Option<u64>,
}

/// What earlier passes have done to a module's original code.
#[derive(Clone, Default)]
pub struct Claims {
    /// The instructions that they have overwritten, each with whether a jump now takes its place.
    moved: BTreeMap<u64, bool>,
    /// Those to which their new code goes back.
    pub entered: BTreeSet<u64>,
}

impl Claims {
    pub fn has_moved(&self, address: u64) -> bool {
        self.moved.contains_key(&address)
    }

    /// Whether only traps are left there.
    pub fn hides(&self, address: u64) -> bool {
        self.moved.get(&address) == Some(&false)
    }
}

pub struct Detours<'a> {
    code: &'a Code<'a>,
    earlier: &'a Claims,
    /// By first instruction.
    pub all: BTreeMap<usize, Detour>,
}

impl<'a> Detours<'a> {
    pub fn new(code: &'a Code<'a>, earlier: &'a Claims) -> Self {
        Self { code, earlier, all: BTreeMap::new() }
    }

    /// The earlier ones, with these detours, and new code that goes back to `entered`.
    pub fn claims(&self, entered: impl IntoIterator<Item = u64>) -> Claims {
        let mut claims = self.earlier.clone();
        claims.entered.extend(entered);
        for moved in self.all.values().map(|detour| self.moved(detour)) {
            claims.moved.extend(moved.iter().enumerate().map(|(index, it)| (it.ip(), index == 0)));
            claims.entered.extend(moved.last().map(Instruction::next_ip));
        }
        claims
    }

    pub fn moved(&self, detour: &Detour) -> &'a [Instruction] {
        &self.code.graph.instructions[detour.instructions.clone()]
    }

    /// Moves the branch at `address`. Returns whether there was room.
    pub fn add(&mut self, address: u64) -> bool {
        let Some(branch) = self.code.graph.index_of(address) else { return false };
        if self.is_moved(branch) || self.earlier.has_moved(address) {
            return self.is_moved(branch);
        }
        if let Some((_, earlier)) =
            self.all.range(..branch).next_back().map(|(first, it)| (*first, it.instructions.clone()))
            && (earlier.end..=branch).all(|index| self.can_follow(index))
            && self.bytes(&(earlier.end..branch + 1)) < NEAR_JUMP
        {
            self.all.entry(earlier.start).and_modify(|detour| detour.instructions.end = branch + 1);
            return true;
        }
        let instructions = self.widen(branch, NEAR_JUMP);
        if self.bytes(&instructions) >= NEAR_JUMP {
            self.all.insert(instructions.start, Detour { instructions, island: None });
            return true;
        }
        if self.bytes(&instructions) < SHORT_JUMP {
            return false;
        }
        self.all.insert(instructions.start, Detour { instructions: instructions.clone(), island: None });
        let island = self.make_island(instructions.start);
        match island {
            Some(_) => _ = self.all.insert(instructions.start, Detour { instructions, island }),
            None => _ = self.all.remove(&instructions.start),
        }
        island.is_some()
    }

    /// Moves other instructions of the function, enough for their own jump and for one more.
    fn make_island(&mut self, first: usize) -> Option<u64> {
        let graph = &self.code.graph;
        let from = graph.instructions[first].ip() + SHORT_JUMP;
        let function = |index| graph.blocks[graph.block_containing(index)].function;
        let near = first.saturating_sub(64)..graph.instructions.len().min(first + 64);
        let usable = near.filter(|&index| function(index) == function(first) && self.can_move(index));
        let roomy =
            usable.map(|index| self.widen(index, 2 * NEAR_JUMP)).filter(|it| self.bytes(it) >= 2 * NEAR_JUMP);
        let place = |instructions: &Range<usize>| graph.instructions[instructions.start].ip() + NEAR_JUMP;
        let in_reach = roomy.filter(|it| i8::try_from(place(it).wrapping_sub(from) as i64).is_ok());
        // What training ran is sure to be code.
        let instructions = in_reach.max_by_key(|it| self.code.ran[it.start])?;
        let island = place(&instructions);
        self.all.insert(instructions.start, Detour { instructions, island: None });
        Some(island)
    }

    fn widen(&self, index: usize, wanted: u64) -> Range<usize> {
        let mut range = index..index + 1;
        while self.bytes(&range) < wanted && self.can_follow(range.start) && self.can_move(range.start - 1) {
            range.start -= 1;
        }
        while self.bytes(&range) < wanted && self.can_follow(range.end) {
            range.end += 1;
        }
        range
    }

    pub fn bytes(&self, instructions: &Range<usize>) -> u64 {
        self.code.graph.instructions[instructions.clone()]
            .iter()
            .map(|instruction| instruction.len() as u64)
            .sum()
    }

    fn is_moved(&self, index: usize) -> bool {
        self.all.range(..=index).next_back().is_some_and(|(_, detour)| detour.instructions.contains(&index))
    }

    /// A call stays, as unwinding goes by its return address.
    fn can_move(&self, index: usize) -> bool {
        let all = &self.code.graph.instructions;
        let Some(instruction) = all.get(index) else { return false };
        let is_simple = instruction.is_jcc_short_or_near()
            || instruction.is_jmp_short_or_near()
            || instruction.code() == Opcode::Retnq
            || (instruction.flow_control() == FlowControl::Next
                && instruction.mnemonic() != Mnemonic::Endbr64);
        let overlaps = all.get(index + 1).is_some_and(|next| next.ip() < instruction.next_ip())
            || all[index.saturating_sub(14)..index]
                .iter()
                .any(|earlier| earlier.next_ip() > instruction.ip());
        is_simple && !overlaps && !self.is_moved(index) && !self.earlier.has_moved(instruction.ip())
    }

    /// Whether an instruction can move, and is reached only from the one before it.
    fn can_follow(&self, index: usize) -> bool {
        let graph = &self.code.graph;
        if index == 0 || !self.can_move(index) {
            return false;
        }
        let (id, previous) = (graph.block_containing(index), &graph.instructions[index - 1]);
        let is_sheltered = || {
            !graph.blocks[id].is_open
                && !self.code.targets.contains(&id)
                && matches!(graph.blocks[id - 1].exit, Exit::Plain | Exit::Jump(_))
        };
        previous.next_ip() == graph.instructions[index].ip()
            && !self.earlier.entered.contains(&previous.next_ip())
            && falls_through(previous)
            && (graph.blocks[id].instructions.start != index || is_sheltered())
    }
}
