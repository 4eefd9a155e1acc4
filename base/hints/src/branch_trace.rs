//! The record of `branch-trace`: which code is crypto code, and where each of its branches goes.
//!
//! The program carries it for all its modules, as a library's traces depend on who calls it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{CodeDigest, Record};

/// The elements in one entry of the unit's pattern table, and in one of its trace cache.
pub const ENTRY_ELEMENTS: usize = 16;
/// The sizes of a [`Step`] and an [`Element`] in the trace pages.
pub const STEP_BYTES: u64 = 6;
/// As `STEP_BYTES`, for an [`Element`].
pub const ELEMENT_BYTES: u64 = 6;
/// How many modes one record may have.
pub const MOST_MODES: usize = 64;

/// The record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BranchTraces {
    /// The program, then its libraries.
    pub modules: Vec<Module>,
    /// The names of the ways to run the program that have traces of their own.
    pub modes: Vec<String>,
    /// Branches that behave alike share one.
    pub traces: Vec<Trace>,
}

/// The hints for one ELF file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// The file's name.
    pub name: String,
    /// Identifies the code that was recorded.
    pub digest: CodeDigest,
    /// In order, without overlap. Fetch waits at every branch here that has no hint.
    pub crypto: Vec<Region>,
    /// In order.
    pub branches: Vec<Branch>,
}

/// A piece of crypto code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    /// In the module's own addresses.
    pub addresses: Range<u64>,
    /// The function that it belongs to, if that has a symbol.
    pub function: Option<String>,
}

/// An address that holds wherever its module is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    /// An index into the record's modules.
    pub module: u16,
    /// The address in that module.
    pub offset: u64,
}

/// A branch in crypto code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Branch {
    /// Its address in its module.
    pub offset: u64,
    /// Where fetch goes next.
    pub hint: Hint,
}

/// What the core does at a branch, in place of predicting it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hint {
    /// It always goes here.
    SingleTarget(Place),
    /// An index into the record's traces.
    Trace(u32),
    /// For each mode, its trace if it has one.
    ByMode(Vec<Option<u32>>),
    /// Fetch waits until it has been resolved.
    Stall(Reason),
}

/// Why a branch has no trace. Where several hold, the first is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// It depends on a secret.
    Secret,
    /// It differs between inputs, as a loop over a message does.
    Input,
    /// It depends on the environment, the time or public random numbers.
    Surroundings,
    /// No run with another secret confirmed it.
    Unconfirmed,
    /// It leads to a library function that training called only once, to bind it.
    Binding,
    /// Its trace is too long, or leads outside every module.
    Irregular,
}

/// One element of a pattern set: the branch goes to `target` so many times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    /// Where the branch goes.
    pub target: Place,
    /// How many times in a row.
    pub repeats: u8,
}

/// One element of a trace: `len` steps of the pattern set from `start` on, `count` times over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Element {
    /// An index into the pattern set.
    pub start: u32,
    /// How many steps one pass has.
    pub len: u8,
    /// How many passes there are.
    pub count: u16,
}

/// The outcomes of one branch. After its last element, it starts again.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Trace {
    /// The pattern set.
    pub patterns: Vec<Step>,
    /// The trace itself, in order.
    pub elements: Vec<Element>,
}

/// A position in a trace. The default is its start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cursor {
    element: u32,
    round: u16,
    step: u8,
    repeat: u8,
}

impl Cursor {
    /// Whether nothing of the current element has been used yet.
    pub fn starts_element(&self) -> bool {
        (self.round, self.step, self.repeat) == (0, 0, 0)
    }
}

impl Element {
    /// Its part of the pattern set.
    pub fn steps(&self) -> Range<usize> {
        self.start as usize..self.start as usize + usize::from(self.len)
    }
}

impl Trace {
    /// Its size as the paper counts it.
    pub fn size(&self) -> usize {
        self.patterns.len() + self.elements.len()
    }

    /// Its size in the trace pages.
    pub fn bytes(&self) -> u64 {
        self.patterns.len() as u64 * STEP_BYTES + self.elements.len() as u64 * ELEMENT_BYTES
    }

    /// Whether it fits one entry of the trace cache, with its end marker.
    pub fn is_short(&self) -> bool {
        self.elements.len() < ENTRY_ELEMENTS
    }

    /// Where the branch goes, if that is always the same place.
    pub fn single_target(&self) -> Option<Place> {
        let first = self.patterns[0].target;
        self.patterns.iter().all(|step| step.target == first).then_some(first)
    }

    /// Returns the outcome at `cursor`, and moves it on.
    pub fn replay(&self, cursor: &mut Cursor) -> Place {
        let element = self.elements[cursor.element as usize];
        let step = self.patterns[element.steps().start + usize::from(cursor.step)];
        cursor.repeat = (cursor.repeat + 1) % step.repeats;
        if cursor.repeat == 0 {
            cursor.step = (cursor.step + 1) % element.len;
            if cursor.step == 0 {
                cursor.round = (cursor.round + 1) % element.count;
                if cursor.round == 0 {
                    cursor.element = (cursor.element + 1) % self.elements.len() as u32;
                }
            }
        }
        step.target
    }

    fn is_sound(&self, modules: usize) -> bool {
        let fits = |element: &Element| {
            (1..=ENTRY_ELEMENTS).contains(&element.len.into()) && element.steps().end <= self.patterns.len()
        };
        !self.elements.is_empty()
            && self.elements.iter().all(|element| element.count > 0 && fits(element))
            && self.patterns.iter().all(|step| step.repeats > 0 && usize::from(step.target.module) < modules)
    }
}

impl BranchTraces {
    /// Where each trace starts in the trace pages: the offset that a branch's hint gives.
    pub fn trace_offsets(&self) -> Vec<u64> {
        let place = |end: &mut u64, trace: &Trace| Some(std::mem::replace(end, *end + trace.bytes()));
        self.traces.iter().scan(0, place).collect()
    }

    fn is_sound(&self, hint: &Hint) -> bool {
        let exists = |index: &u32| (*index as usize) < self.traces.len();
        match hint {
            Hint::SingleTarget(target) => usize::from(target.module) < self.modules.len(),
            Hint::Trace(index) => exists(index),
            Hint::ByMode(traces) => traces.len() == self.modes.len() && traces.iter().flatten().all(exists),
            Hint::Stall(_) => true,
        }
    }
}

impl Record for BranchTraces {
    const KIND: &'static str = "branch-trace";
    const VERSION: u32 = 1;

    fn check(&self) -> Result<(), &'static str> {
        let is_ordered = |module: &Module| {
            module.crypto.iter().flat_map(|region| [region.addresses.start, region.addresses.end]).is_sorted()
                && module.branches.is_sorted_by(|first, second| first.offset < second.offset)
        };
        let mut branches = self.modules.iter().flat_map(|module| &module.branches);
        if !(1..=MOST_MODES).contains(&self.modes.len()) || self.modules.len() > u16::MAX.into() {
            Err("the number of modes or modules is impossible")
        } else if !self.modules.iter().all(is_ordered) {
            Err("addresses are out of order")
        } else if !self.traces.iter().all(|trace| trace.is_sound(self.modules.len())) {
            Err("a trace cannot be replayed")
        } else if !branches.all(|branch| self.is_sound(&branch.hint)) {
            Err("a hint names a trace or module that does not exist")
        } else {
            Ok(())
        }
    }
}
