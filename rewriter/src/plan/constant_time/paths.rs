//! Works out where paths may be waiting while each step runs, and what a waiting path must keep.
//!
//! A secret branch runs both its paths. One goes on, and the other waits at its first step with a copy of its state. A
//! path that would pass a waiting one waits in turn, and two that wait at one step become one.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Mnemonic, Register};

use super::operands::frame_pointer;
use super::steps::{Access, MXCSR, Op, Place, StepId, Steps};
use crate::facts::{Gpr, Registers};

/// More slots than this cost more to keep at each branch than their stores cost to make conditional.
const MOST_SLOTS: usize = 48;

/// A height on the stack, and a size.
pub type Slot = (i64, usize);

/// What a path keeps while it waits: all that it needs and that others may change.
#[derive(Clone, Default, PartialEq)]
pub struct Kept {
    pub registers: Registers,
    pub slots: BTreeSet<Slot>,
}

pub struct Paths {
    /// Before each step.
    pub live: Vec<Registers>,
    /// For each step, those at which a path may be waiting. If there are none, the running path is the wanted one.
    pub waiting: Vec<BTreeSet<StepId>>,
    pub kept: BTreeMap<StepId, Kept>,
    /// The variables on the stack that each path has its own value of, as of a register.
    own_slots: BTreeSet<Slot>,
}

/// A secret branch's successors: the one that goes on, and the one that waits.
pub fn sides(steps: &Steps, branch: StepId) -> [StepId; 2] {
    let mut sides = [0, 1].map(|side| steps.all[branch].next[side]);
    sides.sort_by_key(|&id| (!steps.all[id].escapes(), id));
    sides
}

/// Whether a path can go on to `next` without passing or meeting one that waits.
pub fn goes_straight(steps: &Steps, waiting: &BTreeSet<StepId>, next: StepId) -> bool {
    steps.all[next].escapes() || waiting.first().is_none_or(|&first| next < first)
}

fn liveness(steps: &Steps) -> Vec<Registers> {
    let (mut live, mut changed) = (vec![Registers::NONE; steps.all.len()], true);
    while std::mem::take(&mut changed) {
        for (id, step) in steps.all.iter().enumerate().rev() {
            let after = step.onward().iter().fold(MXCSR, |all, &next| all | live[next]);
            let before = step.effects.live_before(after) - Gpr::RSP;
            changed |= std::mem::replace(&mut live[id], before) != before;
        }
    }
    live
}

impl Paths {
    pub fn new(steps: &Steps) -> Self {
        let waiting = vec![BTreeSet::new(); steps.all.len()];
        let mut paths =
            Self { live: liveness(steps), waiting, kept: BTreeMap::new(), own_slots: BTreeSet::new() };
        paths.find_waiting(steps);
        paths.own_slots = paths.choose_slots(steps);
        paths.find_kept(steps);
        paths
    }

    fn find_waiting(&mut self, steps: &Steps) {
        let mut pending: BTreeSet<_> =
            (0..steps.all.len()).filter(|&id| steps.all[id].join.is_some()).collect();
        while let Some(id) = pending.pop_first() {
            let (step, mut waiting) = (&steps.all[id], self.waiting[id].clone());
            let mut flow = |to: StepId, more: &mut dyn Iterator<Item = StepId>| {
                let known = self.waiting[to].len();
                self.waiting[to].extend(more);
                pending.extend((self.waiting[to].len() > known).then_some(to));
            };
            let mut onward = step.onward().to_vec();
            if step.join.is_some() {
                let [first, second] = sides(steps, id);
                waiting.insert(second);
                onward = vec![first];
            }
            // A path that ends, as it may at a latch, leaves the turn to any of those that wait.
            if step.leaves() || step.op == Op::Latch {
                waiting.iter().for_each(|&next| flow(next, &mut waiting.range(next + 1..).copied()));
            }
            for next in onward {
                if goes_straight(steps, &waiting, next) {
                    flow(next, &mut waiting.iter().copied());
                    continue;
                }
                let all: BTreeSet<_> = waiting.iter().copied().chain([next]).collect();
                all.range(..=next).for_each(|&resumed| flow(resumed, &mut all.range(resumed + 1..).copied()));
                self.kept.entry(next).or_default();
            }
            waiting.into_iter().for_each(|step| _ = self.kept.entry(step).or_default());
        }
    }

    /// The stack below this matters to no path that waits while a step runs.
    pub fn floor(&self, steps: &Steps, id: StepId) -> i64 {
        self.waiting[id].iter().map(|&waiting| steps.floor(waiting)).min().unwrap_or(i64::MAX)
    }

    /// Whether a store happens whether or not its path is wanted.
    pub fn stores_anyway(&self, steps: &Steps, id: StepId, access: Access) -> bool {
        match access.place {
            Place::Frame(at) => {
                at + access.bytes as i64 <= self.floor(steps, id)
                    || self.own_slots.contains(&(at, access.bytes))
            }
            _ => self.waiting[id].is_empty(),
        }
    }

    /// A path must find what it has stored in a variable, or its counters and pointers would turn secret. No other
    /// thread may see such a store, so a variable whose address is taken does not count.
    fn choose_slots(&self, steps: &Steps) -> BTreeSet<Slot> {
        let (mut stored, mut loaded, mut taken) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for (id, step) in steps.all.iter().enumerate() {
            let instruction = &steps.node_of(id).instruction;
            let height_of = |register| match register {
                Register::RSP => Some(step.height),
                Register::RBP => frame_pointer(&steps.contexts[step.context], step.node),
                _ => None,
            };
            let is_own =
                step.context == 0 && !matches!(instruction.op0_register(), Register::RSP | Register::RBP);
            taken.extend(match instruction.mnemonic() {
                Mnemonic::Lea if is_own => height_of(instruction.memory_base())
                    .map(|it| it + instruction.memory_displacement64() as i64),
                Mnemonic::Mov if is_own => height_of(instruction.op1_register()),
                _ => None,
            });
            if let Some(Access { place: Place::Frame(at), bytes, reads, writes, .. }) = step.access
                && at + bytes as i64 > self.floor(steps, id)
            {
                stored.extend(writes.then_some((at, bytes)));
                loaded.extend(reads.then_some((at, bytes)));
            }
        }
        let is_private =
            |slot: &&Slot| taken.is_empty() || (loaded.contains(slot) && !taken.contains(&slot.0));
        let mut slots: Vec<_> = stored.iter().filter(is_private).copied().collect();
        slots.sort_by_key(|slot| (!loaded.contains(slot), slot.1));
        slots.into_iter().take(MOST_SLOTS).collect()
    }

    fn find_kept(&mut self, steps: &Steps) {
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for (id, step) in steps.all.iter().enumerate().filter(|(id, _)| !self.waiting[*id].is_empty()) {
                // A path that goes on here first gets its own state back.
                let mut written = self.kept.get(&id).cloned().unwrap_or_default();
                written.registers |= if step.leaves() { Registers::NONE } else { step.effects.writes };
                if let Some(Access { place: Place::Frame(at), bytes, writes: true, .. }) = step.access {
                    written.slots.extend(self.own_slots.get(&(at, bytes)));
                }
                for &waiting in &self.waiting[id] {
                    let kept =
                        self.kept.get_mut(&waiting).expect("each step at which a path waits has an entry");
                    let (registers, slots) = (kept.registers, kept.slots.len());
                    kept.registers |= written.registers & self.live[waiting];
                    kept.slots
                        .extend(written.slots.iter().filter(|it| it.0 + it.1 as i64 > steps.floor(waiting)));
                    changed |= (registers, slots) != (kept.registers, kept.slots.len());
                }
            }
        }
        for (&waiting, kept) in &mut self.kept {
            kept.registers |= self.live[waiting] & Registers::FLAGS;
        }
    }

    /// What paths that wait at these steps expect to find in registers.
    pub fn left_in_place(&self, waiting: &BTreeSet<StepId>) -> Registers {
        waiting.iter().fold(Registers::NONE, |all, id| all | (self.live[*id] - self.kept[id].registers))
    }
}
