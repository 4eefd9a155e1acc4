//! Numbers the values in a procedure, so that equal calculations get equal numbers.
//!
//! A register that both paths leave with the same value, such as a loop counter, is not secret.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use iced_x86::Mnemonic;
use rustc_hash::FxHashMap;

use super::procedure::{Node, NodeId};
use super::program::{Code, Program};
use super::{REGISTERS, RSP};
use crate::facts::Registers;

pub type ValueId = u32;

/// An address in the stack frame: a value that the stack pointer had, and the distance from it.
pub type Slot = (ValueId, i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Location {
    Register(usize),
    Slot(Slot),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// What a register held at the procedure's entry.
    Entry(usize),
    Constant(i64),
    /// An address in the module.
    Static(u64),
    ThreadPointer,
    /// The stack pointer, after an instruction moved it by an unknown amount.
    Stack(NodeId),
    Offset(ValueId, i64),
    Indexed {
        base: ValueId,
        index: ValueId,
        scale: u32,
    },
    Load {
        address: ValueId,
        size: u32,
    },
    Calculated {
        mnemonic: Mnemonic,
        inputs: Vec<ValueId>,
        output: usize,
    },
    /// What a call left in a register.
    Result(NodeId, usize),
    /// One of several values that meet at a node.
    Merged(NodeId, Location),
}

#[derive(Clone)]
pub struct State {
    pub registers: [ValueId; REGISTERS],
    /// The size and value of what was stored directly into the frame.
    pub slots: Rc<BTreeMap<Slot, (u32, ValueId)>>,
}

impl State {
    pub fn get(&self, location: Location) -> Option<ValueId> {
        match location {
            Location::Register(register) => Some(self.registers[register]),
            Location::Slot(slot) => self.slots.get(&slot).map(|entry| entry.1),
        }
    }

    fn set(&mut self, location: Location, value: ValueId) {
        match location {
            Location::Register(register) => self.registers[register] = value,
            Location::Slot(slot) => {
                _ = Rc::make_mut(&mut self.slots).entry(slot).and_modify(|it| it.1 = value)
            }
        }
    }

    /// The locations of this state that hold something else in `other`.
    fn changes<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Location> {
        let slots =
            self.slots.keys().take(if Rc::ptr_eq(&self.slots, &other.slots) { 0 } else { usize::MAX });
        let all = (0..REGISTERS).map(Location::Register).chain(slots.copied().map(Location::Slot));
        all.filter(|&location| self.get(location) != other.get(location))
    }
}

#[derive(Clone, Copy)]
pub struct Access {
    pub address: ValueId,
    /// Zero where a register decides it.
    pub size: u32,
    pub slot: Option<Slot>,
    pub value: ValueId,
}

/// What depends on the path by which a join was reached.
#[derive(Clone, Default)]
pub struct Difference {
    pub registers: Registers,
    /// With their sizes.
    pub slots: BTreeMap<Slot, u32>,
}

#[derive(Default)]
pub struct Values {
    /// Each comes after those that it is calculated from.
    pub all: Vec<Value>,
    ids: FxHashMap<Value, ValueId>,
    pub before: Vec<State>,
    pub after: Vec<State>,
    pub loads: Vec<Option<Access>>,
    pub stores: Vec<Option<Access>>,
}

impl Values {
    /// Takes every loop to change nothing, and starts again when it finds what one changes.
    pub fn number(program: &Program, code: &Code, nodes: &[Node], predecessors: &[Vec<NodeId>]) -> Self {
        let mut values = Self::default();
        let registers = std::array::from_fn(|register| values.id(Value::Entry(register)));
        let mut varying = vec![BTreeSet::new(); nodes.len()];
        loop {
            (values.before, values.after, values.loads, values.stores) = Default::default();
            for (id, node) in nodes.iter().enumerate() {
                let mut earlier =
                    predecessors[id].iter().filter(|&&from| from < id).map(|&from| &values.after[from]);
                let mut state =
                    earlier.next().cloned().unwrap_or_else(|| State { registers, slots: Rc::default() });
                let mut merged: Vec<_> = varying[id].iter().copied().collect();
                for other in earlier {
                    merged.extend(state.changes(other));
                }
                merged
                    .into_iter()
                    .for_each(|location| state.set(location, values.id(Value::Merged(id, location))));
                values.before.push(state.clone());
                let clobbered = node.callee().map(|callee| program.clobbered_by(callee));
                values.execute(code, id, node, clobbered, state);
            }
            let mut is_settled = true;
            for (id, from) in predecessors.iter().enumerate() {
                for &from in from.iter().filter(|&&from| from >= id) {
                    for location in values.before[id].changes(&values.after[from]) {
                        is_settled &= !varying[id].insert(location);
                    }
                }
            }
            if is_settled {
                return values;
            }
        }
    }

    pub(super) fn id(&mut self, value: Value) -> ValueId {
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.all.push(value.clone());
            self.all.len() as ValueId - 1
        })
    }

    pub(super) fn offset(&mut self, value: ValueId, distance: i64) -> ValueId {
        match self.all[value as usize] {
            _ if distance == 0 => value,
            Value::Constant(number) => self.id(Value::Constant(number.wrapping_add(distance))),
            Value::Offset(base, so_far) => self.offset(base, so_far.wrapping_add(distance)),
            _ => self.id(Value::Offset(value, distance)),
        }
    }

    /// A value as a base and a fixed distance from it.
    pub fn split(&self, value: ValueId) -> Slot {
        if let Value::Offset(base, distance) = self.all[value as usize] {
            (base, distance)
        } else {
            (value, 0)
        }
    }

    pub fn slot(&self, address: ValueId) -> Option<Slot> {
        let is_stack = |&(base, _): &Slot| {
            use Value::{Entry, Merged, Stack};
            matches!(self.all[base as usize], Entry(RSP) | Stack(_) | Merged(_, Location::Register(RSP)))
        };
        Some(self.split(address)).filter(is_stack)
    }

    /// Whether a node accesses memory at a distance from `pointer`.
    pub fn accesses_through(&self, id: NodeId, pointer: ValueId) -> bool {
        self.loads[id].iter().chain(&self.stores[id]).any(|access| {
            let base = if let Value::Indexed { base, .. } = self.all[access.address as usize] {
                base
            } else {
                access.address
            };
            self.split(base).0 == pointer
        })
    }

    /// Where the stack pointer is before a node.
    pub fn stack_at(&self, id: NodeId) -> Slot {
        self.split(self.before[id].registers[RSP])
    }

    /// Whether a slot is the return address or lies beyond it.
    pub fn is_callers(&self, (base, distance): Slot) -> bool {
        self.all[base as usize] == Value::Entry(RSP) && distance >= 0
    }

    /// What differs after the given nodes, which lead to one join.
    pub fn difference(&self, arrivals: &[NodeId]) -> Difference {
        let mut difference = Difference::default();
        for (one, other) in arrivals.iter().zip(arrivals.iter().cycle().skip(1)) {
            for location in self.after[*one].changes(&self.after[*other]) {
                match location {
                    Location::Register(register) => difference.registers |= Registers(1 << register),
                    Location::Slot(slot) => {
                        _ = difference.slots.insert(slot, self.after[*one].slots[&slot].0)
                    }
                }
            }
        }
        difference
    }
}
