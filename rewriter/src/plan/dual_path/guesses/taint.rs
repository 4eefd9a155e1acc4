//! Why a value may be secret, and which registers and slots may be at one point.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::facts::Registers;
use crate::facts::procedures::{REGISTERS, Slot, members};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Taint(u8);

impl Taint {
    pub const NONE: Self = Self(0);
    /// It comes from a load that training saw read a secret.
    pub const SECRET: Self = Self(1);
    /// It comes from where training did not look.
    pub const UNKNOWN: Self = Self(2);
    /// It comes from what a protected region wrote.
    pub const WRITTEN: Self = Self(4);
    /// The same, by way of an argument. It goes back only to the callers that passed such a one.
    pub const PASSED: Self = Self(8);
    pub const DERIVED: Self = Self(Self::WRITTEN.0 | Self::PASSED.0);

    /// Puts `new` in place of `old`, if it has any of that.
    pub fn replace(self, old: Self, new: Self) -> Self {
        if self.has(old) { Self(self.0 & !old.0 | new.0) } else { self }
    }

    pub fn only(self, kept: Self) -> Self {
        Self(self.0 & kept.0)
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Returns whether it changed.
    pub fn add(&mut self, other: Self) -> bool {
        std::mem::replace(self, self.or(other)) != *self
    }
}

#[derive(Clone)]
pub struct State {
    pub registers: [Taint; REGISTERS],
    /// The tainted slots, with their sizes.
    pub slots: Rc<BTreeMap<Slot, (u32, Taint)>>,
    /// Whether no join has been passed since `tacit_declassify`, on any way here.
    pub is_declassified: bool,
}

impl State {
    pub fn merge(into: &mut Option<Self>, other: &Self) -> bool {
        let Some(state) = into else { return into.replace(other.clone()).is_none() };
        let mut changed = state.is_declassified && !other.is_declassified;
        state.is_declassified &= other.is_declassified;
        state.registers.iter_mut().zip(other.registers).for_each(|(taint, more)| changed |= taint.add(more));
        for (&slot, &(size, more)) in other.slots.iter() {
            changed |= state.taint_slot(slot, size, more);
        }
        changed
    }

    pub fn of(&self, registers: Registers) -> Taint {
        members(registers).fold(Taint::NONE, |all, register| all.or(self.registers[register]))
    }

    pub fn overlapping(
        &self,
        (base, start): Slot,
        size: u32,
    ) -> impl Iterator<Item = (&Slot, &(u32, Taint))> {
        let near =
            self.slots.range((base, start.saturating_sub(64))..(base, start.saturating_add(size.into())));
        near.filter(move |(at, held)| at.1 + i64::from(held.0) > start)
    }

    pub fn taint_slot(&mut self, slot: Slot, size: u32, taint: Taint) -> bool {
        let is_new = self.slots.get(&slot).map_or(Taint::NONE, |held| held.1).add(taint);
        is_new && Rc::make_mut(&mut self.slots).entry(slot).or_insert((size, Taint::NONE)).1.add(taint)
    }

    /// Clears the slots that lie wholly in these bytes.
    pub fn clear_slots(&mut self, first: Slot, size: u32) {
        let end = first.1.saturating_add(size.into());
        let within =
            self.slots.range(first..(first.0, end)).filter(|(at, held)| at.1 + i64::from(held.0) <= end);
        let cleared: Vec<_> = within.map(|(at, _)| *at).collect();
        cleared.iter().for_each(|at| _ = Rc::make_mut(&mut self.slots).remove(at));
    }
}
